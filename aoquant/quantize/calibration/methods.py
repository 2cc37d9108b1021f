"""What each method does with a stack of matrices, once it knows their inputs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.quantize.calibration import awq, gptq, grid


@dataclass
class Moments:
    """Sums over the tokens that a layer has seen."""

    tokens: int
    magnitudes: Tensor  # [K]
    energies: Tensor  # [K]
    hessian: Tensor | None  # [K, K]

    @staticmethod
    def of(inputs: Tensor, full: bool = True) -> Moments:
        return Moments(len(inputs), inputs.abs().sum(0), inputs.square().sum(0), inputs.T @ inputs if full else None)

    def add(self, inputs: Tensor) -> Moments:
        self.tokens += len(inputs)
        self.magnitudes += inputs.abs().sum(0)
        self.energies += inputs.square().sum(0)
        if self.hessian is not None:
            self.hessian.addmm_(inputs.T, inputs)
        return self

    def merge(self, other: Moments) -> Moments:
        self.tokens += other.tokens
        self.magnitudes += other.magnitudes
        self.energies += other.energies
        if self.hessian is not None and other.hessian is not None:
            self.hessian += other.hessian
        return self

    def divide(self, scales: Tensor) -> None:
        """As if each input had been divided by its scale."""
        self.magnitudes /= scales
        self.energies /= scales.square()
        if self.hessian is not None:
            self.hessian.div_(scales).div_(scales.unsqueeze(1))

    def check(self) -> None:
        if not self.energies.isfinite().all():
            raise ValueError("its activations are not finite. Check that the float model works on this text")


def choose_scales(method: str, rows: Tensor, scheme: Scheme, channels: Tensor, seen: Moments) -> Tensor:
    seen.check()
    if method == "best":
        return awq.balance_scales(rows, scheme, channels, seen.energies)
    assert seen.hessian is not None
    return awq.search_scales(rows, scheme, channels, seen.magnitudes, seen.hessian)


def round_stack(
    method: str,
    matrices: Tensor,
    scheme: Scheme,
    seen: list[Moments],
    shortfall: Tensor | None = None,
    ridge: float = 1,
) -> Weight:
    """Quantize `[B, N, K]` matrices, each for its own inputs `X`.

    `shortfall` is `DᵀX`, where `D` is what the matrices' outputs lack of the float model's. The matrices then move
    to the least-squares fit of those before they are rounded, so errors of earlier layers are taken out again.
    That fit is damped `ridge` times as much as the rounding.
    """
    for each in seen:
        each.check()
    squares = [each.hessian for each in seen if each.hessian is not None]
    hessians = squares[0].unsqueeze(0) if len(squares) == 1 else torch.stack(squares)
    if method == "awq":
        clipped = grid.clipped_for_outputs(matrices, scheme, hessians)
        return clipped.weight(clipped.nearest(matrices))
    tokens = matrices.new_tensor([each.tokens for each in seen])
    factor = gptq.factorize(hessians, tokens)
    if shortfall is not None:
        matrices = matrices + (factor if ridge == 1 else gptq.factorize(hessians, tokens, ridge)).divide(shortfall)
    points = (
        grid.clipped_for_columns(matrices, scheme, factor.costs) if method == "best" else grid.plain(matrices, scheme)
    )
    return points.weight(gptq.solve(matrices, factor, points))
