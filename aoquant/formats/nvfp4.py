"""NVFP4's tensors, which several formats hold under their own names: e2m1 codes, e4m3 scales and a tensor scale."""

from __future__ import annotations

import torch

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits, groups
from aoquant.formats.module_tensors import FLOATS, ModuleTensors

NVFP4 = Scheme("nvfp4", 16)


def read(
    stored: ModuleTensors, shape: tuple[int, ...], suffixes: tuple[str, str, str], divides: bool = False
) -> Weight:
    """The weight whose codes, group scales and tensor scale have these suffixes. The last may be a divisor."""
    *experts, n, k = shape
    layout = f"NVFP4's layout of {groups.describe(shape, 4, 16)}"
    codes = stored.take(suffixes[0], (*experts, n, -(-k // 2)), (torch.uint8,), layout)
    scales = stored.take(suffixes[1], (*experts, n, groups.count(k, 16)), (torch.float8_e4m3fn,), layout).half()
    if scales.min() < 0:
        raise stored.error(suffixes[1], "holds negative scales, which NVFP4 does not have. The checkpoint is damaged.")
    whole = stored.take(suffixes[2], groups.channelwise_shape(stored.peek(suffixes[2]), shape, True), FLOATS, layout)
    whole = whole.float().reciprocal() if divides else whole.float()
    if not whole.isfinite().all():
        raise stored.error(suffixes[2], "is zero, and the weight is divided by it. The checkpoint is damaged.")
    row_scales = whole.reshape(*experts, 1, 1).expand(*experts, n, 1).contiguous()
    return Weight(NVFP4, bits.unpack(codes, 4, k), scales.abs_(), row_scales=row_scales)
