"""The gated activations of MLPs and experts."""

from __future__ import annotations

from enum import Enum

from torch import Tensor
from torch.nn import functional

CLAMP_LIMIT, CLAMP_ALPHA = 7.0, 1.702


class Activation(Enum):
    """How a gate and an up projection are joined. Calling one does it in plain torch."""

    SILU = 1
    GELU_TANH = 2
    CLAMPED = 3  # gpt-oss's

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self is Activation.CLAMPED:
            gate, up = gate.clamp(max=CLAMP_LIMIT), up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
            return (up + 1) * (gate * (gate * CLAMP_ALPHA).sigmoid())
        return (functional.silu(gate) if self is Activation.SILU else functional.gelu(gate, approximate="tanh")).mul_(
            up
        )
