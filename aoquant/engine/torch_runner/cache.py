"""One layer's part of the KV cache."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.kernels.cuda.attention import fp8_cache


def resized(old: Tensor, dim: int, size: int) -> Tensor:
    """A tensor of another size along `dim`, which starts as the old one does."""
    new, kept = old.new_empty(*old.shape[:dim], size, *old.shape[dim + 1 :]), min(old.shape[dim], size)
    new.narrow(dim, 0, kept).copy_(old.narrow(dim, 0, kept))
    return new


class KvCache:
    """`[1, heads, slots, width]` values, where the heads of the keys come before those of the values."""

    def __init__(self, heads: int, width: int, like: Tensor) -> None:
        self._values, self.slot_bytes = like.new_empty(1, heads, 0, width), heads * width * like.itemsize

    def resize(self, slots: int) -> None:
        self._values = resized(self._values, 2, slots)

    def write(self, slots: Tensor, values: Tensor) -> None:
        self._values.index_copy_(2, slots, values)

    def read(self, slots: range | Tensor) -> Tensor:
        if isinstance(slots, range):
            return self._values.narrow(2, slots.start, len(slots))
        return self._values.index_select(2, slots)


class Fp8KvCache(KvCache):
    """The same as e4m3 codes, with a scale for each token and head, which round as the fused step's do."""

    def __init__(self, heads: int, width: int, like: Tensor) -> None:
        super().__init__(heads, width, like.new_empty(0, dtype=torch.uint8))
        self._scales, self._dtype = KvCache(heads, 1, like.new_empty(0, dtype=torch.float32)), like.dtype
        self.slot_bytes += self._scales.slot_bytes

    def resize(self, slots: int) -> None:
        super().resize(slots)
        self._scales.resize(slots)

    def write(self, slots: Tensor, values: Tensor) -> None:
        codes, scales = fp8_cache.quantize(values)
        super().write(slots, codes.view(torch.uint8))
        self._scales.write(slots, scales)

    def read(self, slots: range | Tensor) -> Tensor:
        codes = super().read(slots).view(torch.float8_e4m3fn)
        return fp8_cache.dequantize(codes, self._scales.read(slots), self._dtype)
