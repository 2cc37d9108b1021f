"""What a model's weights will take once they are quantized, from shapes alone, so also on the meta device."""

from __future__ import annotations

from functools import cache

import torch
from torch import nn

from aoquant import kernels
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.quantize.selection import select


def bytes_after(model: nn.Module, scheme: Scheme | None, on_gpu: bool) -> int:
    """The size that `report` would give after `apply_quant`, in the layouts of marlin or of this machine's CPU."""
    sizes = {id(parameter): parameter.nbytes for parameter in model.parameters()}
    for choice in select(model, scheme) if scheme else ():
        if choice.scheme:
            tensor = choice.site.tensor
            shape = (tensor.mT if choice.site.transposed else tensor).shape
            sizes[id(tensor)] = shape[:-2].numel() * _packed_bytes(shape[-2:], choice.scheme, tensor.dtype, on_gpu)
    return sum(sizes.values())


@cache
def _packed_bytes(shape: torch.Size, scheme: Scheme, dtype: torch.dtype, on_gpu: bool) -> int:
    weight = round_to_nearest(torch.empty(shape, dtype=dtype, device="meta"), scheme)
    kernel = kernels.named("marlin") if on_gpu else kernels.choose(Spec.of(weight), torch.device("cpu"), dtype)[0]
    return sum(part.nbytes for part in kernel.pack(weight) if part is not None)
