"""The adapter for Gemma 2, 3 and 4, whose layers have a norm on both sides of the attention and of the MLP."""

from __future__ import annotations

from typing import Any

from aoquant.engine.families.reader import Family, InexpressibleError, Reader, require
from aoquant.engine.spec import Attention, LayerSpec, Mlp, Moe, PerLayerInput, PerLayerTable, Router
from aoquant.utils.compat.transformers import ATTENTION

_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def _layer(reader: Reader, module: Any, attention: Attention, mlp: Mlp | Moe) -> LayerSpec:
    return LayerSpec(
        mixer_norm=reader.norm(module.input_layernorm),
        mixer=attention,
        post_mixer_norm=reader.norm(module.post_attention_layernorm),
        mlp_norm=reader.norm(module.pre_feedforward_layernorm),
        mlp=mlp,
        post_mlp_norm=reader.norm(module.post_feedforward_layernorm),
    )


def _gemma2_layer(reader: Reader, module: Any) -> LayerSpec:
    """transformers caps the scores in its eager attention, and not in SDPA."""
    cap = module.self_attn.attn_logit_softcapping if getattr(reader.config, ATTENTION) == "eager" else None
    attention = reader.attention(module.self_attn)._replace(soft_cap=cap or 0.0)
    return _layer(reader, module, attention, reader.mlp(module.mlp))


def _gemma3_layer(reader: Reader, module: Any) -> LayerSpec:
    return _layer(reader, module, reader.attention(module.self_attn), reader.mlp(module.mlp))


def _gemma4_layer(reader: Reader, module: Any) -> LayerSpec:
    mlp = _moe(reader, module) if hasattr(module, "experts") else reader.mlp(module.mlp)
    layer = _layer(reader, module, _gemma4_attention(reader, module), mlp)._replace(scalar=module.layer_scalar)
    if not hasattr(module, "per_layer_input_gate"):
        return layer
    norm, activation = reader.norm(module.post_per_layer_input_norm), reader.activation(module.act_fn)
    own_input = PerLayerInput(module.per_layer_input_gate, module.per_layer_projection, norm, activation)
    return layer._replace(per_layer_input=own_input)


def _gemma4_attention(reader: Reader, layer: Any) -> Attention:
    module = layer.self_attn
    attention = reader.attention(module)
    if not module.is_kv_shared_layer:
        return attention._replace(values_are_keys=module.v_proj is None)
    for index in reversed(range(reader.layers.index(layer))):
        earlier = reader.layers[index].self_attn
        if earlier.store_full_length_kv and earlier.layer_type == module.layer_type:
            return attention._replace(qkv=(module.q_proj,), kv_source=index)
    raise InexpressibleError("a layer reads keys and values that no earlier layer makes")


def _moe(reader: Reader, layer: Any) -> Moe:
    module = layer.router
    norm = reader.norm(module.norm)._replace(weight=module.scale)
    router = Router(module.proj.weight, reader.config.top_k_experts, expert_scales=module.per_expert_scale, norm=norm)
    norms = layer.pre_feedforward_layernorm_2, layer.post_feedforward_layernorm_1, layer.post_feedforward_layernorm_2
    return reader.moe(router, layer.experts, shared=reader.mlp(layer.mlp), norms=tuple(map(reader.norm, norms)))


def _ends(reader: Reader) -> dict[str, Any]:
    """Gemma 3's vision-language class does not cap its logits, whatever its text config says."""
    return {"logit_cap": getattr(reader.model.config, "final_logit_softcapping", None) or 0.0}


def _gemma4_ends(reader: Reader) -> dict[str, Any]:
    decoder, config = reader.decoder, reader.config
    vocabulary, table = decoder.embed_tokens.weight.shape[0], None
    if hasattr(decoder, "embed_tokens_per_layer"):
        table = PerLayerTable(
            decoder.embed_tokens_per_layer,
            decoder.per_layer_model_projection,
            decoder.per_layer_model_projection_scale,
            reader.norm(decoder.per_layer_projection_norm),
            decoder.per_layer_input_scale,
        )
        require(decoder.embed_tokens_per_layer.weight.shape[0] >= vocabulary, "some tokens have no per-layer inputs")
    placeholders = (getattr(reader.model.config, name, None) for name in _PLACEHOLDERS)
    aliases = tuple((each, config.pad_token_id) for each in placeholders if each is not None and each < vocabulary)
    return {"per_layer_table": table, "logit_cap": config.final_logit_softcapping or 0.0, "id_aliases": aliases}


FAMILIES = {
    "gemma2": Family(_gemma2_layer, _ends, plus_one=True),
    "gemma3_text": Family(_gemma3_layer, _ends, plus_one=True),
    "gemma4_text": Family(_gemma4_layer, _gemma4_ends),
    "gemma4_unified_text": Family(_gemma4_layer, _gemma4_ends),
}
