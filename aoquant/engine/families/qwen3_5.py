"""The adapter for Qwen3.5 and later, and for Qwen3-Next: the gated delta rule, with gated attention now and then."""

from __future__ import annotations

from typing import Any

from aoquant.engine.families.llama import mlp_or_moe
from aoquant.engine.families.reader import Family, Reader, require
from aoquant.engine.spec import GatedDelta, LayerSpec


def _gated_delta(reader: Reader, module: Any) -> GatedDelta:
    activations = {module.activation, getattr(module.norm, "activation", "silu")}
    require(activations <= {"silu", "swish"}, "the engine's recurrent layers have no other activation than SiLU")
    require(module.conv1d.bias is None, "the engine's recurrent layers have no bias in their convolution")
    grouped = hasattr(module, "in_proj_qkvz")
    return GatedDelta(
        qkvz=(module.in_proj_qkvz,) if grouped else (module.in_proj_qkv, module.in_proj_z),
        gates=(module.in_proj_ba,) if grouped else (module.in_proj_b, module.in_proj_a),
        conv=module.conv1d.weight,
        a_log=module.A_log,
        dt_bias=module.dt_bias,
        norm=reader.norm(module.norm)._replace(plus_one=False),
        output=module.out_proj,
        num_key_heads=module.num_k_heads,
        num_value_heads=module.num_v_heads,
        key_dim=module.head_k_dim,
        value_dim=module.head_v_dim,
        grouped=grouped,
    )


def _layer(reader: Reader, module: Any) -> LayerSpec:
    mlp = mlp_or_moe(reader, module.mlp)
    if hasattr(module, "linear_attn"):
        return reader.layer(module, _gated_delta(reader, module.linear_attn), mlp)
    return reader.layer(module, reader.attention(module.self_attn)._replace(gated=True), mlp)


FAMILIES = {
    "qwen3_5_text": Family(_layer, plus_one=True, rope_axes=3),
    "qwen3_5_moe_text": Family(_layer, plus_one=True, rope_axes=3),
    "qwen3_next": Family(_layer, plus_one=True),
}
