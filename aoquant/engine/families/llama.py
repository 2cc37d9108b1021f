"""The adapter for Llama, and for the families whose layers differ from it only in what a `LayerSpec` holds."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from aoquant.engine.spec import Attention, LayerSpec, Mlp, ModelSpec, Moe, Rope, Router
from aoquant.kernels.cuda.norm.rms_norm import Norm
from aoquant.models.hooks import has_other_hook, is_shard_hook, is_split
from aoquant.nn import moe
from aoquant.utils.compat.torch import MODULES, own_modules
from aoquant.utils.compat.transformers import is_from_transformers, is_idle_hook, is_silu

# A sliding window holds for the layers that have one in their attention module. In the families marked True, the
# config's window holds for every layer.
_WINDOW_IN_CONFIG = {
    "llama": False,
    "mistral": True,
    "mixtral": True,
    "qwen2": False,
    "qwen2_moe": False,
    "qwen3": False,
    "qwen3_moe": True,
}


def why_not(model: Any) -> str | None:
    """Why `read` might not tell all that the model does. None if it will."""
    family = model.config.model_type
    if family not in _WINDOW_IN_CONFIG:
        return f"the engine has layers for {', '.join(_WINDOW_IN_CONFIG)}, and not {family}"
    for path, module in model.named_modules():
        cls, where = vars(type(module)).get("float_class", type(module)), path or "the model"
        plain = cls in (nn.Linear, nn.Embedding, nn.ModuleList) or is_silu(module)
        if not plain and not is_from_transformers(cls, f"models.{family}.modeling_{family}"):
            return f"{where} is a {cls.__name__}, which {family} models do not have"
        may_be_split = isinstance(module, nn.Linear) or hasattr(module, "experts") or moe.follows_convention(cls)
        known = [is_idle_hook, is_shard_hook] if may_be_split else [is_idle_hook]
        if "forward" in vars(module) or has_other_hook(module, *known):
            return f"{where} has a hook"
        if moe.follows_convention(cls) and not moe.is_swiglu(module):
            return f"{where} is not gated by SiLU"
    for name, weight in model.named_parameters():
        if weight.dtype != model.dtype:
            return f"{name} is in {weight.dtype}, unlike the rest"
    return None if getattr(model.config, "is_causal", True) else "the model's attention is not causal"


def read(model: Any) -> ModelSpec:
    body, config = model.model, model.config
    window = config.sliding_window if _WINDOW_IN_CONFIG[config.model_type] else None
    layers = [
        LayerSpec(
            _norm(layer.input_layernorm),
            _attention(layer.self_attn, window, body.rotary_emb),
            _norm(layer.post_attention_layernorm),
            _moe(layer.mlp) if hasattr(layer.mlp, "experts") else _mlp(layer.mlp),
        )
        for layer in body.layers[: config.num_hidden_layers]
    ]
    return ModelSpec(body.embed_tokens, layers, _norm(body.norm), model.lm_head, is_split(model))


def shallow(model: Any) -> Any:
    """A model that shares this one's modules, but ends after two layers, or after the first of each kind."""
    kinds = [type(layer.mlp) for layer in model.model.layers]
    depth = max(2, *(kinds.index(kind) + 1 for kind in kinds))
    whole, body = copy.copy(model), copy.copy(model.model)
    vars(body)[MODULES] = own_modules(body) | {"layers": body.layers[:depth]}
    vars(whole)[MODULES] = own_modules(whole) | {"model": body}
    return whole


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


def _attention(module: Any, window: int | None, rotary: nn.Module) -> Attention:
    norms = (_norm(module.q_norm), _norm(module.k_norm)) if hasattr(module, "q_norm") else ()
    window = window or getattr(module, "sliding_window", None) or 0
    qkv = module.q_proj, module.k_proj, module.v_proj
    heads = (layer.weight.shape[0] // module.head_dim for layer in qkv[:2])
    rope = Rope(rotary, module.head_dim)
    return Attention(qkv, module.o_proj, *heads, module.head_dim, module.scaling, rope, window, *norms)


def _mlp(module: Any) -> Mlp:
    return Mlp((module.gate_proj, module.up_proj), module.down_proj)


def _moe(module: Any) -> Moe:
    shared = _mlp(module.shared_expert) if hasattr(module, "shared_expert") else None
    normalize = getattr(module.gate, "norm_topk_prob", True)
    router, gate = Router(module.gate.weight, module.gate.top_k, normalize), getattr(module, "shared_expert_gate", None)
    return Moe(router, module.experts, shared=shared, shared_gate=gate, module=module)
