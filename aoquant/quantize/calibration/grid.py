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

_CHUNK = {"cpu": 1 << 19}  # elements of all candidates that are searched at once, so that they stay in the cache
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

    def for_columns(self, columns: Tensor, rows: slice = slice(None)) -> Iterator[Tensor]:
        """The scales, `qmin` and `qmax` of the columns `[B, C]`, each as `[B, C, rows]`."""
        index = self._groups_of(columns)
        return (tensor[:, rows].mT[index] for tensor in (self.scales, self.qmin, self.qmax))

    def put(self, column: Tensor, rows: slice, values: Iterable[Tensor]) -> None:
        """Overwrite the scales, `qmin` and `qmax` of the group that has the column `[B, 1]`, with `[B, rows, 1]`."""
        index = self._groups_of(column)
        for tensor, new in zip((self.scales, self.qmin, self.qmax), values, strict=True):
            tensor[:, rows].mT[index] = new.mT

    def _groups_of(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        groups = columns // self.scheme.group_size if self.scheme.group_size else torch.zeros_like(columns)
        return torch.arange(len(columns), device=columns.device).unsqueeze(1), groups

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
        absmax = absmax_of(matrices)
        scales = symmetric_scales(peaks(grouped(matrices, scheme)).squeeze(-1), scheme, absmax)
        return _symmetric(scheme, scales, absmax)
    weight = Weight.stack([round_to_nearest(matrix, scheme) for matrix in matrices])
    scales = weight.scales.float()
    if weight.zeros is not None:
        return Grid(scheme, scales, -weight.zeros.float(), scheme.element_type.max_code - weight.zeros.float())
    return _symmetric(scheme, scales, absmax_of(matrices))


def _symmetric(scheme: Scheme, scales: Tensor, absmax: Tensor) -> Grid:
    element = scheme.element_type
    return Grid(scheme, scales, torch.full_like(scales, element.qmin), torch.full_like(scales, element.qmax), absmax)


def absmax_of(matrices: Tensor) -> Tensor:
    return matrices.abs().amax((1, 2), keepdim=True)


def clip_by_column_cost(matrices: Tensor, scheme: Scheme, costs: Tensor, absmax: Tensor | None = None) -> Grid:
    """The clipped grid with the least squared error, weighted by each column's cost `[B, K]`.

    If these are some columns of wider matrices, `absmax` is that of the whole.
    """
    ratios = (1.0, 0.92, 0.84, 0.74)
    return _search(matrices, scheme, grouped(costs, scheme), list(product(ratios, ratios)), absmax)


def clip_by_output_error(matrices: Tensor, scheme: Scheme, hessians: Tensor) -> Grid:
    """AWQ's clipping: the grid with the least error in each group's part of the output."""
    blocks = grouped(grouped(hessians, scheme).permute(0, 2, 3, 1), scheme).diagonal(dim1=1, dim2=3)
    ratios = [1 - step / 20 for step in range(10)]
    return _search(matrices, scheme, blocks.permute(0, 3, 1, 2).contiguous(), list(zip(ratios, ratios, strict=True)))


def _search(
    matrices: Tensor, scheme: Scheme, costs: Tensor, ratios: list[tuple[float, float]], absmax: Tensor | None = None
) -> Grid:
    """All candidates are compared side by side, as the first axis of `[C, B, N, G, group_size]`."""
    if scheme.bits == 8:  # where clipping loses more than it gains
        return min_max(matrices, scheme)
    element, absmax = scheme.element_type, absmax_of(matrices) if absmax is None else absmax
    factors = matrices.new_tensor(_peak_ratios(element) if scheme.symmetric else ratios)
    rows = max(1, _CHUNK.get(matrices.device.type, 1 << 26) // (len(factors) * matrices[:, 0].numel()))
    parts, unit = (grouped(part, scheme) for part in matrices.split(rows, 1)), absmax.unsqueeze(-1)
    if scheme.symmetric:
        nearest = element.round_ if element.is_integer else _by_lookup(element, matrices)
        found = [_search_symmetric(part, unit, costs, factors, scheme, nearest) for part in parts]
        return _symmetric(scheme, torch.cat(found, 1), absmax)
    pairs = [_search_asymmetric(part, unit, costs, factors, element.max_code) for part in parts]
    scales, qmin = (torch.cat(column, 1) for column in zip(*pairs, strict=True))
    return Grid(scheme, scales, qmin, qmin + element.max_code)


def _peak_ratios(element: ElementType) -> list[float]:
    ratios = (1.0, 0.5, 2.0) if element.scale_format is ScaleFormat.E8M0 else _PEAK_RATIOS
    return [sign * ratio for sign in ((1, -1) if element.signed_scales else (1,)) for ratio in ratios]


def _search_asymmetric(groups: Tensor, absmax: Tensor, costs: Tensor, ratios: Tensor, max_code: int) -> list[Tensor]:
    min_ratios, max_ratios = ratios.T.reshape(2, -1, 1, 1, 1, 1)
    minimum = groups.amin(-1, keepdim=True).clamp_(max=0) * min_ratios
    maximum = groups.amax(-1, keepdim=True).clamp_(min=0) * max_ratios
    scales = round_scales_up((maximum - minimum) / max_code, absmax)
    qmin = (minimum / scales).round_().clamp_(-max_code, 0)
    levels = groups / scales
    errors = levels.round().clamp_(min=qmin).clamp_(max=qmin + max_code).sub_(levels)
    return _best(_losses(errors, scales, absmax, costs), scales, qmin)


def _search_symmetric(
    groups: Tensor, absmax: Tensor, costs: Tensor, ratios: Tensor, scheme: Scheme, nearest: Callable[[Tensor], Tensor]
) -> Tensor:
    scales = symmetric_scales(peaks(groups) * ratios.view(-1, 1, 1, 1, 1), scheme, absmax)
    levels = groups / scales
    errors = nearest(levels.clamp(scheme.element_type.qmin, scheme.element_type.qmax)).sub_(levels)
    return _best(_losses(errors, scales, absmax, costs), scales)[0]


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
        losses = torch.einsum("cbngi,bgij->cbngj", errors, costs).mul_(errors).sum(-1, keepdim=True)
    return losses * (scales / absmax.clamp(min=1e-30)).square()


def _best(losses: Tensor, *candidates: Tensor) -> list[Tensor]:
    """Of each tensor, the values `[B, N, G]` of each group's first candidate with the least loss."""
    best = losses.min(0, keepdim=True).indices
    return [each.gather(0, best)[0, ..., 0] for each in candidates]
