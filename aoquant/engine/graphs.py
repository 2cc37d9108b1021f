"""Capturing CUDA graphs, such that a failure leaves the process able to go on without them."""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

Graph = torch.cuda.CUDAGraph
_lock = threading.Lock()  # a process can make one capture at a time


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def free_bytes(device: torch.device) -> int:
    """What the driver has left, and what torch holds in whole segments that it could give back."""
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, *taken = (stats[f"{name}_bytes"]["all"]["current"] for name in ("reserved", "active", "inactive_split"))
    return int(torch.cuda.mem_get_info(device)[0] + reserved - sum(taken))


def capture(
    forward: Callable[[], Tensor],
    keep: Callable[[Tensor], object],
    device: torch.device,
    sibling: Graph | None,
    may_wait: bool = True,
) -> Graph:
    """A graph of `keep(forward())`, sharing its sibling's memory. `forward` is run first, so it must bear repeating.

    If it `may_wait` for the device, a second run finds that out. Meanwhile other threads cannot wait either.
    """
    graph, stream = Graph(), _stream(device)
    with _lock, torch.cuda.device(device):
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                forward()  # compiles, tunes and loads kernels, none of which a capture allows
                if may_wait:
                    with _no_waiting():
                        forward()
                pool = None if sibling is None else sibling.pool()
                with _guarded(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    keep(forward())
        finally:
            torch.cuda.current_stream().wait_stream(stream)
    return graph


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Raise at a wait for the device. Inside a capture the same wait would be an error of the driver's."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _guarded() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()  # collecting an old graph would end this capture
    try:
        yield
    except Exception:
        # A capture that the driver ends leaves the default generator refusing to draw. A copy of its state does draw.
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator.graphsafe_set_state(generator.clone_state())
        raise
    finally:
        if collecting:
            gc.enable()
