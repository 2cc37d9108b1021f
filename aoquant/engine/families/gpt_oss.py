"""The adapter for gpt-oss: attention sinks, and experts with biases and a clamped gate."""

from __future__ import annotations

from typing import Any

from aoquant.engine.families.reader import Family, Reader, require
from aoquant.engine.spec import LayerSpec, Moe, Router
from aoquant.kernels.cuda.norm.activation import CLAMP_ALPHA, CLAMP_LIMIT, Activation
from aoquant.utils.compat.transformers import APPLY_GATE


def _layer(reader: Reader, module: Any) -> LayerSpec:
    experts, gate = module.mlp.experts, module.mlp.router
    usual = (experts.alpha, experts.limit) == (CLAMP_ALPHA, CLAMP_LIMIT) and APPLY_GATE not in vars(experts)
    require(usual, f"the engine's clamped gate has a swiglu_alpha of {CLAMP_ALPHA} and a swiglu_limit of {CLAMP_LIMIT}")
    moe = Moe(Router(gate.weight, gate.top_k, bias=gate.bias), experts, Activation.CLAMPED)
    return reader.layer(module, reader.attention(module.self_attn)._replace(sinks=module.self_attn.sinks), moe)


FAMILIES = {"gpt_oss": Family(_layer)}
