"""Giving freed memory back to the system."""

from __future__ import annotations

import ctypes
import sys

_EVERY = 1 << 19  # elements; more often would cost a small model more time than the memory is worth
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Heap:
    """glibc keeps the holes that temporaries leave between results, which add up to several times the results."""

    def __init__(self) -> None:
        self._elements = 0

    def worked_on(self, elements: int) -> None:
        self._elements += elements
        if _malloc_trim is not None and self._elements >= _EVERY:
            _malloc_trim(0)
            self._elements = 0
