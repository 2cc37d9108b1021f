"""Tiny random models that keep state of a fixed size, in the families that the engine has no layers for."""

import copy

import pytest
import torch
import transformers

from tests.tiny_models import VOCABULARY

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "tie_word_embeddings": False}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HEADS = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
_LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "num_local_experts": 4}
_ZAMBA = _HEADS | {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"], "mamba_d_state": 8}
_ZAMBA |= {"tie_word_embeddings": True}  # which also ties its attention blocks
_INKLING = (
    _HEADS | _EXPERTS | {"head_dim": 16, "n_routed_experts": 4, "unpadded_vocab_size": VOCABULARY, "rel_extent": 8}
)
_INKLING |= {"swa_num_attention_heads": 8, "swa_num_key_value_heads": 2, "swa_head_dim": 16, "sliding_window_size": 5}
_INKLING |= {"num_attention_heads": 8, "layer_types": ["hybrid_sliding", "hybrid"]}

HYBRIDS = {
    "mamba": {"state_size": 8, "time_step_rank": 32},
    "falcon_mamba": {"state_size": 8, "time_step_rank": 32},
    "mamba2": {"state_size": 8, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
    "bamba": _HEADS | _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _HEADS | _MAMBA | {"mamba_d_ssm": 32},
    "granitemoehybrid": _HEADS | _MAMBA | _LINEAR | {"num_local_experts": 4, "shared_intermediate_size": 32},
    "jamba": _HEADS
    | {
        "num_experts": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "mamba_dt_rank": 32,
        "use_mamba_kernels": False,
    },
    "nemotron_h": _HEADS
    | _EXPERTS
    | {"num_hidden_layers": 4, "layers_block_type": ["mamba", "moe", "attention", "mlp"], "head_dim": 16}
    | {"ssm_state_size": 8, "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 1, "chunk_size": 8}
    | {"moe_shared_expert_intermediate_size": 32},
    "zamba": _ZAMBA | {"use_mamba_kernels": False},
    "zamba2": _ZAMBA | {"chunk_size": 8, "use_mem_rope": True},
    "lfm2": _HEADS | {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": _HEADS
    | _EXPERTS
    | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 4},
    "kimi_linear": _HEADS | _EXPERTS | _LINEAR | _LATENT | {"linear_head_dim": 32, "linear_num_heads": 8},
    "olmo_hybrid": _HEADS | _LINEAR | _DELTA,
    "qwen3_next": _HEADS | _LINEAR | _DELTA | _EXPERTS | {"num_experts": 4, "head_dim": 16},
    "zaya": _HEADS
    | {"head_dim": 16, "moe_intermediate_size": 32, "num_experts": 4, "router_hidden_size": 16}
    | {"sliding_window": 5, "layer_types": ["hybrid_sliding", "hybrid"]},
    "lfm3": _HEADS
    | {"num_hidden_layers": 3, "layer_types": ["conv", "sliding_attention", "full_attention"]}
    | {"head_dim": 16, "sliding_window": 5, "num_attention_heads": 8},
    "bailing_hybrid": _HEADS
    | _EXPERTS
    | _LINEAR
    | _LATENT
    | {"head_dim": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "n_group": 1, "topk_group": 1},
    "inkling_text": _INKLING | {"logits_mup_width_multiplier": 1.0},
    "inkling2_text": _INKLING,
    "inkling2_loop_text": _INKLING
    | {"num_hidden_layers": 4, "layer_types": _INKLING["layer_types"] * 2}
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "loop_gate_rank": 32, "n_layers_per_attn_res_block": 1},
    "lara_mini": _HEADS | _LINEAR | _DELTA | _EXPERTS | {"num_experts": 4, "head_dim": 16},
}
# Those whose state is outside transformers' common cache
UNCAPTURED = {
    "rwkv": {"attention_hidden_size": 32, "intermediate_size": 32},
    "recurrent_gemma": _HEADS | {"lru_width": 32, "intermediate_size": 64, "block_types": ["recurrent", "attention"]},
    "minimax": _HEADS | _LINEAR | {"num_local_experts": 4, "head_dim": 16},
}


def hybrid(family, dtype=torch.float32):
    """Its weights are large enough for a token to depend on those before it, and no token ends an answer."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(_SIZES | (HYBRIDS | UNCAPTURED)[family]))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "A_log" not in name:
            torch.nn.init.normal_(weight, std=0.3)
    model.generation_config.eos_token_id = None
    return model
