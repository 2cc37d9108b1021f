"""The values that each weight may take, and the search for a narrower range. Matrices come in stacks `[B, N, K]`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from aoquant.core.rounding import encode_symmetric, round_scales_up, round_to_nearest, scale_dtype
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight

_CHUNK = {"cpu": 1 << 18}  # elements searched at once, so that they stay in the cache


@dataclass(frozen=True)
class Grid:
    """A weight's value is a number of steps, from `low` to `high`, times its group's scale."""

    scheme: Scheme
    scales: Tensor  # [B, N, G] float32, like the other two
    low: Tensor
    high: Tensor

    def spread(self, columns: Tensor) -> Iterator[Tensor]:
        """The scales, lows and highs of the columns `[B, C]`, each as `[B, C, N]`."""
        groups = columns // self.scheme.group_size if self.scheme.group_size else torch.zeros_like(columns)
        stack = torch.arange(len(columns), device=columns.device).unsqueeze(1)
        return (tensor.mT[stack, groups] for tensor in (self.scales, self.low, self.high))

    def snap(self, steps: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Round steps in place."""
        return self.scheme.element_type.round_(steps.clamp_(low, high))

    def nearest(self, matrices: Tensor) -> Tensor:
        steps = grouped(matrices, self.scheme) / self.scales.unsqueeze(-1)
        return self.snap(steps, self.low.unsqueeze(-1), self.high.unsqueeze(-1)).flatten(-2)[..., : matrices.shape[-1]]

    def weight(self, steps: Tensor) -> Weight:
        """The stack whose weights lie at these steps."""
        scales = self.scales.to(scale_dtype(self.scheme))
        if self.scheme.symmetric:
            return Weight(self.scheme, encode_symmetric(steps.clone(), self.scheme).contiguous(), scales)
        codes = (grouped(steps, self.scheme) - self.low.unsqueeze(-1)).flatten(-2)[..., : steps.shape[-1]]
        return Weight(self.scheme, codes.to(torch.uint8).contiguous(), scales, (-self.low).to(torch.uint8))


def grouped(values: Tensor, scheme: Scheme) -> Tensor:
    """`[..., K]` as `[..., G, group_size]`, with zeros to fill the last group."""
    size = scheme.group_size or values.shape[-1]
    missing = -values.shape[-1] % size
    return (nn.functional.pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, size))


def plain(matrices: Tensor, scheme: Scheme) -> Grid:
    """The grid of plain rounding, which spans each group."""
    weight = Weight.stack([round_to_nearest(matrix, scheme) for matrix in matrices])
    scales = weight.scales.float()
    if weight.zeros is not None:
        return Grid(scheme, scales, -weight.zeros.float(), scheme.element_type.max_code - weight.zeros.float())
    high = torch.full_like(scales, scheme.element_type.qmax)
    return Grid(scheme, scales, -high, high)


def clipped_for_columns(matrices: Tensor, scheme: Scheme, costs: Tensor) -> Grid:
    """The grid with the least squared error, where an error in each column has its own cost `[B, K]`."""
    shares = (1.0, 0.92, 0.84, 0.74)
    return _search(matrices, scheme, grouped(costs, scheme), list(product(shares, shares)))


def clipped_for_outputs(matrices: Tensor, scheme: Scheme, hessians: Tensor) -> Grid:
    """AWQ's clipping: the grid with the least error in each group's part of the output."""
    blocks = grouped(grouped(hessians, scheme).permute(0, 2, 3, 1), scheme).diagonal(dim1=1, dim2=3)
    shares = [1 - step / 20 for step in range(10)]
    return _search(matrices, scheme, blocks.permute(0, 3, 1, 2).contiguous(), list(zip(shares, shares, strict=True)))


def _search(matrices: Tensor, scheme: Scheme, costs: Tensor, shares: list[tuple[float, float]]) -> Grid:
    if scheme.symmetric:  # these have 8 bits, where clipping loses more than it gains
        return plain(matrices, scheme)
    max_code = scheme.element_type.max_code
    largest = matrices.abs().amax((1, 2), keepdim=True).unsqueeze(-1)
    rows = max(1, _CHUNK.get(matrices.device.type, 1 << 25) // matrices[:, 0].numel())
    parts = [_search_rows(grouped(part, scheme), largest, costs, shares, max_code) for part in matrices.split(rows, 1)]
    scales, low = (torch.cat(column, 1) for column in zip(*parts, strict=True))
    return Grid(scheme, scales, low, low + max_code)


def _search_rows(
    groups: Tensor, largest: Tensor, costs: Tensor, shares: Iterable[tuple[float, float]], max_code: int
) -> tuple[Tensor, Tensor]:
    least, most = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    best: list[Tensor] = []
    for below, above in shares:
        scales = round_scales_up((most * above - least * below) / max_code, largest)
        low = (least * below / scales).round_().clamp_(-max_code, 0)
        steps = groups / scales
        errors = steps.round().clamp_(min=low).clamp_(max=low + max_code).sub_(steps)  # [B, N, G, group_size]
        if costs.ndim == 3:
            losses = errors.square_().mul_(costs.unsqueeze(1)).sum(-1, keepdim=True)
        else:
            losses = (errors.transpose(1, 2) @ costs).transpose(1, 2).mul_(errors).sum(-1, keepdim=True)
        found = [losses * (scales / largest.clamp(min=1e-30)).square(), scales, low]
        best = [new.where(found[0] < best[0], old) for new, old in zip(found, best, strict=True)] if best else found
    return best[1].squeeze(-1), best[2].squeeze(-1)
