"""Returning freed host memory to the operating system with `malloc_trim`."""

from __future__ import annotations

import ctypes
import sys

_TRIM_INTERVAL = 1 << 19  # elements; more often would cost a small model more time than the memory is worth
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Heap:
    """A periodic heap trimmer. glibc keeps the holes that temporaries leave, at several times the results' size."""

    def __init__(self) -> None:
        self._elements = 0

    def worked_on(self, elements: int) -> None:
        self._elements += elements
        if _malloc_trim is not None and self._elements >= _TRIM_INTERVAL:
            _malloc_trim(0)
            self._elements = 0
