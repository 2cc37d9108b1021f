"""Starting and ending the default process group, and choosing this rank's device, for `load`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist


def join(tp_size: int, device_map: Any, rendezvous: str | None = None) -> torch.device:
    """Start the default process group from torchrun's variables, unless it is there. Returns this rank's device."""
    running = dist.is_available() and dist.is_initialized()
    size = dist.get_world_size() if running else int(os.environ.get("WORLD_SIZE", 1))
    if size != tp_size:
        raise ValueError(
            f"tp_size={tp_size} needs {tp_size} processes, and there {'is' if size == 1 else 'are'} {size}. Start the "
            f"script with `torchrun --nproc-per-node {tp_size}`. For some of the ranks, use aoquant.shard."
        )
    rank = dist.get_rank() if running else int(os.environ["RANK"])
    device = _device(device_map, int(os.environ.get("LOCAL_RANK", rank)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not running:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, rank=rank, world_size=size)
    return device


def _device(device_map: Any, local_rank: int) -> torch.device:
    if device_map in (None, "auto"):
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(device_map, Mapping) or str(device_map).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"with tp_size, device_map is this rank's device: cpu, cuda or cuda:N, not {device_map!r:.60}")
    device = torch.device(device_map)
    if device.type == "cpu":
        return device
    index = local_rank if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"this rank needs cuda:{index}, and PyTorch sees {count} GPUs. Start one rank for each GPU.")
    return torch.device("cuda", index)


def leave() -> None:
    """Wait for the other ranks, none of which may still need this one, and end the process group."""
    dist.barrier()
    dist.destroy_process_group()
