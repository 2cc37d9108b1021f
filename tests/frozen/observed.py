"""What is recorded of each frozen object when it is written, and compared when it is opened."""

import hashlib
import os
import sys
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

import aoquant

TOKENS = torch.tensor([[1, 17, 60, 5, 93]])
ROWS = torch.linspace(-20, 20, 3 * 64).sin().view(3, 64)


@torch.no_grad()
def output(model):
    """A language model's last logits, or any other module's output."""
    return (model(TOKENS).logits[0, -1] if hasattr(model, "config") else model(ROWS)).float()


def digests(model):
    """A hash of each parameter's and buffer's exact values, with quantized weights dequantized."""
    found = {}
    for name, tensor in model.state_dict().items():
        values = tensor if type(tensor) is torch.Tensor else tensor.dequantize()
        data = (values.double() + 0.0).contiguous().numpy().tobytes()  # adding 0 makes -0 into 0
        found[name] = hashlib.sha256(data).hexdigest()[:12]
    return found


def decisions(model):
    """The part of a model's report that does not depend on the machine's kernels."""
    report = aoquant.report(model)
    kept = ("method ", "made by ")
    weights = {w.name: [w.scheme, w.reason, [n for n in w.notes if n.startswith(kept)]] for w in report.weights}
    return {"weights": weights, "notes": report.notes}


@contextmanager
def one_rank():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
