"""Merging a small change, such as a LoRA adapter, into a quantized weight by stochastic rounding.

An adapter moves most weights by far less than half a step, so rounding to the nearest code would put them all back
where they were. Instead a weight that moves a tenth of the way to the next code takes that code one time in ten. Each
row's sum over many inputs then holds the whole change, with some noise.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from aoquant.core.elements import ELEMENTS, ScaleFormat
from aoquant.core.rounding import round_scales_up, round_to_e4m3
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight

_CHUNK = 1 << 20  # elements rounded at once, which bounds the temporaries
_SLACK = 0.5  # of a step: a value is clipped by this much before its group's scale has to grow


def merge(weight: Weight, target: Tensor) -> Weight:
    """`weight` with values that are on average the finite float32 matrix `target`, in the same scheme and order.

    A value that is not to change keeps its code, unless its group outgrows its scale. The result is repeatable.
    """
    if weight.order is not None:
        target = target[:, weight.order.long()]
    plain = _with_room(replace(weight, order=None), target)
    levels, codes = _levels(weight.scheme, target.device)
    chunk_rows = max(1, _CHUNK // weight.in_features)
    chunks = [slice(first, first + chunk_rows) for first in range(0, weight.out_features, chunk_rows)]
    grids = [_grid(plain.rows(rows), target[rows], levels) for rows in chunks]
    scales = torch.cat([scales for scales, _ in grids])
    if weight.scheme.per_tensor:
        scales = scales.amax().expand_as(scales).contiguous()
    zeros = None if weight.zeros is None else torch.cat([zeros for _, zeros in grids]).to(torch.uint8)
    # Each matrix gets a seed of its own, or layers that read the same inputs would err alike.
    rng = torch.Generator(target.device).manual_seed(int(weight.codes[0].sum() + weight.codes[-1].sum()))
    merged = Weight(weight.scheme, weight.codes.clone(), scales, zeros, row_scales=plain.row_scales)
    for rows in chunks:
        old, new = plain.rows(rows), merged.rows(rows)
        steps = _steps(new, target[rows]).flatten(1)[:, : weight.in_features].contiguous()
        lower = (torch.searchsorted(levels, steps, right=True) - 1).clamp_(0, len(levels) - 2)
        fraction = (steps - levels[lower]) / (levels[lower + 1] - levels[lower])
        drawn = codes[lower + (torch.rand(fraction.shape, generator=rng, device=fraction.device) < fraction)]
        new.codes.copy_(torch.where(new.dequantize() == target[rows], old.codes, drawn))
    return replace(merged, order=weight.order)


def _with_room(weight: Weight, target: Tensor) -> Weight:
    """The weight with its tensor scale doubled until e4m3 scales reach the target. Only subnormal ones are rounded."""
    if weight.row_scales is None:
        return weight
    reach = (weight.scheme.element_type.qmax + 1) * ELEMENTS["fp8"].qmax * weight.row_scales
    factor = (target.abs().amax(1, keepdim=True) / reach).nan_to_num_(0).amax().clamp(min=1).log2().ceil().exp2()
    scales = round_to_e4m3(weight.scales.float() / factor).half().where(weight.scales != 0, 0)
    return replace(weight, scales=scales, row_scales=weight.row_scales * factor)


def _levels(scheme: Scheme, device: torch.device) -> tuple[Tensor, Tensor]:
    """The values that codes stand for at a scale of 1 and a zero point of 0, in rising order, and those codes."""
    codes = torch.arange(1 << scheme.bits).to(torch.uint8)
    values = scheme.element_type.decode(codes, torch.float32)
    usable = values.isfinite() & ~((values == 0) & values.signbit())
    values, order = values[usable].sort()
    return values.to(device), codes[usable][order].to(device)


def _groups(weight: Weight, values: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(values, (0, -weight.in_features % weight.group_size))
    return padded.unflatten(1, (-1, weight.group_size))


def _steps(weight: Weight, values: Tensor) -> Tensor:
    """Where values lie among the levels, as `[N, G, group_size]`."""
    groups = _groups(weight, values)
    steps = torch.where(groups == 0, 0, groups / weight.full_scales().unsqueeze(2))
    return steps + weight.zero_points().float().unsqueeze(2)


def _grid(weight: Weight, values: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point: its own while they reach its values, and otherwise wider ones."""
    steps, zeros = _steps(weight, values), weight.zero_points().float()
    slack = _SLACK * (levels[-1] - levels[-2])
    fits = (steps.amin(2) >= levels[0] - slack) & (steps.amax(2) <= levels[-1] + slack)
    groups = _groups(weight, values)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    if weight.scheme.symmetric:
        wide = torch.maximum(low / (levels[0] - zeros), high / (levels[-1] - zeros))
    else:
        wide = (high - low) / levels[-1]
    if weight.scheme.element_type.scale_format is ScaleFormat.E8M0:
        wide = wide.log2().ceil().exp2()  # MXFP4 stores only an exponent
    elif weight.row_scales is not None:
        wide = round_to_e4m3(wide / weight.row_scales)
    elif weight.scales.dtype == torch.float16:
        wide = wide.clamp(min=2.0**-24)
    elif weight.scales.dtype == torch.bfloat16:
        wide = round_scales_up(wide, torch.ones((), device=wide.device))
    wide = wide.to(weight.scales.dtype)
    if not weight.scheme.symmetric:
        zeros = torch.where(fits, zeros, (-low / wide).round().clamp(0, len(levels) - 1))
    return torch.where(fits, weight.scales, wide), zeros
