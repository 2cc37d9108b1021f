"""`DistributedDataParallel` on a model with quantized weights.

DDP starts by broadcasting rank 0's parameters as one flat buffer, which a `QuantTensor` cannot join. It has no hook for
tensor subclasses, so that one function of torch is wrapped. It is unchanged for a model with no quantized weight.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aoquant.nn.tensor import QuantTensor
from aoquant.utils.compat import patch
from aoquant.utils.compat.torch import DDP_BROADCAST


@cache
def extend_ddp() -> None:
    if dist.is_available():
        from torch.distributed import utils

        patch(utils, DDP_BROADCAST, _wrap, "DistributedDataParallel takes a quantized model only with init_sync=False")


def _wrap(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def sync(process_group: Any, module_states: list[Tensor], broadcast_bucket_size: int, src: int) -> None:
        if weights := [state for state in module_states if isinstance(state, QuantTensor)]:
            _broadcast(weights, process_group, src)
        others = [state for state in module_states if not isinstance(state, QuantTensor)]
        original(process_group, others, broadcast_bucket_size, src)

    return sync


def _broadcast(weights: list[QuantTensor], group: Any, source: int) -> None:
    """Give each rank the weights of `source`. They travel unpacked, as ranks may run different kernels."""
    checksum = zlib.crc32(repr([(weight.key, weight.experts, weight.transposed) for weight in weights]).encode())
    extremes = torch.tensor([checksum, -checksum], device=weights[0].device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.sum():
        raise ValueError(
            "the ranks' models are quantized differently, so DistributedDataParallel cannot make them equal. "
            "Quantize with the same config on every rank, or load one saved checkpoint on all of them."
        )

    def broadcast_tensor(tensor: Tensor) -> Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.broadcast(tensor.view(-1).view(torch.uint8), group=group, group_src=source)
        return tensor

    for weight in weights:
        matrices = (matrix.map(broadcast_tensor) for matrix in weight.matrices())
        place = weight.spec, weight.experts, weight.transposed, weight.device, weight.dtype, weight.kernel
        weight.overwrite(QuantTensor.placed(matrices, *place))
