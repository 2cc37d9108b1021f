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
}
# What a hub name has besides a shape's name. The owners are listed, since others reuse these names for other models.
_HUB_NAME = re.compile(r"(?:(?:meta-llama|qwen|mistralai)/)?(?:meta-)?(.+?)(?:-a2\.7b)?(?:-instruct|-chat)?(?:-v0\.1)?")


def find(name: str) -> dict[str, Any] | None:
    """The config for a shape's name, or for the hub name of its model."""
    match = _HUB_NAME.fullmatch(name.strip().lower())
    return SHAPES.get(match[1]) if match else None
