"""Putting a `QuantTensor` into a module, and taking it out again."""

from __future__ import annotations

from torch import nn

from aoquant.tensor import QuantTensor


def install(module: nn.Module, parameter_name: str, weight: QuantTensor) -> None:
    """Make `weight` the module's parameter, and give the module what it needs to run and to show it."""
    setattr(module, parameter_name, nn.Parameter(weight, requires_grad=False))


def restore(module: nn.Module, parameter_name: str) -> None:
    """Replace a quantized parameter by its float values, and undo `install`."""
    weight = getattr(module, parameter_name)
    setattr(module, parameter_name, nn.Parameter(weight.dequantize(), requires_grad=False))
