"""The parts of a Llama-like transformers model, for code that runs them without the model's own forward pass."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aoquant.models.hooks import has_other_hook, is_shard_hook
from aoquant.nn import moe
from aoquant.utils.compat.torch import MODULES, own_modules
from aoquant.utils.compat.transformers import is_from_transformers, is_idle_hook, is_silu

# Their blocks differ only in what `read` looks at. A window holds for the layers that have one in the attention
# module, or in the families marked True for every layer that the config gives one.
_WINDOW_IN_CONFIG = {
    "llama": False,
    "mistral": True,
    "mixtral": True,
    "qwen2": False,
    "qwen2_moe": False,
    "qwen3": False,
    "qwen3_moe": True,
}


class Attention(NamedTuple):
    inputs: tuple[nn.Linear, nn.Linear, nn.Linear]
    output: nn.Linear
    width: int
    scale: float
    window: int  # 0 for none
    norms: tuple[tuple[Tensor, float], ...]  # of queries and keys, if it has them


class Mlp(NamedTuple):
    """`down(silu(gate(x)) * up(x))`"""

    gate: nn.Linear
    up: nn.Linear
    down: nn.Linear


class Moe(NamedTuple):
    whole: nn.Module
    router: Any  # has `weight` and `top_k`, and gives logits, shares and ids
    normalize: bool
    experts: Any
    shared: Mlp | None
    shared_gate: nn.Linear | None


class Block(NamedTuple):
    attention_norm: tuple[Tensor, float]  # an RMS norm's weight and epsilon
    attention: Attention
    mlp_norm: tuple[Tensor, float]
    mlp: Mlp | Moe


class Anatomy(NamedTuple):
    embed: nn.Embedding
    rotary: nn.Module
    blocks: list[Block]
    norm: tuple[Tensor, float]
    head: nn.Linear

    def turns(self, length: int) -> Tensor:
        """The model's own cosines and sines, as `[length, head width / 2, 2]`."""
        like = self.norm[0]
        cos, sin = self.rotary(like, torch.arange(length, device=like.device)[None])
        return torch.stack([cos[0], sin[0]], 2)[:, : cos.shape[2] // 2].contiguous()


def why_not(model: Any) -> str | None:
    """Why `read` might not tell all that the model does. None if it will."""
    family = model.config.model_type
    if family not in _WINDOW_IN_CONFIG:
        return f"it knows the {', '.join(_WINDOW_IN_CONFIG)} families, and not {family}"
    for path, module in model.named_modules():
        cls, where = vars(type(module)).get("float_class", type(module)), path or "the model"
        plain = cls in (nn.Linear, nn.Embedding, nn.ModuleList) or is_silu(module)
        if not plain and not is_from_transformers(cls, f"models.{family}.modeling_{family}"):
            return f"{where} is a {cls.__name__}, which it does not know"
        may_be_split = isinstance(module, nn.Linear) or hasattr(module, "experts") or moe.follows_convention(cls)
        known = [is_idle_hook, is_shard_hook] if may_be_split else [is_idle_hook]
        if "forward" in vars(module) or has_other_hook(module, *known):
            return f"{where} has a hook"
        if moe.follows_convention(cls) and not moe.is_swiglu(module):
            return f"{where} is not gated by SiLU"
    return None if getattr(model.config, "is_causal", True) else "the model's attention is not causal"


def read(model: Any) -> Anatomy:
    body, config = model.model, model.config
    window = config.sliding_window if _WINDOW_IN_CONFIG[config.model_type] else None
    blocks = [
        Block(
            _norm(layer.input_layernorm),
            _attention(layer.self_attn, window),
            _norm(layer.post_attention_layernorm),
            _moe(layer.mlp) if hasattr(layer.mlp, "experts") else _mlp(layer.mlp),
        )
        for layer in body.layers[: config.num_hidden_layers]
    ]
    return Anatomy(body.embed_tokens, body.rotary_emb, blocks, _norm(body.norm), model.lm_head)


def shallow(model: Any) -> Any:
    """A model that shares this one's modules, but ends after two blocks, or after the first of each kind."""
    kinds = [type(layer.mlp) for layer in model.model.layers]
    depth = max(2, *(kinds.index(kind) + 1 for kind in kinds))
    whole, body = copy.copy(model), copy.copy(model.model)
    vars(body)[MODULES] = own_modules(body) | {"layers": body.layers[:depth]}
    vars(whole)[MODULES] = own_modules(whole) | {"model": body}
    return whole


def _norm(module: Any) -> tuple[Tensor, float]:
    return module.weight, module.variance_epsilon


def _attention(module: Any, window: int | None) -> Attention:
    norms = (_norm(module.q_norm), _norm(module.k_norm)) if hasattr(module, "q_norm") else ()
    window = window or getattr(module, "sliding_window", None) or 0
    inputs = module.q_proj, module.k_proj, module.v_proj
    return Attention(inputs, module.o_proj, module.head_dim, module.scaling, window, norms)


def _mlp(module: Any) -> Mlp:
    return Mlp(module.gate_proj, module.up_proj, module.down_proj)


def _moe(module: Any) -> Moe:
    shared = _mlp(module.shared_expert) if hasattr(module, "shared_expert") else None
    normalize = getattr(module.gate, "norm_topk_prob", True)
    return Moe(module, module.gate, normalize, module.experts, shared, getattr(module, "shared_expert_gate", None))
