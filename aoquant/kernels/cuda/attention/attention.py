"""Causal attention with RoPE over a paged KV cache: one kernel for decode steps, and two for steps with prompts.

All that differs between steps is read on the device, from int64 rows of `TOKEN` and `TILE`. They hold addresses, so a
captured graph stays valid when the cache grows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Program, Source, Struct, bind, on_half_sm

PAGE_SIZE = 16  # tokens
MAX_HEAD_DIM, MAX_GROUP = 128, 128
_MAX_SPLITS = 32  # blocks that share one head's pages

TOKEN = Struct(
    "Token",
    cos_sin="const u32*",  # its row of the cos_sin_cache
    slot="u16*",  # its place in its page
    pages="const u16* const*",  # its sequence's page table
    position="i64",  # -1 for padding, which needs a slot and a page table all the same
    last_seen="i64",  # the last position that it sees: its own, or a later one of the same chunk
    earlier_rows="i64",  # in a decode step, how many rows just before it are its own sequence's, and not yet cached
    query_scale="double",
)
TILE = Struct("Tile", first_token="i64", count="i64")  # a run of one sequence's tokens; with no count, unused
_ARGS = Struct(
    "Args",
    (TOKEN, TILE),
    qkv=("const u16*", 3),
    strides=("i64", 3),  # values from one token to the next
    norms=("const u16*", 2),
    tokens="const Token*",
    tiles="const Tile*",
    layer_offset="i64",  # values from a page's address to this layer's part of it
    y="u16*",
    parts="float2*",
    finished="u32*",  # zero between launches
    num_tokens="int",
    max_splits="int",
)
DECODE, ROPE, PREFILL = (
    Source(__file__, name, _ARGS) for name in ("decode_attention", "rope_and_cache", "prefill_attention")
)


class Heads(NamedTuple):
    """The shape of one attention layer."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int = 0  # how many tokens each one sees, or 0 for all before it
    eps: float | None = None  # of the norms of queries and keys, if it has them

    @property
    def group(self) -> int:
        return self.num_heads // self.num_kv_heads


class Layer(NamedTuple):
    heads: Heads
    norms: Sequence[Tensor]  # the weights for queries and for keys, or none
    offset: int  # see `layer_offset`


def _program(source: Source, gpu: Gpu, bf16: bool, heads: Heads, **more: int) -> Program:
    shape = {"NUM_HEADS": heads.num_heads, "NUM_KV_HEADS": heads.num_kv_heads, "HEAD_DIM": heads.head_dim}
    norm = {"QK_NORM": heads.eps is not None, "EPS": float(heads.eps or 0)}
    scores = {"SCALE": heads.scale * math.log2(math.e), "WINDOW": heads.window}
    return source.program(gpu, bf16, **shape, **norm, **scores, PAGE_SIZE=PAGE_SIZE, **more)


def decode_launch(gpu: Gpu, bf16: bool, heads: Heads, num_tokens: int) -> Launch:
    pieces = num_tokens * heads.num_kv_heads * -(-heads.group // 8)
    splits = max(1, min(gpu.num_sms // pieces, _MAX_SPLITS))
    smem_bytes = 9 * 4096 * -(-heads.head_dim // 64)  # a page for each warp, and the new token's parts
    constants = {"num_tokens": num_tokens, "max_splits": splits}
    launch = Launch(_program(DECODE, gpu, bf16, heads), (pieces * splits, 1), 256, constants, smem_bytes)
    return on_half_sm(gpu, launch) if gpu.prefers_half_sm(heads.num_heads * heads.head_dim, num_tokens) else launch


def rope_launch(gpu: Gpu, bf16: bool, heads: Heads, num_tokens: int) -> Launch:
    return Launch(_program(ROPE, gpu, bf16, heads), (num_tokens, 1), 256)


def _block_m(gpu: Gpu, heads: Heads, num_tokens: int) -> int:
    """Higher blocks read shared memory less often, and lower ones fill the GPU sooner."""
    return 64 if heads.group <= 64 and num_tokens * heads.num_heads < 256 * gpu.num_sms else 128


def tile_tokens(gpu: Gpu, heads: Heads, num_tokens: int) -> int:
    """The most tokens in a tile of a step of `num_tokens`."""
    return _block_m(gpu, heads, num_tokens) // heads.group


def prefill_launch(gpu: Gpu, bf16: bool, heads: Heads, num_tokens: int, num_tiles: int) -> Launch:
    block_m = _block_m(gpu, heads, num_tokens)
    smem_bytes = (block_m + 4 * 64) * 128 * -(-heads.head_dim // 64)  # the queries, and two stages of keys and values
    program = _program(PREFILL, gpu, bf16, heads, M_TILES=block_m // 64)
    return Launch(program, (num_tiles * heads.num_kv_heads, 1), 128, smem_bytes=smem_bytes)


class PagedAttention:
    """For one device and dtype. Its launches must not run on two CUDA streams at once.

    `qkv` are `[tokens, heads * head_dim]` with any stride between tokens. Calling a method twice does no harm.
    """

    def __init__(self, like: Tensor) -> None:
        bf16, device = like.dtype == torch.bfloat16, like.get_device()
        self.gpu = gpu = Gpu.of(device)

        def bind_prefill(heads: Heads, num_tokens: int, num_tiles: int) -> tuple[Launcher, Launcher]:
            rope = bind(rope_launch(gpu, bf16, heads, num_tokens), device)
            return rope, bind(prefill_launch(gpu, bf16, heads, num_tokens, num_tiles), device)

        self._decode_launcher = lru_cache(256)(lambda *key: bind(decode_launch(gpu, bf16, *key), device))
        self._prefill_launchers = lru_cache(256)(bind_prefill)
        # Pages are split only while each block has an SM to itself.
        self._finished = like.new_zeros(gpu.num_sms, dtype=torch.int32)
        self._parts = like.new_empty(gpu.num_sms, 8, MAX_HEAD_DIM + 2, dtype=torch.float32)

    def decode(self, layer: Layer, qkv: Sequence[Tensor], tokens: Tensor) -> Tensor:
        """Write one token of each sequence to the cache, and give its attention."""
        y = qkv[0].new_empty(qkv[0].shape)
        launcher = self._decode_launcher(layer.heads, len(y))
        launcher(**_inputs(layer, qkv, tokens), y=y, parts=self._parts, finished=self._finished)
        return y

    def prefill(self, layer: Layer, qkv: Sequence[Tensor], tokens: Tensor, tiles: Tensor) -> Tensor:
        """The same for any tokens, which `tiles` cover. All are written before any is read."""
        queries, y = qkv[0].new_empty(qkv[0].shape), qkv[0].new_empty(qkv[0].shape)
        rope, attend = self._prefill_launchers(layer.heads, len(y), len(tiles))
        rope(**_inputs(layer, qkv, tokens), y=queries)
        attend(qkv=(queries, None, None), tokens=tokens, tiles=tiles, layer_offset=layer.offset, y=y)
        return y


def _inputs(layer: Layer, qkv: Sequence[Tensor], tokens: Tensor) -> dict[str, object]:
    strides, norms = [each.stride(0) for each in qkv], layer.norms or (None, None)
    return {"qkv": qkv, "strides": strides, "norms": norms, "tokens": tokens, "layer_offset": layer.offset}
