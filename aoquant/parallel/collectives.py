"""What ranks say to each other in a forward pass. `torch.compile` traces all of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor


def resolve(group: Any) -> Any:
    """The process group that a group, a mesh of one axis or None stands for."""
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("there are no ranks yet. Call torch.distributed.init_process_group on each of them first.")
    if isinstance(group, dist.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"the mesh has {group.ndim} axes. Pass the one to split over, such as mesh['tp'].")
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup | None):
        raise TypeError(f"a DeviceMesh or a process group that this rank is in is needed, not {group!r:.60}")
    return dist.group.WORLD if group is None else group


def summed(part: Tensor, group: Any) -> Tensor:
    """The sum of all ranks' parts, which may overwrite this one."""
    total = part.detach().contiguous()
    dist.all_reduce(total, group=group)
    return without_gradient(total, part)


def gathered(part: Tensor, widths: Sequence[int], group: Any) -> list[Tensor]:
    """Each rank's part, whose last axes have these widths."""
    mine = padded(part.detach(), max(widths)).contiguous()  # gloo gathers only tensors of one size
    parts = [torch.empty_like(mine) for _ in widths]
    dist.all_gather(parts, mine, group=group)
    return [without_gradient(each[..., :width], part) for each, width in zip(parts, widths, strict=True)]


def padded(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else torch.nn.functional.pad(x, (0, width - x.shape[-1]))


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
