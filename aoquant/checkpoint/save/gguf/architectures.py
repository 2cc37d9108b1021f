"""llama.cpp's architectures, and a transformers config as their metadata.

llama.cpp fixes some things in its code that a config can change. A config that does is refused.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from aoquant.formats import FormatError

SLIDING = "sliding_attention"
Metadata = dict[str, Any]  # by the keys' names after the architecture's
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_YARN_DEFAULTS |= dict.fromkeys(["attention_factor", "mscale", "mscale_all_dim"], 0)


class Architecture(NamedTuple):
    name: str  # llama.cpp's
    plus_one: bool = False  # its norms multiply by 1 + weight in transformers, and by the weight in llama.cpp
    activation: str = "silu"
    normalizes_top_k: bool | None = None  # None if it has no experts
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    pairs_rope: bool = False  # llama.cpp turns neighbouring values, where transformers turns a head's halves
    biases: tuple[str, ...] = ()  # the tensors that may have one
    recurrent: bool = False
    tiles_value_heads: bool = False  # value head i goes with key head i % num_key_heads, and not with i // group
    window_period: int = 0  # every so many layers sees all tokens, unless the file says otherwise
    wide_layers: int = 0  # with this many layers, scores are scaled by hidden_size / num_heads and not by head_dim


_QKV = ("attn_q", "attn_k", "attn_v")
_LLAMA = Architecture(
    "llama",
    rope_types=("default", "linear", "yarn", "llama3"),
    pairs_rope=True,
    biases=(*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
)
_QWEN35 = Architecture("qwen35", plus_one=True, recurrent=True, tiles_value_heads=True)
_GEMMA = Architecture("gemma2", plus_one=True, activation="gelu_pytorch_tanh", rope_types=("default",))
_GEMMA4 = _GEMMA._replace(name="gemma4", plus_one=False, rope_types=("default", "proportional"))

# By the model_type of the text decoder's config
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA._replace(normalizes_top_k=True),
    "qwen2": Architecture("qwen2", biases=_QKV),
    "qwen2_moe": Architecture("qwen2moe", normalizes_top_k=False, biases=_QKV),
    "qwen3": Architecture("qwen3"),
    "qwen3_moe": Architecture("qwen3moe", normalizes_top_k=True),
    "qwen3_next": _QWEN35._replace(name="qwen3next", normalizes_top_k=True, tiles_value_heads=False),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": _QWEN35._replace(name="qwen35moe", normalizes_top_k=True),
    "gemma2": _GEMMA._replace(window_period=2, wide_layers=46),
    "gemma3_text": _GEMMA._replace(name="gemma3", rope_types=("default", "linear"), window_period=6, wide_layers=62),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
}


def require(condition: object, what: str) -> None:
    if not condition:
        raise FormatError(f"llama.cpp cannot run this model, because {what}. Choose a format other than gguf.")


def architecture_of(model: Any) -> Architecture:
    kind = model.config.get_text_config().model_type
    if kind not in ARCHITECTURES or model.is_remote_code():
        known = ", ".join(dict.fromkeys(name.removesuffix("_text") for name in ARCHITECTURES))
        raise FormatError(f"gguf is not written for this {kind} model. It is written for transformers' own {known}.")
    if not hasattr(model, "lm_head"):
        raise FormatError(f"gguf is written for models that generate text, and {type(model).__name__} has no lm_head.")
    return ARCHITECTURES[kind]


def metadata(model: Any, decoder: Any, architecture: Architecture, notes: list[str]) -> Metadata:
    """Sizes that can differ between layers are read from the modules."""
    config, layers = decoder.config, decoder.layers
    attentions = [layer.self_attn for layer in layers if hasattr(layer, "self_attn")]
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    require(activation == architecture.activation, f"its activation is {activation}, not {architecture.activation}")
    require(getattr(config, "use_bidirectional_attention", None) in (None, False, "vision"), "it is not causal")
    require(attentions, "it has no attention layer")
    head_dim = attentions[-1].head_dim
    found: Metadata = {
        "block_count": len(layers),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": _one_or_each([_mlp_size(layer, config) for layer in layers]),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": _one_or_each(
            [config.num_attention_heads // each.num_key_value_groups for each in attentions]
        ),
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    found |= _rope(config, architecture, head_dim) | _experts(config, layers, architecture)
    if architecture.recurrent:
        return found | _recurrent(config)
    if architecture.name == "gemma4":
        return found | _gemma4(config, attentions)
    if architecture.window_period:
        return found | _gemma(model.config, config, architecture, head_dim)
    window = getattr(config, "sliding_window", None)
    if window and SLIDING in (getattr(config, "layer_types", None) or [SLIDING]) and window < found["context_length"]:
        notes.append(f"llama.cpp has no sliding window for this family, so the context length is its {window} tokens")
        found["context_length"] = window
    return found


def full_rope(config: Any) -> dict[str, Any]:
    """The RoPE parameters of the layers that see all tokens."""
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _mlp_size(layer: Any, config: Any) -> int:
    mlp = getattr(layer.mlp, "shared_expert", layer.mlp)
    return mlp.up_proj.weight.shape[0] if hasattr(mlp, "up_proj") else config.intermediate_size


def _rope(config: Any, architecture: Architecture, head_dim: int) -> Metadata:
    rope = full_rope(config)
    kind = rope["rope_type"]
    require(kind in architecture.rope_types, f"its RoPE is of the type {kind}")
    fraction = rope.get("partial_rotary_factor", 1) if architecture.recurrent else 1
    found: Metadata = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": int(head_dim * fraction)}
    if kind in ("linear", "yarn"):
        found |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        changed = [key for key, usual in _YARN_DEFAULTS.items() if rope.get(key) not in (None, usual)]
        require(not changed, f"its YaRN sets {', '.join(changed)}")
        found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if architecture.tiles_value_heads:
        found["rope.dimension_sections"] = [*rope.get("mrope_section", (11, 11, 10)), 0]
    if sliding := config.rope_parameters.get(SLIDING):
        require(sliding["rope_type"] == "default", f"its windowed layers' RoPE is of the type {sliding['rope_type']}")
        found["rope.freq_base_swa"] = float(sliding["rope_theta"])
    return found


def _experts(config: Any, layers: Any, architecture: Architecture) -> Metadata:
    stacks: list[Any] = [getattr(layer, "experts", getattr(layer.mlp, "experts", None)) for layer in layers]
    if all(stack is None for stack in stacks):
        require(architecture.normalizes_top_k is None, "it has no experts")
        return {}
    require(all(stack is not None for stack in stacks), "only some of its layers have experts")
    normalizes = getattr(config, "norm_topk_prob", architecture.normalizes_top_k)
    require(normalizes == architecture.normalizes_top_k, f"its norm_topk_prob is {normalizes}")
    count, _, size = stacks[0].down_proj.shape
    top_k = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
    found = {"expert_count": count, "expert_used_count": top_k, "expert_feed_forward_length": size}
    if hasattr(layers[0].mlp, "shared_expert"):
        found["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    return found


def _period(kinds: list[str]) -> int:
    """Every so many layers is one of full attention."""
    full = [kind == "full_attention" for kind in kinds]
    period = [*full, True].index(True) + 1
    require(full == [(index + 1) % period == 0 for index in range(len(full))], "its layer_types do not repeat evenly")
    return period


def _recurrent(config: Any) -> Metadata:
    require(config.linear_key_head_dim == config.linear_value_head_dim, "its recurrent keys and values differ in size")
    return {
        "full_attention_interval": _period(config.layer_types),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _gemma(outer: Any, config: Any, architecture: Architecture, head_dim: int) -> Metadata:
    """Gemma 3's vision-language class does not cap its logits, so that cap is read from the `outer` config."""
    is_wide = config.num_hidden_layers == architecture.wide_layers
    scalar = config.hidden_size // config.num_attention_heads if is_wide else head_dim
    require(config.query_pre_attn_scalar == scalar, f"its query_pre_attn_scalar is not {scalar}")
    found: Metadata = {"attention.sliding_window": config.sliding_window}
    if (period := _period(config.layer_types)) != architecture.window_period:
        found["attention.sliding_window_pattern"] = period
    caps = {"final_logit_softcapping": getattr(outer, "final_logit_softcapping", None)}
    if architecture.name == "gemma2":
        caps["attn_logit_softcapping"] = config.attn_logit_softcapping
        require(all(caps.values()), "it lacks a soft cap")
    return found | {key: float(cap) for key, cap in caps.items() if cap}


def _gemma4(config: Any, attentions: list[Any]) -> Metadata:
    sliding, shared = [kind == SLIDING for kind in config.layer_types], config.num_kv_shared_layers
    require(any(sliding) and not sliding[-1], "its layer_types do not end in full attention after a window")
    require(not shared or sliding[:-shared][-2:] == [True, False], "other layers than usual share their keys")
    head_dim = attentions[sliding.index(True)].head_dim
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": shared,
        "attention.key_length_swa": head_dim,
        "attention.value_length_swa": head_dim,
        "rope.dimension_count_swa": head_dim,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", None) or 0,
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }
