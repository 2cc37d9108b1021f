"""`ModelSpec` and `LayerSpec`: a causal model as data, for the runners that stand in for its forward pass.

    x ─▶ norm ─▶ q, k, v ─▶ RoPE ─▶ attention ─▶ o ─▶ + x ─▶ norm ─▶ MLP or MoE ─▶ + x

A spec names the model's own modules and weights. It copies nothing, and does not keep the whole model alive.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aoquant.kernels.cuda.norm.rms_norm import Norm


class Attention(NamedTuple):
    """Causal grouped-query attention. RoPE turns value i of a head with value i + head_dim / 2."""

    qkv: tuple[nn.Linear, nn.Linear, nn.Linear]
    output: nn.Linear
    head_dim: int
    scale: float
    window: int  # how many tokens each one sees, or 0 for all before it
    qk_norms: tuple[Norm, ...]  # of queries and of keys, or none

    @property
    def num_heads(self) -> int:
        return self.qkv[0].weight.shape[0] // self.head_dim

    @property
    def num_kv_heads(self) -> int:
        return self.qkv[1].weight.shape[0] // self.head_dim


class Mlp(NamedTuple):
    """`down(silu(gate(x)) * up(x))`"""

    gate: nn.Linear
    up: nn.Linear
    down: nn.Linear


class Moe(NamedTuple):
    module: nn.Module  # the whole block, whose own forward pass can always stand in
    router: Any  # has `weight` and `top_k`, and gives logits, top-k weights and ids
    normalize: bool
    experts: Any
    shared: Mlp | None
    shared_gate: nn.Linear | None


class LayerSpec(NamedTuple):
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp | Moe


class ModelSpec(NamedTuple):
    embed: nn.Embedding
    rope: nn.Module
    layers: list[LayerSpec]
    norm: Norm
    head: nn.Linear
    is_split: bool  # over several ranks

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def kv_bytes_per_token(self) -> int:
        values = sum(2 * layer.attention.num_kv_heads * layer.attention.head_dim for layer in self.layers)
        return values * self.dtype.itemsize

    def cos_sin_cache(self, length: int) -> Tensor:
        """The model's own cosines and sines for at least `length` positions, as `[positions, head_dim / 2, 2]`."""
        positions = torch.arange(max(1024, 1 << (length - 1).bit_length()), device=self.device)
        cos, sin = self.rope(self.norm.weight, positions[None])
        return torch.stack([cos[0], sin[0]], 2)[:, : cos.shape[2] // 2].contiguous()
