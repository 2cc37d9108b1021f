from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from aoquant.engine import graphs, paths
from aoquant.engine.module import static

WAITS = ("_local_scalar_dense", "nonzero", "_unique2", "bincount", "equal", "masked_select")


class Recording(TorchDispatchMode):
    """A CUDA graph's rules on the CPU: the same ops on the same memory, with Python's values frozen, and no waits."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in WAITS:
            raise RuntimeError(f"called a synchronizing operation: {op}")
        self.calls.append((op, args, kwargs or {}, out := op(*args, **(kwargs or {}))))
        return out

    def replay(self):
        self.replays += 1
        for op, args, kwargs, out in self.calls:
            for old, new in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def recordings(monkeypatch):
    """Makes the static runner capture on the CPU, with spans short enough to outgrow, and lists its graphs."""
    made = []

    def capture(forward, pick, device, sibling):
        forward()
        with Recording() as recording:
            pick(forward())
        made.append(recording)
        return recording

    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(paths, "why_not_fused", lambda model: "the general path is under test")
    monkeypatch.setattr(static, "SHORTEST_SPAN", 16)
    return made


@pytest.fixture
def traced(monkeypatch):
    """Stops `torch.compile` after Dynamo, which is what finds graph breaks, and lists the graphs that it traces."""
    made = []

    def backend(graph, inputs):
        made.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(static, "SHORTEST_SPAN", 16)
    return made
