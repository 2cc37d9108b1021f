"""Layer selection by name alone, since an engine asks about each layer before its model exists."""

from __future__ import annotations

from aoquant.models import families


def skip_reason(name: str) -> str | None:
    """Why the linear layer of this dotted name should stay float, or None if it is to be quantized."""
    *parents, own = name.split(".")
    if any(map(families.TOWERS.fullmatch, parents)):
        return "it is part of a vision or audio tower"
    if (
        families.ROUTERS.fullmatch(own)
        or families.GATES.fullmatch(own)
        or any(map(families.ROUTERS.fullmatch, parents))
    ):
        return "it is a router or an expert gate"
    if families.RECURRENT_GATES.fullmatch(own) or own == "conv1d":
        return "it is a recurrent layer's gate or convolution"
    if families.HEADS.fullmatch(own) or families.TASK_HEADS.fullmatch(own):
        return "it is the output head"
    return "latent attention reads its weight" if own == "kv_b_proj" else None
