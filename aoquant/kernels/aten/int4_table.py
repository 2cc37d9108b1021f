"""The table of scales and offsets that both of aten's int4 matmuls read, on the CPU and on CUDA.

They compute `(code - 8) * scale + offset` from a bfloat16 table `[groups, N, 2]`. It goes in `Packed.zeros`, and is
all that a weight with bfloat16 scales needs: an offset is `(8 - zero) * scale` to 8 bits, so dividing gives the zero
point back. Scales that the table does not hold exactly are kept as they came, in `Packed.scales`. A row with a single
scale has 1 in the table and is scaled after the product, which leaves nothing to round.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.kernels.aten.operands import has_row_scales, round_up
from aoquant.kernels.base import Packed

_GROUP_SIZES = (256, 128, 64, 32)


def why_no_table(spec: Spec) -> str | None:
    if spec.scheme.element != "int4" or spec.scheme.activation:
        return f"it takes int4 weights with float activations, not {spec.scheme}"
    if not has_row_scales(spec) and (spec.scheme.group_size or 0) % 32:
        return f"aten's int4 matmul needs groups of a multiple of 32 columns, not {spec.scheme.group_size}"
    return None


@cache
def group_size(in_features: int, own: int | None, multiple: int = 1) -> int:
    """The table's group size: the one that takes the fewest bytes, once K is padded to it and to `multiple`."""
    sizes = [size for size in _GROUP_SIZES if own is None or own >= in_features or own % size == 0]
    return min(sizes, key=lambda size: round_up(in_features, max(size, multiple)) * (0.5 + 4 / size))


def build(weight: Weight, rows: int, columns: int, size: int) -> tuple[Tensor | None, Tensor]:
    """`Packed.scales` and the table, for the weight padded to `[rows, columns]` in groups of `size`."""
    spec = Spec.of(weight)
    by_row = has_row_scales(spec)
    source = _sources(spec, columns // size, size, weight.codes.device)
    zeros = weight.zero_points()[:, source].short()
    kept = by_row or weight.scales.dtype != torch.bfloat16
    scales = torch.ones_like(weight.scales) if by_row else weight.scales
    if kept and not by_row and weight.zeros is not None:
        # Any scale will do for a group of zeros, and with 1 the offset cancels exactly whatever the zero point.
        steps = weight.codes != weight.zeros.repeat_interleave(weight.group_size, 1)[:, : spec.in_features]
        steps = pad(steps, (0, -spec.in_features % weight.group_size)).unflatten(1, (-1, weight.group_size))
        scales = scales.where(steps.any(2), 1)
    scales = scales.bfloat16()[:, source]
    # A zero scale leaves nothing to divide by, so there the offset's own bits hold the zero point. They read as 0 for
    # the usual 0 and 8, and as less than 1e-39 for the rest.
    spelled = (zeros & 7 | zeros >> 3 << 15).view(torch.bfloat16)
    offsets = torch.where(scales == 0, spelled, (8 - zeros) * scales)
    table = pad(torch.stack([scales.T, offsets.T], 2), (0, 0, 0, rows - weight.out_features)).contiguous()
    return (weight.scales.contiguous() if kept else None), table


def zero_points(table: Tensor) -> Tensor:
    """The zero point of each of the table's entries, as int8."""
    words = table.view(torch.int32).squeeze(2)
    scales, offsets = (words << 16).view(torch.float32), (words & -0x10000).view(torch.float32)
    spelled = words >> 16 & 7 | words >> 28 & 8
    return torch.where(scales == 0, spelled, 8 - (offsets / scales).round_()).to(torch.int8)


def group_scales(packed: Packed, spec: Spec, size: int) -> Tensor:
    """The scale of each of the table's entries, in float32 and not rounded to bfloat16."""
    assert packed.zeros is not None
    if packed.scales is None or has_row_scales(spec):
        return packed.zeros[..., 0].float()
    groups, rows, _ = packed.zeros.shape
    scales = packed.scales.T[_sources(spec, groups, size, packed.scales.device)]
    return pad(scales.float(), (0, rows - spec.out_features))


def restore(codes: Tensor, packed: Packed, spec: Spec, size: int) -> Weight:
    """The weight that was packed, given its padded `codes` in plain order."""
    assert packed.zeros is not None
    own = spec.scheme.group_size or spec.in_features
    firsts = torch.arange(0, spec.in_features, own, device=codes.device) // size
    table = packed.zeros[firsts, : spec.out_features].contiguous()
    scales = table[..., 0].T.contiguous() if packed.scales is None else packed.scales
    zeros = None if spec.scheme.symmetric else zero_points(table).T.to(torch.uint8).contiguous()
    return Weight(spec.scheme, codes[: spec.out_features, : spec.in_features].contiguous(), scales, zeros, packed.order)


def restore_rows(codes: Tensor, packed: Packed, spec: Spec, size: int, ids: Tensor) -> Weight:
    """`restore` for the rows `ids`, given the `codes` of those alone."""
    assert packed.zeros is not None
    scales = None if packed.scales is None else packed.scales[ids]
    return restore(codes, Packed(codes, scales, packed.zeros[:, ids], packed.order), spec.with_rows(len(ids)), size)


def _sources(spec: Spec, groups: int, size: int, device: torch.device) -> Tensor:
    """The weight's group for each of the table's. Padding repeats the last."""
    starts = torch.arange(0, groups * size, size, device=device).clamp_(max=spec.in_features - 1)
    return starts // (spec.scheme.group_size or spec.in_features)
