"""Humming's interface on the CPU, with float weights and a loop for its indexed kernel."""

import json
import sys
from types import SimpleNamespace

import torch

from benchmarks import contenders


def choose(config, shape_m, gemm_type="dense"):
    return {"block_shape": (8 if shape_m < 64 else 16, 128, 64)}


class Layer(torch.nn.Module):
    humming_config = None

    def __init__(self, matrix):
        super().__init__()
        self.weight = torch.nn.Parameter(matrix.clone(), requires_grad=False)
        self.register_buffer("locks", torch.zeros(4, dtype=torch.int32))

    def forward(self, x, tuning_config, sorted_ids=None, expert_ids=None, num_tokens_padded=None, top_k=1, **_):
        if sorted_ids is None:
            return x @ self.weight.T
        assert sorted_ids.dtype == expert_ids.dtype == num_tokens_padded.dtype == torch.int32
        block = json.loads(tuning_config)["block_shape"][0]
        out = x.new_full((len(x) * top_k, self.weight.shape[1]), torch.nan)
        for slots, expert in zip(sorted_ids[:num_tokens_padded].view(-1, block).long(), expert_ids, strict=False):
            slots = slots[slots < len(out)]
            out[slots] = x[slots // top_k] @ self.weight[expert].T
        return out


def install(monkeypatch):
    monkeypatch.setitem(sys.modules, "humming.tune", SimpleNamespace(get_heuristics_config=choose))
    monkeypatch.setattr(contenders, "humming", lambda element: Layer)
