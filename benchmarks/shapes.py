"""The matrices of well-known models, for benchmarks and tests."""

from typing import NamedTuple

from aoquant.models.shapes import SHAPES


def block(hidden, inner, heads, kv_heads, head_size):
    """The four `(N, K)` matmuls of a decoder block, with q, k, v merged and gate, up merged."""
    return {
        "qkv": ((heads + 2 * kv_heads) * head_size, hidden),
        "o": (hidden, heads * head_size),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
    }


class Experts(NamedTuple):
    count: int
    top_k: int
    hidden: int
    inner: int


def _dense(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim", hidden // heads)
    return block(hidden, config["intermediate_size"], heads, config["num_key_value_heads"], head_size)


def _experts(config):
    count = config.get("num_experts") or config["num_local_experts"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    return Experts(count, config["num_experts_per_tok"], config["hidden_size"], inner)


DENSE = {name: _dense(SHAPES[name]) for name in ("llama-3-8b", "qwen2.5-0.5b", "llama-3-70b")}
EXPERTS = {name: _experts(SHAPES[name]) for name in ("qwen1.5-moe", "mixtral-8x7b", "qwen3-30b-a3b")}
AWKWARD = [(1, 1), (72, 192), (577, 577), (1536, 576), (40, 10944), (64, 7392)]
ROWS = [1, 2, 5, 16, 17, 33, 64, 100, 256, 1000, 2048]
