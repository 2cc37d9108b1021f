"""The AWQ, GPTQ and combined quantization of a stack of matrices, given the statistics of their inputs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from aoquant.core.elements import ScaleFormat
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.quantize.calibration import awq, gptq, grid

# Up to this size, a group gains more from a grid that fits its compensated weights than it loses in act-order.
_SMALL_GROUP = 32
_OUTPUT_RIDGE = 8  # times the inputs' damping, since a few tokens have most of the gradient


@dataclass
class InputStats:
    """A layer's activation statistics, summed over tokens: `|x|`, `x²` and the Hessian `XᵀX`."""

    tokens: int
    abs_sums: Tensor  # [K]
    square_sums: Tensor  # [K]
    hessian: Tensor | None  # [K, K]

    @staticmethod
    def of(inputs: Tensor, full: bool = True) -> InputStats:
        return InputStats(len(inputs), inputs.abs().sum(0), inputs.square().sum(0), inputs.T @ inputs if full else None)

    def add(self, inputs: Tensor) -> InputStats:
        self.tokens += len(inputs)
        self.abs_sums += inputs.abs().sum(0)
        self.square_sums += inputs.square().sum(0)
        if self.hessian is not None:
            self.hessian.addmm_(inputs.T, inputs)
        return self

    def merge(self, other: InputStats) -> InputStats:
        self.tokens += other.tokens
        self.abs_sums += other.abs_sums
        self.square_sums += other.square_sums
        if self.hessian is not None and other.hessian is not None:
            self.hessian += other.hessian
        return self

    def divide(self, scales: Tensor) -> None:
        """Update the statistics as if each input channel had been divided by its scale."""
        self.abs_sums /= scales
        self.square_sums /= scales.square()
        if self.hessian is not None:
            self.hessian.div_(scales).div_(scales.unsqueeze(1))

    def check(self) -> None:
        if not self.square_sums.isfinite().all():
            raise ValueError("its activations are not finite. Check that the float model works on this text")


def choose_scales(method: str, rows: Tensor, scheme: Scheme, channels: Tensor, stats: InputStats) -> Tensor:
    stats.check()
    if method == "best":
        return awq.balance_scales(rows, scheme, channels, stats.square_sums)
    assert stats.hessian is not None
    return awq.search_scales(rows, scheme, channels, stats.abs_sums, stats.hessian)


def quantize_stack(
    method: str,
    matrices: Tensor,
    scheme: Scheme,
    stats: list[InputStats],
    cross_term: Tensor | None = None,
    ridge: float = 1,
    gradients: InputStats | None = None,
) -> Weight:
    """Quantize `[B, N, K]` matrices, each for its own inputs `X`.

    `cross_term` is `DᵀX`, where `D` is the float model's outputs less the matrices'. With it, the matrices first move
    to the least-squares fit of the float outputs, which corrects the errors of earlier layers. That fit is damped
    `ridge` times as much as GPTQ.

    `gradients` are the statistics of the model's loss's gradients at the outputs of a stack of one matrix. With them,
    rows make up for each other's errors too.
    """
    for each in stats:
        each.check()
    each_hessian = [each.hessian for each in stats if each.hessian is not None]
    hessians = each_hessian[0].unsqueeze(0) if len(each_hessian) == 1 else torch.stack(each_hessian)
    if method == "awq":
        clipped = grid.clip_by_output_error(matrices, scheme, hessians)
        return clipped.weight(clipped.nearest(matrices))
    tokens = matrices.new_tensor([each.tokens for each in stats])
    refit = method == "best" and _gains_from_refit(scheme)
    cholesky = gptq.factorize(hessians, tokens, group_size=scheme.group_size if refit else None)
    if cross_term is not None:
        matrices = matrices + (cholesky if ridge == 1 else gptq.factorize(hessians, tokens, ridge)).divide(cross_term)
    outputs = None
    if gradients is not None and gradients.hessian is not None:
        outputs = gptq.factorize(gradients.hessian.unsqueeze(0), tokens.new_tensor([gradients.tokens]), _OUTPUT_RIDGE)
        matrices = matrices[:, outputs.perm[0]]
    clips = method == "best" and not refit
    chosen = grid.clip_by_column_cost(matrices, scheme, cholesky.costs) if clips else grid.min_max(matrices, scheme)
    weight = chosen.weight(gptq.solve(matrices, cholesky, chosen, None if outputs is None else outputs.lower, refit))
    if outputs is None:
        return weight
    rows = outputs.perm[0].argsort()
    return weight.map(lambda tensor: tensor[:, rows])


def _gains_from_refit(scheme: Scheme) -> bool:
    """Scales that are powers of two are too far apart to follow the compensation."""
    small = scheme.bits == 4 and 0 < (scheme.group_size or 0) <= _SMALL_GROUP
    return small and scheme.element_type.scale_format is not ScaleFormat.E8M0
