"""Giving freed memory back to the system."""

from __future__ import annotations

import ctypes
import sys

_WORTH_IT = 1 << 20  # elements of a weight whose temporaries leave holes that matter
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim(elements: int) -> None:
    """Call after work on so many elements. glibc keeps the holes that its temporaries leave between the results."""
    if _malloc_trim is not None and elements >= _WORTH_IT:
        _malloc_trim(0)
