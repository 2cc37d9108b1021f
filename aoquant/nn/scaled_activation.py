"""The one kind of AWQ scale that cannot be folded into the layer before it."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn


class ScaledActivation(nn.Module):
    """An activation whose output is divided by `scales`, because the next layer's columns were multiplied by them."""

    scales: Tensor

    def __init__(self, act: Callable[[Tensor], Tensor], scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        return (self.act(x) / self.scales).to(x.dtype)
