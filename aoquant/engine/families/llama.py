"""The adapter for Llama, and for the families whose layers differ from it in little but their numbers."""

from __future__ import annotations

from typing import Any

from aoquant.engine.families.reader import Family, Reader
from aoquant.engine.spec import LayerSpec, Mlp, Moe, Router


def mlp_or_moe(reader: Reader, module: Any) -> Mlp | Moe:
    """A dense MLP, or experts behind a softmax, with Qwen's gated shared expert where there is one."""
    if not hasattr(module, "experts"):
        return reader.mlp(module)
    gate = module.gate if hasattr(module, "gate") else module.router
    router = Router(gate.weight, gate.top_k, bool(getattr(gate, "norm_topk_prob", True)))
    shared = reader.mlp(module.shared_expert) if hasattr(module, "shared_expert") else None
    shared_gate = getattr(module, "shared_expert_gate", None)
    return reader.moe(router, module.experts, shared=shared, shared_gate=shared_gate, module=module)


def _layer(reader: Reader, module: Any) -> LayerSpec:
    mlp = mlp_or_moe(reader, module.mlp if hasattr(module, "mlp") else module.block_sparse_moe)
    layer = reader.layer(module, reader.attention(module.self_attn), mlp)
    return layer._replace(residual_scale=getattr(module, "residual_multiplier", 1.0))


def _ministral3_layer(reader: Reader, module: Any) -> LayerSpec:
    attention, options = reader.attention(module.self_attn), reader.config.rope_parameters
    if beta := options.get("llama_4_scaling_beta"):
        rope = attention.rope._replace(query_growth=(beta, options["original_max_position_embeddings"]))
        attention = attention._replace(rope=rope)
    return reader.layer(module, attention, reader.mlp(module.mlp))


def _granite_ends(reader: Reader) -> dict[str, Any]:
    return {"embed_scale": reader.decoder.embedding_multiplier, "logit_scale": 1 / reader.config.logits_scaling}


FAMILIES = {
    "llama": Family(_layer, splits=True),
    "mistral": Family(_layer, window_in_config=True, splits=True),
    "mixtral": Family(_layer, window_in_config=True, splits=True),
    "qwen2": Family(_layer, splits=True),
    "qwen2_moe": Family(_layer, splits=True),
    "qwen3": Family(_layer, splits=True),
    "qwen3_moe": Family(_layer, window_in_config=True, splits=True),
    "phi3": Family(_layer, window_in_config=True, long_rope=True),
    "granite": Family(_layer, _granite_ends),
    "granitemoe": Family(_layer, _granite_ends),
    "ministral3": Family(_ministral3_layer, window_in_config=True),
}
