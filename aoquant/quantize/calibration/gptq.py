"""GPTQ (arXiv 2210.17323): columns are quantized in turn, and the remaining ones compensate for each one's error.

With the Hessian `H = L Lᵀ`, the outputs' squared error is `|E L|²`, and column j of `E L` holds only the errors of
columns j and later. So going from the last column to the first gives the paper's result from one Cholesky
factorization, with no inverse. This is act-order, but each column keeps its group, so no `g_idx` is stored.

Given also a Hessian `M Mᵀ` of the outputs, the loss is `|Mᵀ E L|²`, as in YAQA (arXiv 2505.22988), and rows compensate
for each other as columns do. They do so in a few chunks. A tile, one chunk's block of columns, waits only for the tiles
after it in both directions, so those of one anti-diagonal are rounded side by side, in hardly more steps than GPTQ's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from aoquant.quantize.calibration.grid import Grid, absmax_of, clip_by_column_cost

_BLOCK_SIZE = 64  # columns per lazy batch update
_CHUNKS = 16  # of rows
_ATTEMPTS = 8
_DAMP_PERCENT, _FEW_TOKENS_DAMP = 0.01, 0.25
Tile = tuple[slice, slice]  # columns and rows, in the order of their factorizations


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


def factorize(hessians: Tensor, num_tokens: Tensor, ridge: float = 1, group_size: int | None = None) -> Cholesky:
    """Factorize the Hessians `XᵀX`, damped more for few `num_tokens` `[B]`, and more again until that succeeds.

    `ridge` multiplies the damping. With a `group_size`, each group's columns stay together.
    """
    diagonal, perm = hessians.diagonal(dim1=1, dim2=2).sort(dim=1, stable=True)
    # Damping follows each diagonal entry: a fraction of the mean would let one outlier channel swamp the others.
    typical = diagonal[:, diagonal.shape[1] // 2, None].maximum(diagonal[:, -1:] * 1e-8)
    if group_size:
        diagonal, perm = _by_group(diagonal, perm, group_size)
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


def _by_group(diagonal: Tensor, perm: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """A sorted diagonal and its columns, sorted again by the largest entry of each group. A short group comes first."""
    short = -perm.shape[1] % group_size
    ranks = torch.nn.functional.pad(perm.argsort(1), (0, short)).unflatten(1, (-1, group_size)).amax(2)
    if short:
        ranks[:, -1] = -1
    order = ranks.gather(1, perm // group_size).argsort(dim=1, stable=True)
    return diagonal.gather(1, order), perm.gather(1, order)


def solve(
    matrices: Tensor, cholesky: Cholesky, grid: Grid, outputs: Tensor | None = None, refit: bool = False
) -> Tensor:
    """The GPTQ solution: each weight's level on the grid.

    `outputs` is the factor `M`, whose order the rows must have. With `refit`, the factorization must keep groups
    together, and each one's part of `grid` is clipped to its compensated weights just before they are rounded.
    """
    columns = _gather_rows(matrices.mT, cholesky.perm)  # [B, K, N]; overwritten with errors, tile by tile
    pulls = torch.zeros_like(columns)  # the finished columns' part of `E L`; overwritten with levels
    stack, in_features, out_features = columns.shape
    blocks = _slices(in_features, (refit and grid.scheme.group_size) or _BLOCK_SIZE)
    chunks = _slices(out_features, out_features if outputs is None else -(-out_features // _CHUNKS))
    mixes = {chunk.start: _row_feedback(outputs, chunk) for chunk in chunks[1:] if outputs is not None}
    absmax = absmax_of(matrices)
    for tiles in _wavefronts(blocks, chunks):
        originals = torch.cat([columns[:, block, chunk] for block, chunk in tiles])
        goals = originals.clone()
        for (block, chunk), goal in zip(tiles, goals.split(stack), strict=True):
            if chunk.start in mixes:
                goal.baddbmm_(columns[:, block, chunk.stop :], mixes[chunk.start])
        pull = torch.cat([pulls[:, block, chunk] for block, chunk in tiles])
        lower = torch.cat([cholesky.lower[:, block, block] for block, _ in tiles])
        if refit:
            _refit(grid, tiles, cholesky.perm, goals, pull, lower, absmax)
        points = zip(*(grid.for_columns(cholesky.perm[:, block], chunk) for block, chunk in tiles), strict=True)
        levels, errors = _round_tiles(grid, goals, pull, lower, *map(torch.cat, points))
        parts = (part.split(stack) for part in (levels, errors, errors + originals - goals))
        for (block, chunk), level, error, whole_error in zip(tiles, *parts, strict=True):
            pulls[:, : block.start, chunk].baddbmm_(cholesky.lower[:, block, : block.start].mT, error)
            pulls[:, block, chunk], columns[:, block, chunk] = level, whole_error
    return _gather_rows(pulls, cholesky.perm.argsort(1)).mT


def _slices(count: int, size: int) -> list[slice]:
    """From the last to the first, which alone may be short."""
    return [slice(max(end - size, 0), end) for end in range(count, 0, -size)]


def _wavefronts(blocks: list[slice], chunks: list[slice]) -> Iterator[list[Tile]]:
    """Tiles of one shape that do not wait for each other."""
    for step in range(len(blocks) + len(chunks) - 1):
        tiles = [(blocks[step - lag], chunk) for lag, chunk in enumerate(chunks) if 0 <= step - lag < len(blocks)]
        yield from (list(same) for _, same in groupby(tiles, lambda tile: [part.stop - part.start for part in tile]))


def _row_feedback(outputs: Tensor, chunk: slice) -> Tensor:
    """The map from the later rows' errors to the change in a chunk's weights that best makes up for them."""
    own, later = outputs[:, chunk, chunk], outputs[:, chunk.stop :, chunk]
    return torch.linalg.solve_triangular(own, later, upper=False, left=False)


def _refit(
    grid: Grid, tiles: list[Tile], perm: Tensor, goals: Tensor, pull: Tensor, lower: Tensor, absmax: Tensor
) -> None:
    """Clip each tile's group to the values that would best make up for the errors so far."""
    ideal = goals + torch.linalg.solve_triangular(lower.mT, pull, upper=True)
    costs = lower.diagonal(dim1=1, dim2=2).square()
    found = clip_by_column_cost(ideal.mT.contiguous(), grid.scheme, costs, absmax.repeat(len(tiles), 1, 1))
    parts = (part.split(len(perm)) for part in (found.scales, found.qmin, found.qmax))
    for (block, chunk), *values in zip(tiles, *parts, strict=True):
        grid.put(perm[:, block.start, None], chunk, values)


def _round_tiles(grid: Grid, goals: Tensor, pull: Tensor, lower: Tensor, *points: Tensor) -> tuple[Tensor, Tensor]:
    """The levels of a stack of tiles, from their last column to their first, and their errors against the goals."""
    pivots = lower.diagonal(dim1=1, dim2=2).unsqueeze(2)
    targets, errors = goals.addcdiv(pull, pivots), torch.zeros_like(goals)
    views = [part.split(1, 1) for part in (goals, targets, (lower.mT / pivots).contiguous(), errors, *points)]
    for goal, target, feedback, error, scale, qmin, qmax in reversed(list(zip(*views, strict=True))):
        levels = grid.round_(target.baddbmm_(feedback, errors).div_(scale), qmin, qmax)
        torch.addcmul(goal, levels, scale, value=-1, out=error)
    return targets, errors


def _gather_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    return matrices[torch.arange(len(rows), device=rows.device).unsqueeze(1), rows]
