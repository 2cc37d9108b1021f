"""NVFP4's tensors, which several formats hold under their own names: e2m1 codes, e4m3 scales and a tensor scale."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits, groups
from aoquant.formats.module_tensors import FLOATS, ModuleTensors

NVFP4 = Scheme("nvfp4", 16)


def read(
    stored: ModuleTensors, shape: tuple[int, ...], suffixes: tuple[str, str, str], divides: bool = False
) -> Weight:
    """The weight whose codes, group scales and tensor scale have these suffixes. The last may be a divisor."""
    *rows, k = shape
    layout = f"NVFP4's layout of {groups.describe(shape, 4, 16)}"
    codes = stored.take(suffixes[0], (*rows, -(-k // 2)), (torch.uint8,), layout)
    scales = stored.take(suffixes[1], (*rows, groups.count(k, 16)), (torch.float8_e4m3fn,), layout)
    whole = stored.take(suffixes[2], groups.channelwise_shape(stored.peek(suffixes[2]), shape, True), FLOATS, layout)
    whole = whole.float().reciprocal() if divides else whole.float()
    if not whole.isfinite().all():
        raise stored.error(suffixes[2], "is zero, and the weight is divided by it. The checkpoint is damaged.")
    return weight(bits.unpack(codes, 4, k), scales, whole)


def weight(codes: Tensor, scales: Tensor, whole: Tensor) -> Weight:
    """The weight of unpacked codes, e4m3 scales, and one float32 scale for the matrix or for each expert."""
    scales = scales.half()
    if (negative := scales < 0).any():  # the codes can take the sign
        codes = codes ^ negative.repeat_interleave(16, -1)[..., : codes.shape[-1]].byte() << 3
    row_scales = whole.reshape(-1, *[1] * (codes.ndim - 1)).expand(*codes.shape[:-1], 1).contiguous()
    return Weight(NVFP4, codes, scales.abs_(), row_scales=row_scales)
