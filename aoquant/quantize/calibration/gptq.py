"""GPTQ (arXiv 2210.17323): columns are rounded in turn, and those that remain make up for each one's error.

With `H = L Lᵀ`, the outputs' squared error is `|E L|²`, and column j of `E L` holds only the errors of columns j and
later. So going from the last column to the first gives the paper's result from one factorization, with no inverse.
The grid is fixed beforehand in the matrix's own column order, so the order of the turns leaves no trace.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from aoquant.quantize.calibration.grid import Grid

_BLOCK = 64  # columns whose errors reach the others in one product
_ATTEMPTS = 8
_BASE, _SCARCE = 0.01, 0.25


@dataclass(frozen=True)
class Factor:
    """The Cholesky factors of a stack of damped Hessians, with the most active inputs last."""

    lower: Tensor  # [B, K, K]
    order: Tensor  # [B, K]: the input in each place

    @property
    def costs(self) -> Tensor:
        """What a squared error in each input's column costs, after the columns with later turns have made up for it."""
        pivots = self.lower.diagonal(dim1=1, dim2=2).square()
        return torch.empty_like(pivots).scatter_(1, self.order, pivots)

    def divide(self, matrices: Tensor) -> Tensor:
        """`matrices @ H⁻¹`."""
        half = torch.linalg.solve_triangular(self.lower, _take(matrices.mT, self.order), upper=False)
        return _take(torch.linalg.solve_triangular(self.lower.mT, half, upper=True), self.order.argsort(1)).mT


def factorize(hessians: Tensor, tokens: Tensor, ridge: float = 1) -> Factor:
    """Factorize `XᵀX`, damped more where it comes from few `tokens` `[B]`, and more again until that succeeds.

    `ridge` multiplies the damping.
    """
    diagonal, order = hessians.diagonal(dim1=1, dim2=2).sort(dim=1, stable=True)
    # In proportion to each input's own size: a share of the mean would let one huge input drown all the others.
    typical = diagonal[:, diagonal.shape[1] // 2, None].maximum(diagonal[:, -1:] * 1e-8)
    damping = (diagonal + typical.where(typical > 0, 1)) / 2
    damping *= ridge * (_BASE + _SCARCE * diagonal.shape[1] / tokens).unsqueeze(1)
    damped = _take(_take(hessians, order).mT, order)
    for _ in range(_ATTEMPTS):
        damped.diagonal(dim1=1, dim2=2).copy_(diagonal + damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed.any():
            return Factor(lower, order)
        damping[failed > 0] *= 10
    raise ValueError("the inputs' second moments cannot be factorized, however much they are damped")


def solve(matrices: Tensor, factor: Factor, grid: Grid) -> Tensor:
    """Each weight's number of steps on the grid."""
    columns = _take(matrices.mT, factor.order)  # [B, K, N]
    targets = columns.clone()  # each gives way to its steps
    pivots = factor.lower.diagonal(dim1=1, dim2=2).unsqueeze(1)
    for end in range(columns.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        pulls = (factor.lower[:, start:end, :end] / pivots[..., :end]).mT.contiguous()  # [B, end, block]
        errors = torch.zeros_like(columns[:, start:end])
        parts = columns[:, start:end], targets[:, start:end], pulls[:, start:], errors
        turns = zip(*(part.split(1, 1) for part in (*parts, *grid.spread(factor.order[:, start:end]))), strict=True)
        for column, target, pull, error, scale, low, high in reversed(list(turns)):
            steps = grid.snap(target.baddbmm_(pull, errors).div_(scale), low, high)
            torch.addcmul(column, steps, scale, value=-1, out=error)
        targets[:, :start].baddbmm_(pulls[:, :start], errors)
    return _take(targets, factor.order.argsort(1)).mT


def _take(matrices: Tensor, rows: Tensor) -> Tensor:
    return matrices[torch.arange(len(rows), device=rows.device).unsqueeze(1), rows]
