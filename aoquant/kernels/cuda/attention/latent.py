"""Multi-head latent attention (MLA) over a paged cache of latents, with kv_up absorbed into the queries and the output.

    q, kv ─▶ latent_queries ─▶ latent_attention ─▶ latent_values ─▶ y

So no key or value of a head is ever made. In a step of many tokens cuBLAS does the two products with kv_up.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.attention.attention import PAGE_SIZE, TILE, TOKEN
from aoquant.kernels.cuda.runtime import Constant, Gpu, Launch, Launcher, Program, Source, Struct, bind, on_half_sm

MAX_RANK, MAX_NOPE_DIM, MAX_ROPE_DIM = 512, 256, 64
_MAX_SPLITS = 64  # blocks that share one token's pages
_FEW_TOKENS = 32  # up to here a step with prompts runs as a decode step does, which splits a long prefix
_THREADS = 256
_SLOT_BYTES = 16 * _THREADS  # one of each thread's `Slots`

_ARGS = Struct(
    "Args",
    (TOKEN, TILE),
    q="const u16*",
    q_stride="i64",  # values from one token to the next
    kv="const u16*",
    kv_stride="i64",
    norm="const u16*",
    weights="const u16*",
    tokens="const Token*",
    tiles="const Tile*",
    layer_offset="i64",  # values from a page's address to this layer's part of it
    queries="u16*",  # [tokens, heads, rank + rope_dim]
    parts="u16*",  # [tokens, heads, max_splits, rank]
    log_sums="float*",  # [tokens, heads, max_splits]
    y="u16*",
    num_tokens="int",
    max_splits="int",
    decoding="int",  # all that a token sees, but for itself and its `earlier_rows`, was cached by earlier steps
)
QUERIES, ATTENTION, VALUES = (Source(__file__, f"latent_{name}", _ARGS) for name in ("queries", "attention", "values"))


class LatentHeads(NamedTuple):
    """The shape of one layer of latent attention."""

    hidden_size: int
    num_heads: int
    rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float
    eps: float  # of the latent's norm
    plus_one: bool = False
    interleaved: bool = False


class LatentLayer(NamedTuple):
    heads: LatentHeads
    norm: Tensor
    key_weights: Tensor  # [heads, rank, nope_dim]
    value_weights: Tensor  # [heads, value_dim, rank]
    offset: int  # see `layer_offset`

    @staticmethod
    def of(heads: LatentHeads, norm: Tensor, kv_up: Tensor, offset: int) -> LatentLayer:
        """Copies the two halves of the float matrix `kv_up`."""
        keys, values = kv_up.unflatten(0, (heads.num_heads, -1)).split_with_sizes([heads.nope_dim, heads.value_dim], 1)
        return LatentLayer(heads, norm, keys.mT.contiguous(), values.contiguous(), offset)


def tile_tokens(heads: LatentHeads) -> int:
    """The most tokens in a tile. Their heads fill whole blocks, unless that takes more than 16."""
    return max(4, min(16, 64 // math.gcd(64, heads.num_heads)))


def _program(source: Source, gpu: Gpu, bf16: bool, heads: LatentHeads, **more: Constant) -> Program:
    shape = {"NUM_HEADS": heads.num_heads, "RANK": heads.rank, "ROPE_DIM": heads.rope_dim, "PAGE_SIZE": PAGE_SIZE}
    return source.program(gpu, bf16, **shape, **more)


def _queries_launch(gpu: Gpu, bf16: bool, heads: LatentHeads, num_tokens: int, absorbs: bool) -> Launch:
    column_tiles = absorbs * (1 if num_tokens <= 8 else 2)
    norm: dict[str, Constant] = {"EPS": float(heads.eps), "PLUS_ONE": heads.plus_one, "INTERLEAVED": heads.interleaved}
    program = _program(QUERIES, gpu, bf16, heads, **norm, NOPE_DIM=heads.nope_dim, COLUMN_TILES=column_tiles)
    absorbing = column_tiles and -(-num_tokens // (8 * column_tiles)) * heads.num_heads * -(-heads.rank // 128)
    smem_bytes = absorbs * (2 * -(-heads.nope_dim // 32) + column_tiles) * _SLOT_BYTES
    return Launch(program, (num_tokens + absorbing, 1), _THREADS, {"num_tokens": num_tokens}, smem_bytes)


def _attention_launch(gpu: Gpu, bf16: bool, heads: LatentHeads, num_tokens: int, num_tiles: int) -> Launch:
    """With no tiles, each token's pages are split over blocks."""
    wgmma = gpu.hopper and num_tiles > 0 and heads.rank % 128 == 0
    block_m, tokens = 64 if wgmma else 32, tile_tokens(heads) if num_tiles else 1
    stage_bytes = block_m * 128 * -(-(heads.rank + heads.rope_dim) // 64)
    smem_bytes = 3 * stage_bytes + 9216 if wgmma else 2 * stage_bytes + 27264  # with each form's `Exchange`
    pieces = (num_tiles or num_tokens) * -(-tokens * heads.num_heads // block_m)
    splits = 1 if num_tiles else max(1, min(gpu.num_sms // pieces, _MAX_SPLITS))
    blocks_per_sm = 2 if smem_bytes <= gpu.smem_per_block(2) and not wgmma else 1
    tiling = {"TILED": num_tiles > 0, "TILE_TOKENS": tokens, "BLOCK_M": block_m, "BLOCKS_PER_SM": blocks_per_sm}
    program = _program(ATTENTION, gpu, bf16, heads, **tiling, SCALE=heads.scale * math.log2(math.e))
    return Launch(program, (pieces * splits, 1), _THREADS, {"num_tokens": num_tokens, "max_splits": splits}, smem_bytes)


def _values_launch(gpu: Gpu, bf16: bool, heads: LatentHeads, num_tokens: int, splits: float) -> Launch:
    column_tiles, sharers = 1 if num_tokens <= 8 else 2, next(n for n in (8, 4, 2, 1) if n == 1 or n * num_tokens <= 8)
    block_tokens, head_tiles = 8 * column_tiles // sharers, -(-heads.value_dim // 16)
    tiles = min(3, -(-head_tiles // max(1, gpu.num_sms // heads.num_heads)))
    tiling = {"TILES": tiles, "COLUMN_TILES": column_tiles, "SHARERS": sharers}
    program = _program(VALUES, gpu, bf16, heads, **tiling, VALUE_DIM=heads.value_dim)
    blocks = -(-num_tokens // block_tokens) * heads.num_heads * -(-head_tiles // tiles)
    constants = {"num_tokens": num_tokens, "max_splits": splits}
    return Launch(program, (blocks, 1), _THREADS, constants, 16 * _SLOT_BYTES + 8 * block_tokens * tiles * 64)


def launches(gpu: Gpu, bf16: bool, heads: LatentHeads, num_tokens: int, num_tiles: int) -> list[Launch]:
    """A step's kernels in order: two with tiles, and three with none."""
    attend = _attention_launch(gpu, bf16, heads, num_tokens, num_tiles)
    chain = [_queries_launch(gpu, bf16, heads, num_tokens, absorbs=not num_tiles), attend]
    if num_tiles:
        return chain
    chain.append(_values_launch(gpu, bf16, heads, num_tokens, attend.constants["max_splits"]))
    if not gpu.prefers_half_sm(heads.hidden_size, num_tokens):
        return chain
    # Two blocks of attention on one SM take half as long again.
    return [on_half_sm(gpu, each, larger=each is attend) for each in chain]


class PagedLatentAttention:
    """For one device and dtype. Calling it twice with the same inputs does no harm."""

    def __init__(self, like: Tensor) -> None:
        bf16, device = like.dtype == torch.bfloat16, like.get_device()
        self.gpu = gpu = Gpu.of(device)

        def bind_step(heads: LatentHeads, num_tokens: int, num_tiles: int) -> tuple[int, list[Launcher]]:
            chain = launches(gpu, bf16, heads, num_tokens, num_tiles)
            return int(chain[1].constants["max_splits"]), [bind(launch, device) for launch in chain]

        self._step = lru_cache(256)(bind_step)

    def __call__(self, layer: LatentLayer, q: Tensor, kv: Tensor, tokens: Tensor, tiles: Tensor | None) -> Tensor:
        """Write the tokens to the cache, and then give their attention, `[tokens, heads * value_dim]`.

        `q` and `kv` are the outputs of q_up and kv_down, with any stride between tokens that 8 divides.
        """
        heads, count = layer.heads, len(q)
        num_tiles = 0 if tiles is None or count <= _FEW_TOKENS else len(tiles)
        splits, (prepare, attend, *finish) = self._step(heads, count, num_tiles)
        queries = q.new_empty(count, heads.num_heads, heads.rank + heads.rope_dim)
        parts = q.new_empty(count, heads.num_heads, splits * heads.rank)
        y = q.new_empty(count, heads.num_heads, heads.value_dim)
        shared = {"tokens": tokens, "layer_offset": layer.offset, "queries": queries, "parts": parts}
        inputs = {"q": q, "q_stride": q.stride(0), "kv": kv, "kv_stride": kv.stride(0), "norm": layer.norm}
        prepare(**shared, **inputs, weights=layer.key_weights)
        if num_tiles:
            nope = q.unflatten(1, (heads.num_heads, -1))[:, :, : heads.nope_dim]
            _multiply_heads(nope, layer.key_weights, queries[:, :, : heads.rank])
            attend(**shared, tiles=tiles)
            _multiply_heads(parts, layer.value_weights, y)
        else:
            log_sums = q.new_empty(count, heads.num_heads, splits, dtype=torch.float32)
            attend(**shared, log_sums=log_sums, decoding=tiles is None)
            finish[0](**shared, log_sums=log_sums, weights=layer.value_weights, y=y)
        return y.flatten(1)


def _multiply_heads(x: Tensor, weights: Tensor, out: Tensor) -> None:
    """A linear layer for each head, from `[tokens, heads, k]` to `[tokens, heads, n]`."""
    torch.bmm(x.detach().transpose(0, 1), weights.mT, out=out.transpose(0, 1))
