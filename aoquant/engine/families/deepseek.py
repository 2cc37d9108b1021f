"""The adapter for the families that route by a sigmoid and a correction bias: DeepSeek-V3, GLM-4 MoE and MiniMax-M2."""

from __future__ import annotations

from typing import Any

import torch

from aoquant.engine.families.reader import Family, Reader, require
from aoquant.engine.spec import LatentAttention, LayerSpec, Mlp, Moe, Router


def _latent_attention(reader: Reader, module: Any) -> LatentAttention:
    require(module.num_key_value_groups == 1, "the engine's latent attention has a key for each query head")
    low_rank = module.q_lora_rank is not None
    return LatentAttention(
        q_down=module.q_a_proj if low_rank else None,
        q_norm=reader.optional_norm(module, "q_a_layernorm"),
        q_up=module.q_b_proj if low_rank else module.q_proj,
        kv_down=module.kv_a_proj_with_mqa,
        kv_norm=reader.norm(module.kv_a_layernorm),
        kv_up=module.kv_b_proj,
        output=module.o_proj,
        num_heads=module.num_heads,
        nope_dim=module.qk_nope_head_dim,
        value_dim=module.v_head_dim,
        scale=module.scaling,
        rope=reader.rope()._replace(interleaved=bool(reader.config.rope_interleave)),
    )


def _mlp_or_moe(reader: Reader, module: Any) -> Mlp | Moe:
    if not hasattr(module, "experts"):
        return reader.mlp(module)
    gate = module.gate
    router = Router(
        gate.weight,
        gate.top_k,
        bool(gate.norm_topk_prob),
        sigmoid=True,
        float32=True,
        choice_bias=gate.e_score_correction_bias,
        num_groups=gate.num_group,
        top_groups=gate.topk_group,
        scale=gate.routed_scaling_factor,
    )
    shared = reader.mlp(module.shared_experts) if module.shared_experts.intermediate_size else None
    return reader.moe(router, module.experts, shared=shared, module=module)


def _latent_layer(reader: Reader, module: Any) -> LayerSpec:
    return reader.layer(module, _latent_attention(reader, module.self_attn), _mlp_or_moe(reader, module.mlp))


def _glm4_moe_layer(reader: Reader, module: Any) -> LayerSpec:
    return reader.layer(module, reader.attention(module.self_attn), _mlp_or_moe(reader, module.mlp))


def _minimax_m2_layer(reader: Reader, module: Any) -> LayerSpec:
    block, weight = module.mlp, module.mlp.gate.weight
    float32, bias = weight.dtype == torch.float32, block.e_score_correction_bias
    router = Router(weight, block.gate.top_k, sigmoid=True, float32=float32, choice_bias=bias)
    return reader.layer(module, reader.attention(module.self_attn), reader.moe(router, block.experts, module=block))


FAMILIES = {
    "deepseek_v3": Family(_latent_layer),
    "glm4_moe_lite": Family(_latent_layer),
    "glm4_moe": Family(_glm4_moe_layer),
    "minimax_m2": Family(_minimax_m2_layer),
}
