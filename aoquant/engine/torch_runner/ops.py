"""Norms and linear layers in as few operations as may be, since each costs a small model more than its arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from aoquant.kernels.cuda.norm.rms_norm import Norm
from aoquant.models.hooks import is_split
from aoquant.nn.tensor import QuantTensor

Linear = Callable[[Tensor], Tensor]

_ZERO = torch.zeros((), dtype=torch.bool, device="cpu")  # a dtype that changes no result's


def widened(x: Tensor) -> Tensor:
    """In float32 at least."""
    return x if x.dtype is torch.float64 else x.float()


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Of each row of a matrix."""
    (rows, size), (weight, eps, plus_one) = x.shape, norm
    if weight is None:
        return torch.rms_norm(x, [size], None, eps)
    if plus_one:
        normed = torch.rms_norm(widened(x), [size], None, eps)
        return torch.addcmul(normed, normed, weight).to(x.dtype)
    if rows != 1 or x.dtype is torch.float64 or not x.is_cpu:
        return torch.rms_norm(x, [size], None, eps).mul_(weight)
    # For one row this takes a third of the operations.
    mean_square = torch.linalg.vector_norm(x.float()).item() ** 2 / size + eps
    return torch.addcmul(_ZERO, x, weight, value=mean_square**-0.5 if mean_square else math.nan)


def linear(layer: nn.Linear) -> Linear:
    """The layer without the checks of each call."""
    weight = layer.weight
    if type(weight) is not QuantTensor or is_split(layer):
        return layer
    kernel, packed, spec, *_ = weight.plan
    return kernel.bind_linear(packed, spec, layer.bias)


def split_linear(layers: Sequence[nn.Linear], widths: list[int]) -> Callable[[Tensor], list[Tensor]]:
    """The outputs of a layer for each of the `widths`, or the parts of one that holds them all."""
    bound = [linear(layer) for layer in layers]
    if len(bound) == len(widths):
        return lambda x: [project(x) for project in bound]
    [whole] = bound
    return lambda x: list(whole(x).split_with_sizes(widths, 1))


def joined_linear(layers: Sequence[nn.Linear]) -> Linear:
    """The layers' outputs side by side."""
    bound = [linear(layer) for layer in layers]
    return bound[0] if len(bound) == 1 else lambda x: torch.cat([project(x) for project in bound], 1)
