"""The classes that the frozen pickles name, in place of a user's own. Their names and attributes must not change."""

import types

import torch
from torch import nn
from transformers.integrations.moe import use_experts_implementation


@use_experts_implementation
class Experts(nn.Module):
    """Fused experts, in transformers' convention."""

    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = 4, nn.SiLU()
        self.gate_up_proj = nn.Parameter(torch.randn(4, 64, 64) / 8)
        self.down_proj = nn.Parameter(torch.randn(4, 64, 32) / 8)

    def forward(self, hidden_states, top_k_index, top_k_weights):
        gate, up = torch.einsum("tkoi,ti->tko", self.gate_up_proj[top_k_index], hidden_states).chunk(2, -1)
        return torch.einsum("tkoi,tki,tk->to", self.down_proj[top_k_index], self.act_fn(gate) * up, top_k_weights)


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 4, bias=False)
        self.experts = Experts(types.SimpleNamespace(_experts_implementation="eager"))

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(2)
        return self.experts(x, ids, weights)
