"""The quantization grid of each group, and the search for its clipping range. Matrices come in stacks `[B, N, K]`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from aoquant.core.elements import ElementType, ScaleFormat
from aoquant.core.rounding import (
    grouped,
    peaks,
    round_scales_up,
    round_to_nearest,
    scale_dtype,
    symmetric_scales,
    symmetric_weight,
)
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight

_CHUNK = {"cpu": 1 << 18}  # elements searched at once, so that they stay in the cache
_CELLS = 4096  # of a codebook's range, when candidates are compared
# The factors on a symmetric group's peak that are tried. One above 1 may put its few weights nearer to the levels.
_PEAK_RATIOS = (1.0, *(1.04**step for step in range(-8, 5) if step), 1.25, 1.35, 1.5)


@dataclass(frozen=True)
class Grid:
    """Quantization parameters. A weight is a level (its code less the zero point) in `qmin..qmax`, times a scale."""

    scheme: Scheme
    scales: Tensor  # [B, N, G] float32, like qmin and qmax
    qmin: Tensor
    qmax: Tensor
    absmax: Tensor | None = None  # [B, 1, 1], from which a symmetric scheme's tensor scale follows

    def for_columns(self, columns: Tensor) -> Iterator[Tensor]:
        """The scales, `qmin` and `qmax` of the columns `[B, C]`, each as `[B, C, N]`."""
        groups = columns // self.scheme.group_size if self.scheme.group_size else torch.zeros_like(columns)
        stack = torch.arange(len(columns), device=columns.device).unsqueeze(1)
        return (tensor.mT[stack, groups] for tensor in (self.scales, self.qmin, self.qmax))

    def round_(self, levels: Tensor, qmin: Tensor, qmax: Tensor) -> Tensor:
        """Clamp and round levels in place."""
        return self.scheme.element_type.round_(levels.clamp_(qmin, qmax))

    def nearest(self, matrices: Tensor) -> Tensor:
        levels = grouped(matrices, self.scheme) / self.scales.unsqueeze(-1)
        self.round_(levels, self.qmin.unsqueeze(-1), self.qmax.unsqueeze(-1))
        return levels.flatten(-2)[..., : matrices.shape[-1]]

    def weight(self, levels: Tensor) -> Weight:
        """The quantized stack that has these levels."""
        if self.absmax is not None:
            codes = self.scheme.element_type.encode(levels).contiguous()
            return symmetric_weight(self.scheme, codes, self.scales, self.absmax)
        scales = self.scales.to(scale_dtype(self.scheme))
        codes = (grouped(levels, self.scheme) - self.qmin.unsqueeze(-1)).flatten(-2)[..., : levels.shape[-1]]
        return Weight(self.scheme, codes.to(torch.uint8).contiguous(), scales, (-self.qmin).to(torch.uint8))


def min_max(matrices: Tensor, scheme: Scheme) -> Grid:
    """The grid of round-to-nearest, with no clipping."""
    if scheme.symmetric and scheme.bits == 4:
        absmax = _absmax(matrices)
        scales = symmetric_scales(peaks(grouped(matrices, scheme)).squeeze(-1), scheme, absmax)
        return _symmetric(scheme, scales, absmax)
    weight = Weight.stack([round_to_nearest(matrix, scheme) for matrix in matrices])
    scales = weight.scales.float()
    if weight.zeros is not None:
        return Grid(scheme, scales, -weight.zeros.float(), scheme.element_type.max_code - weight.zeros.float())
    return _symmetric(scheme, scales, _absmax(matrices))


def _symmetric(scheme: Scheme, scales: Tensor, absmax: Tensor) -> Grid:
    element = scheme.element_type
    return Grid(scheme, scales, torch.full_like(scales, element.qmin), torch.full_like(scales, element.qmax), absmax)


def _absmax(matrices: Tensor) -> Tensor:
    return matrices.abs().amax((1, 2), keepdim=True)


def clip_by_column_cost(matrices: Tensor, scheme: Scheme, costs: Tensor) -> Grid:
    """The clipped grid with the least squared error, weighted by each column's cost `[B, K]`."""
    ratios = (1.0, 0.92, 0.84, 0.74)
    return _search(matrices, scheme, grouped(costs, scheme), list(product(ratios, ratios)))


def clip_by_output_error(matrices: Tensor, scheme: Scheme, hessians: Tensor) -> Grid:
    """AWQ's clipping: the grid with the least error in each group's part of the output."""
    blocks = grouped(grouped(hessians, scheme).permute(0, 2, 3, 1), scheme).diagonal(dim1=1, dim2=3)
    ratios = [1 - step / 20 for step in range(10)]
    return _search(matrices, scheme, blocks.permute(0, 3, 1, 2).contiguous(), list(zip(ratios, ratios, strict=True)))


def _search(matrices: Tensor, scheme: Scheme, costs: Tensor, ratios: list[tuple[float, float]]) -> Grid:
    if scheme.bits == 8:  # where clipping loses more than it gains
        return min_max(matrices, scheme)
    max_code = scheme.element_type.max_code
    absmax = _absmax(matrices).unsqueeze(-1)
    rows = max(1, _CHUNK.get(matrices.device.type, 1 << 25) // matrices[:, 0].numel())
    if scheme.symmetric:
        found = [_search_symmetric(grouped(part, scheme), absmax, costs, scheme) for part in matrices.split(rows, 1)]
        return _symmetric(scheme, torch.cat(found, 1), absmax.squeeze(-1))
    parts = [_search_rows(grouped(part, scheme), absmax, costs, ratios, max_code) for part in matrices.split(rows, 1)]
    scales, qmin = (torch.cat(column, 1) for column in zip(*parts, strict=True))
    return Grid(scheme, scales, qmin, qmin + max_code)


def _search_rows(
    groups: Tensor, absmax: Tensor, costs: Tensor, ratios: Iterable[tuple[float, float]], max_code: int
) -> tuple[Tensor, Tensor]:
    minimum, maximum = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    best: list[Tensor] = []
    for min_ratio, max_ratio in ratios:
        scales = round_scales_up((maximum * max_ratio - minimum * min_ratio) / max_code, absmax)
        qmin = (minimum * min_ratio / scales).round_().clamp_(-max_code, 0)
        levels = groups / scales
        errors = levels.round().clamp_(min=qmin).clamp_(max=qmin + max_code).sub_(levels)  # [B, N, G, group_size]
        best = _better(best, [_losses(errors, scales, absmax, costs), scales, qmin])
    return best[1].squeeze(-1), best[2].squeeze(-1)


def _search_symmetric(groups: Tensor, absmax: Tensor, costs: Tensor, scheme: Scheme) -> Tensor:
    element, tops = scheme.element_type, peaks(groups)
    ratios = (1.0, 0.5, 2.0) if element.scale_format is ScaleFormat.E8M0 else _PEAK_RATIOS
    nearest = element.round_ if element.is_integer else _by_lookup(element, groups)
    best: list[Tensor] = []
    for sign, ratio in product((1, -1) if element.signed_scales else (1,), ratios):
        scales = symmetric_scales(tops * (sign * ratio), scheme, absmax)
        levels = groups / scales
        errors = nearest(levels.clamp(element.qmin, element.qmax)).sub_(levels)
        best = _better(best, [_losses(errors, scales, absmax, costs), scales])
    return best[1].squeeze(-1)


def _by_lookup(element: ElementType, like: Tensor) -> Callable[[Tensor], Tensor]:
    """Rounding through a table of even cells, which is quicker than a search among a codebook's values.

    It can miss only within half a cell of a midpoint, where both neighbours are about as far.
    """
    width = (element.qmax - element.qmin) / _CELLS
    table = element.round_(torch.arange(_CELLS + 1).to(like).add_(0.5).mul_(width).add_(element.qmin))

    def round_(levels: Tensor) -> Tensor:
        cells = levels.sub_(element.qmin).div_(width).int().clamp_(0, _CELLS)
        return table.index_select(0, cells.flatten()).view_as(levels)

    return round_


def _losses(errors: Tensor, scales: Tensor, absmax: Tensor, costs: Tensor) -> Tensor:
    """Each group's loss from errors in levels, which are overwritten. `costs` are by column, or blocks of Hessians."""
    if costs.ndim == 3:
        losses = errors.square_().mul_(costs.unsqueeze(1)).sum(-1, keepdim=True)
    else:
        losses = (errors.transpose(1, 2) @ costs).transpose(1, 2).mul_(errors).sum(-1, keepdim=True)
    return losses * (scales / absmax.clamp(min=1e-30)).square()


def _better(best: list[Tensor], found: list[Tensor]) -> list[Tensor]:
    """For each group, the candidate whose first tensor, the loss, is lower."""
    return [new.where(found[0] < best[0], old) for new, old in zip(found, best, strict=True)] if best else found
