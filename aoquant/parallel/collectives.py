"""The all-reduce and all-gather of a tensor-parallel forward pass. `torch.compile` traces all of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

Group: TypeAlias = "dist.ProcessGroup | dist.DeviceMesh | None"


def resolve(group: Group) -> Any:
    """The process group that a group, a 1-D device mesh or None stands for."""
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("there is no process group. Call torch.distributed.init_process_group on each rank first.")
    if isinstance(group, dist.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"the mesh has {group.ndim} axes. Pass the one to split over, such as mesh['tp'].")
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup | None):
        raise TypeError(f"a DeviceMesh or a process group that this rank is in is needed, not {group!r:.60}")
    return dist.group.WORLD if group is None else group


def all_reduce(part: Tensor, group: Any) -> Tensor:
    """The sum of all ranks' partial results, which may overwrite this one."""
    total = part.detach().contiguous()
    dist.all_reduce(total, group=group)
    return without_gradient(total, part)


def all_gather(part: Tensor, sizes: Sequence[int], group: Any) -> list[Tensor]:
    """Each rank's shard, given the size of each one's last dimension."""
    local = padded(part.detach(), max(sizes)).contiguous()  # gloo gathers only tensors of one size
    parts = [torch.empty_like(local) for _ in sizes]
    dist.all_gather(parts, local, group=group)
    return [without_gradient(each[..., :size], part) for each, size in zip(parts, sizes, strict=True)]


def padded(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else torch.nn.functional.pad(x, (0, size - x.shape[-1]))


def without_gradient(value: Tensor, source: Tensor) -> Tensor:
    """`value`, such that a backward pass towards `source` fails: it would lack the other ranks' terms."""
    if not source.requires_grad:
        return value
    return _no_gradient(value.detach(), source)


@torch.compiler.disable  # a compiler would run the backward pass while tracing
def _no_gradient(value: Tensor, source: Tensor) -> Tensor:
    return _NoGradient.apply(value, source)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("layers that are split across ranks are for inference, and give no gradients")
