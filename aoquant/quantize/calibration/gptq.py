"""GPTQ (arXiv 2210.17323): columns are quantized in turn, and the remaining ones compensate for each one's error.

With the Hessian `H = L Lᵀ`, the outputs' squared error is `|E L|²`, and column j of `E L` holds only the errors of
columns j and later. So going from the last column to the first gives the paper's result from one Cholesky
factorization, with no inverse. This is act-order with static groups: the grid is fixed first, so no `g_idx` is stored.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from aoquant.quantize.calibration.grid import Grid

_BLOCK_SIZE = 64  # columns per lazy batch update
_ATTEMPTS = 8
_DAMP_PERCENT, _FEW_TOKENS_DAMP = 0.01, 0.25


@dataclass(frozen=True)
class Cholesky:
    """The Cholesky factors of a stack of damped Hessians, permuted for act-order: the largest diagonal is last."""

    lower: Tensor  # [B, K, K]
    perm: Tensor  # [B, K]: the input channel at each index

    @property
    def costs(self) -> Tensor:
        """The cost of a squared error in each input's column, after the remaining columns have compensated for it."""
        pivots = self.lower.diagonal(dim1=1, dim2=2).square()
        return torch.empty_like(pivots).scatter_(1, self.perm, pivots)

    def divide(self, matrices: Tensor) -> Tensor:
        """`matrices @ H⁻¹`."""
        half = torch.linalg.solve_triangular(self.lower, _gather_rows(matrices.mT, self.perm), upper=False)
        return _gather_rows(torch.linalg.solve_triangular(self.lower.mT, half, upper=True), self.perm.argsort(1)).mT


def factorize(hessians: Tensor, num_tokens: Tensor, ridge: float = 1) -> Cholesky:
    """Factorize the Hessians `XᵀX`, damped more for few `num_tokens` `[B]`, and more again until that succeeds.

    `ridge` multiplies the damping.
    """
    diagonal, perm = hessians.diagonal(dim1=1, dim2=2).sort(dim=1, stable=True)
    # Damping follows each diagonal entry: a fraction of the mean would let one outlier channel swamp the others.
    typical = diagonal[:, diagonal.shape[1] // 2, None].maximum(diagonal[:, -1:] * 1e-8)
    damping = (diagonal + typical.where(typical > 0, 1)) / 2
    damping *= ridge * (_DAMP_PERCENT + _FEW_TOKENS_DAMP * diagonal.shape[1] / num_tokens).unsqueeze(1)
    damped = _gather_rows(_gather_rows(hessians, perm).mT, perm)
    for _ in range(_ATTEMPTS):
        damped.diagonal(dim1=1, dim2=2).copy_(diagonal + damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed.any():
            return Cholesky(lower, perm)
        damping[failed > 0] *= 10
    raise ValueError("the Cholesky factorization of a layer's Hessian failed, even with more damping")


def solve(matrices: Tensor, cholesky: Cholesky, grid: Grid) -> Tensor:
    """The GPTQ solution: each weight's level on the grid."""
    columns = _gather_rows(matrices.mT, cholesky.perm)  # [B, K, N]
    targets = columns.clone()  # overwritten with levels, column by column
    pivots = cholesky.lower.diagonal(dim1=1, dim2=2).unsqueeze(1)
    for end in range(columns.shape[1], 0, -_BLOCK_SIZE):
        start = max(end - _BLOCK_SIZE, 0)
        feedback = (cholesky.lower[:, start:end, :end] / pivots[..., :end]).mT.contiguous()  # [B, end, block]
        errors = torch.zeros_like(columns[:, start:end])
        parts = columns[:, start:end], targets[:, start:end], feedback[:, start:], errors
        views = [part.split(1, 1) for part in (*parts, *grid.for_columns(cholesky.perm[:, start:end]))]
        for column, target, row, error, scale, qmin, qmax in reversed(list(zip(*views, strict=True))):
            levels = grid.round_(target.baddbmm_(row, errors).div_(scale), qmin, qmax)
            torch.addcmul(column, levels, scale, value=-1, out=error)
        targets[:, :start].baddbmm_(feedback[:, :start], errors)
    return _gather_rows(targets, cholesky.perm.argsort(1)).mT


def _gather_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    return matrices[torch.arange(len(rows), device=rows.device).unsqueeze(1), rows]
