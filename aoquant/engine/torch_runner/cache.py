"""One layer's part of the KV cache."""

from __future__ import annotations

from torch import Tensor


def resized(old: Tensor, dim: int, size: int) -> Tensor:
    """A tensor of another size along `dim`, which starts as the old one does."""
    new, kept = old.new_empty(*old.shape[:dim], size, *old.shape[dim + 1 :]), min(old.shape[dim], size)
    new.narrow(dim, 0, kept).copy_(old.narrow(dim, 0, kept))
    return new


class KvCache:
    """`[1, heads, slots, width]` values, where the heads of the keys come before those of the values."""

    def __init__(self, heads: int, width: int, like: Tensor) -> None:
        self._values = like.new_empty(1, heads, 0, width)

    def resize(self, slots: int) -> None:
        self._values = resized(self._values, 2, slots)

    def write(self, slots: Tensor, values: Tensor) -> None:
        self._values.index_copy_(2, slots, values)

    def read(self, slots: range | Tensor) -> Tensor:
        return _rows(self._values, slots)


def _rows(values: Tensor, slots: range | Tensor) -> Tensor:
    return values.narrow(2, slots.start, len(slots)) if isinstance(slots, range) else values.index_select(2, slots)
