"""The shapes of well-known models, as transformers configs, so that benchmarks need no download."""

from __future__ import annotations

import re
from typing import Any

_CONFIG_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "max_position_embeddings"),
)


def _config(*row: Any, **rest: Any) -> dict[str, Any]:
    return dict(zip(_CONFIG_KEYS, row, strict=True)) | rest


_GEMMA_4: dict[str, Any] = {"head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "sliding_window": 1024}
_GEMMA_4 |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
SHAPES = {
    "llama-3-8b": _config("llama", 32, 4096, 14336, 32, 8, 128256, 8192),
    "qwen2.5-0.5b": _config("qwen2", 24, 896, 4864, 14, 2, 151936, 32768, tie_word_embeddings=True),
    "llama-3-70b": _config("llama", 80, 8192, 28672, 64, 8, 128256, 8192),
    "qwen1.5-moe": _config("qwen2_moe", 24, 2048, 5632, 16, 16, 151936, 8192, num_experts=60, num_experts_per_tok=4)
    | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    "mixtral-8x7b": _config(
        "mixtral", 32, 4096, 14336, 32, 8, 32000, 32768, num_local_experts=8, num_experts_per_tok=2
    ),
    "qwen3-30b-a3b": _config("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 40960, num_experts=128, num_experts_per_tok=8)
    | {"moe_intermediate_size": 768, "head_dim": 128},
    "llama-3.2-1b": _config("llama", 16, 2048, 8192, 32, 8, 128256, 131072, tie_word_embeddings=True),
    "qwen3.5-9b": _config("qwen3_5_text", 32, 4096, 12288, 16, 4, 248320, 262144, linear_num_value_heads=32),
    "qwen3.8-27b": _config("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, 262144, linear_num_value_heads=48),
    "qwen3.6-35b-a3b": _config("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 248320, 262144, num_experts=256)
    | {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    "gemma-4-31b": _config("gemma4_text", 60, 5376, 21504, 32, 16, 262144, 262144, **_GEMMA_4)
    | {"num_global_key_value_heads": 4},
    "gemma-4-26b-a4b": _config("gemma4_text", 30, 2816, 2112, 16, 8, 262144, 262144, **_GEMMA_4, enable_moe_block=True)
    | {"num_global_key_value_heads": 2, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gpt-oss-20b": _config("gpt_oss", 24, 2880, 2880, 64, 8, 201088, 131072, head_dim=64, sliding_window=128)
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
    "glm-4.7-flash": _config("glm4_moe_lite", 47, 2048, 10240, 20, 20, 154880, 202752, n_routed_experts=64)
    | {"num_experts_per_tok": 4, "moe_intermediate_size": 1536, "kv_lora_rank": 512, "q_lora_rank": 768},
}
# What a hub name has besides a shape's name. The owners are listed, since others reuse these names for other models.
_OWNER = "(?:(?:meta-llama|qwen|mistralai|google|openai|zai-org)/)?"
_HUB_NAME = re.compile(_OWNER + r"(?:meta-)?(.+?)(?:-a2\.7b)?(?:-instruct|-chat|-it)?(?:-v0\.1)?")


def find(name: str) -> dict[str, Any] | None:
    """The config for a shape's name, or for the hub name of its model."""
    match = _HUB_NAME.fullmatch(name.strip().lower())
    return SHAPES.get(match[1]) if match else None
