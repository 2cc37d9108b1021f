"""The matrices of well-known models, for benchmarks and tests."""

from typing import NamedTuple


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


DENSE = {
    "llama-3-8b": block(4096, 14336, 32, 8, 128),
    "qwen2.5-0.5b": block(896, 4864, 14, 2, 64),
    "llama-3-70b": block(8192, 28672, 64, 8, 128),
}
EXPERTS = {
    "qwen1.5-moe": Experts(60, 4, 2048, 1408),
    "mixtral-8x7b": Experts(8, 2, 4096, 14336),
    "qwen3-30b-a3b": Experts(128, 8, 2048, 768),
}
AWKWARD = [(1, 1), (72, 192), (577, 577), (1536, 576), (40, 10944), (64, 7392)]
ROWS = [1, 2, 5, 16, 17, 33, 64, 100, 256, 1000, 2048]
