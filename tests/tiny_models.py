"""Tiny random transformers models, with each family's real architecture."""

import copy

import torch
import transformers

VOCABULARY = 160

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEADS = _DECODER | {"head_dim": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_MAMBA = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "state_size": 8}
_CAUSAL = "AutoModelForCausalLM"

# family (transformers' model type): its auto class and its config
_MODELS = {
    "llama": (_CAUSAL, _DECODER),
    "qwen2": (_CAUSAL, _DECODER),
    "qwen3": (_CAUSAL, _HEADS),
    "gemma": (_CAUSAL, _HEADS),
    "phi3": (_CAUSAL, _DECODER),
    "mixtral": (_CAUSAL, _DECODER | _LOCAL_EXPERTS),
    "qwen2_moe": (_CAUSAL, _DECODER | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 256}),
    "qwen3_moe": (_CAUSAL, _HEADS | _QWEN_EXPERTS),
    "deepseek_v3": (
        _CAUSAL,
        _DECODER
        | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
        | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 128, "kv_lora_rank": 128}
        | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32},
    ),
    "gpt_oss": (_CAUSAL, _HEADS | _LOCAL_EXPERTS | {"max_position_embeddings": 131072}),
    "llama4_text": (_CAUSAL, _HEADS | _LOCAL_EXPERTS | {"num_experts_per_tok": 1, "intermediate_size_mlp": 256}),
    "gpt2": (
        _CAUSAL,
        {"vocab_size": VOCABULARY, "n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 512}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "bert": (
        "AutoModel",
        {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256}
        | {"num_hidden_layers": 2, "num_attention_heads": 4},
    ),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"vocab_size": VOCABULARY, "d_model": 128, "d_ff": 256, "d_kv": 32, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
    ),
    "mistral": (_CAUSAL, _DECODER),
    "granitemoe": (_CAUSAL, _DECODER | _LOCAL_EXPERTS),
    "falcon": (
        _CAUSAL,
        {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
    ),
    "jetmoe": (
        _CAUSAL,
        {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
        | {"num_key_value_heads": 2, "kv_channels": 32}
        | _LOCAL_EXPERTS,
    ),
    "dbrx": (
        _CAUSAL,
        {"vocab_size": VOCABULARY, "d_model": 128, "n_heads": 4, "n_layers": 2}
        | {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}
        | {"ffn_config": {"hidden_size": 128, "ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2}},
    ),
    "mamba": (_CAUSAL, _MAMBA),
    "mamba2": (_CAUSAL, _MAMBA | {"num_heads": 8, "head_dim": 32, "n_groups": 1, "chunk_size": 8}),
    "llava": (
        "AutoModelForImageTextToText",
        {"text_config": _DECODER | {"model_type": "llama"}, "image_token_index": VOCABULARY - 1}
        | {
            "vision_config": {"model_type": "clip_vision_model", "hidden_size": 64, "intermediate_size": 108}
            | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
        },
    ),
}
FAMILIES = list(_MODELS)[:14]  # the rest have something unusual, and their own tests
MOE_FAMILIES = ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text"]


def tiny(family, dtype=torch.float32, **config):
    """A two-layer model in eval mode, the same for the same seed. `config` overrides its sizes."""
    model_type = "llama4_text" if family == "llama4" else family
    auto_class, defaults = _MODELS[model_type]
    settings = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(defaults | config))
    model = getattr(transformers, auto_class).from_config(settings, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        # Biases and some routers start as zeros, which would hide a dropped bias or a wrong expert.
        if not parameter.is_meta and not parameter.any() and "norm" not in name.lower():
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def tokens(batch=2, length=7):
    return torch.randint(3, VOCABULARY - 1, (batch, length), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def outputs(model, input_ids=None):
    """The logits, or an encoder's last hidden states."""
    input_ids = (tokens() if input_ids is None else input_ids).to(model.device)
    extra = {"decoder_input_ids": input_ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=input_ids, **extra)[0]
