"""Attention with RoPE over a paged KV cache: one kernel for decode steps, and two for steps with prompts.

All that differs between steps is read on the device, from int64 rows of `TOKEN` and `TILE`. They hold addresses, so a
captured graph stays valid when the cache grows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.attention.heads import MAX_HEAD_DIM, PAGE_SIZE, Heads
from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Source, Struct, bind, on_half_sm

MAX_NEW_TOKENS = 8  # of one sequence in a decode step with drafts
_MAX_SPLITS = 72  # blocks that share one head's pages
_WAITING_BYTES = 8192  # of pages in shared memory, for each warp of the decode kernel

TOKEN = Struct(
    "Token",
    cos_sin="const u32*",  # its row of the cos_sin_cache
    slot="u16*",  # its place in its page
    pages="const u16* const*",  # its sequence's page table
    position="i64",  # -1 for padding, which needs a slot and a page table all the same
    last_seen="i64",  # the last position that it sees: its own, or a later one of its chunk; it never decreases
    earlier_rows="i64",  # in a decode step, how many rows just before it are its own sequence's, and not yet cached
    query_scale="double",
)
TILE = Struct("Tile", first_token="i64", count="i64")  # a run of one sequence's tokens; with no count, unused
_ARGS = Struct(
    "Args",
    (TOKEN, TILE),
    qkv=("const u16*", 3),
    strides=("i64", 3),  # values from one token to the next
    norms=("const u16*", 3),
    sinks="const void*",
    tokens="const Token*",
    tiles="const Tile*",
    layer_offset="i64",  # bytes from a page's address to this layer's part of it
    queries="u16*",  # after their norm and RoPE, between the two kernels of a step with prompts
    y="u16*",
    packets="uint4*",  # zero between launches
    num_tokens="int",
    max_splits="int",
    may_split="int",  # whether `packets` has room for every block
)
DECODE, ROPE, PREFILL = (
    Source(__file__, name, _ARGS) for name in ("decode_attention", "rope_and_cache", "prefill_attention")
)


class Layer(NamedTuple):
    heads: Heads
    offset: int  # see `layer_offset`
    norms: Sequence[Tensor | None] = (None, None, None)  # the weights for queries, keys and values
    sinks: Tensor | None = None


def _decode_stages(gpu: Gpu, heads: Heads, new_tokens: int) -> tuple[int, int]:
    """How many rounds wait in shared memory, as far as they fit, and the bytes of `Shared`."""
    slice_dim = min(heads.padded_dim, 128)
    tiles_bytes = 2 * PAGE_SIZE * slice_dim * heads.item_bytes
    rest = (8 + 2 * new_tokens) * (heads.padded_dim + 8) * 2 + 8192 * (heads.padded_dim > 128) + 512
    stage_bytes, partials_bytes = tiles_bytes + heads.scales_bytes, 8 * (slice_dim + 4) * 4
    stages = max(1, min(_WAITING_BYTES // tiles_bytes, (gpu.smem_per_block(1) - rest) // (8 * stage_bytes)))
    return stages, 8 * max(stages * stage_bytes, partials_bytes) + rest


def decode_launch(
    gpu: Gpu, bf16: bool, heads: Heads, num_tokens: int, drafts: bool = False, singles: bool = False
) -> Launch:
    """With `singles` it is for a step with prompts: `num_tokens` counts the tiles, and it takes those of one token."""
    pieces, new_tokens = num_tokens * heads.num_kv_heads * -(-heads.group // 8), MAX_NEW_TOKENS if drafts else 1
    splits = 1 if singles else max(1, min(gpu.num_sms // pieces, _MAX_SPLITS))
    stages, smem_bytes = _decode_stages(gpu, heads, new_tokens)
    merge_loads = 8 if heads.fp8 or heads.padded_dim > 128 else 16  # packets that a merging thread has in flight
    pipeline = {"STAGES": stages, "UNSPLIT_ROUNDS": stages + 1, "MERGE_LOADS": merge_loads, "SMEM_BYTES": smem_bytes}
    program = DECODE.program(gpu, bf16, **heads.config, **pipeline, NEW_TOKENS=new_tokens, SINGLES=singles)
    constants = {"num_tokens": num_tokens, "max_splits": splits, "may_split": pieces <= gpu.num_sms}
    launch = Launch(program, (pieces * splits, 1), 256, constants, smem_bytes)
    return on_half_sm(gpu, launch) if gpu.prefers_half_sm(heads.hidden_size, num_tokens) and not singles else launch


def rope_launch(gpu: Gpu, bf16: bool, heads: Heads, num_tokens: int) -> Launch:
    return Launch(ROPE.program(gpu, bf16, **heads.config), (num_tokens, 1), 256)


class Tiling(NamedTuple):
    """Of the prefill kernel."""

    block_m: int  # rows, each a token's query head
    block_n: int  # keys in a stage
    m_tiles: int = 1  # of 16 rows, in a warp
    slices: int = 1  # warps that share their rows

    def smem_bytes(self, heads: Heads) -> int:
        """The queries, and two stages of keys and values."""
        return (self.block_m + 4 * self.block_n) * heads.padded_dim * 2


# For each padded head_dim, a low block and a high one. The low one fits in the shared memory of every GPU.
_TILINGS = {
    64: (Tiling(64, 64), Tiling(128, 64, m_tiles=2)),
    128: (Tiling(64, 64), Tiling(128, 64, m_tiles=2)),
    256: (Tiling(64, 32), Tiling(128, 64)),
    512: (Tiling(32, 16, slices=2), Tiling(64, 32, slices=2)),
}
# wgmma needs 64 rows. With it, heads of 64 gain more from the SM's other blocks than from a high one.
_HOPPER_LOW = {256: Tiling(64, 64), 512: Tiling(64, 32, slices=2)}


def max_group(heads: Heads) -> int:
    """The most query heads for each KV head: a token's must fit in one block."""
    return _TILINGS[heads.padded_dim][heads.padded_dim <= 128].block_m


def _tiling(gpu: Gpu, heads: Heads, num_tokens: int) -> Tiling:
    """Higher blocks read shared memory less often, and lower ones fill the GPU sooner."""
    low, high = _TILINGS[heads.padded_dim]
    low = _HOPPER_LOW.get(heads.padded_dim, low) if gpu.hopper else low
    blocks_per_sm = gpu.smem_per_block(1) // high.smem_bytes(heads)
    fills = blocks_per_sm and num_tokens * heads.num_heads >= (256 if heads.padded_dim <= 128 else 80) * gpu.num_sms
    pays = fills and not (gpu.hopper and heads.padded_dim == 64)
    return high if pays or heads.group > low.block_m else low


def tile_tokens(gpu: Gpu, heads: Heads, num_tokens: int) -> int:
    """The most tokens in a tile of a step of `num_tokens`."""
    return _tiling(gpu, heads, num_tokens).block_m // heads.group


@cache
def _wgmma(num_keys: int, num_values: int) -> str:
    """The source of the prefill kernel's products, which is generated because wgmma names each of its registers."""

    def function(name: str, n: int, a_in_registers: bool, adds: bool) -> str:
        inputs = [f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a)']
        sums = ", ".join(f"%{i}" for i in range(n // 2))
        *a, b = (f"%{n // 2 + i}" for i in range(len(inputs) + 1))
        operands = f"{{{', '.join(a)}}}, {b}, 1, 1, 1, 1" if a_in_registers else f"{a[0]}, {b}, {adds:d}, 1, 1, 0, 0"
        outputs = ", ".join(f'"{"+" if adds else "="}f"(c[{i}])' for i in range(n // 2))
        return (
            f"INLINE void {name}(float* c, {'const u32*' if a_in_registers else 'u64'} a, u64 b) {{\n"
            f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{n}k16.f32." HALF "." HALF " {{{sums}}}, {operands};"\n'
            f'               : {outputs} : {", ".join(inputs)}, "l"(b));\n}}\n'
        )

    keys = function("wgmma_first_keys", num_keys, False, False) + function("wgmma_keys", num_keys, False, True)
    return keys + function("wgmma_values", num_values, True, True)


def prefill_launch(gpu: Gpu, bf16: bool, heads: Heads, num_tokens: int, num_tiles: int) -> Launch:
    tiling = _tiling(gpu, heads, num_tokens)
    sizes = {name.upper(): size for name, size in tiling._asdict().items()}
    threads = tiling.block_m // (16 * tiling.m_tiles) * tiling.slices * 32
    program = PREFILL.program(gpu, bf16, **heads.config, **sizes, SINGLES=heads.fp8)
    header = _wgmma(tiling.block_n, heads.padded_dim // tiling.slices) if gpu.hopper else ""
    program = replace(program, headers=(("prefill_wgmma.cuh", header),))
    return Launch(program, (num_tiles * heads.num_kv_heads, 1), threads, smem_bytes=tiling.smem_bytes(heads))


class PagedAttention:
    """For one device and dtype. Its launches must not run on two CUDA streams at once.

    `qkv` are the queries, keys and values, each `[tokens, heads * head_dim]` with any stride between tokens that 8
    divides. A layer without keys and values of its own gives only queries. Calling a method twice does no harm.
    """

    def __init__(self, like: Tensor) -> None:
        bf16, device = like.dtype == torch.bfloat16, like.get_device()
        self.gpu = gpu = Gpu.of(device)

        def bind_prefill(heads: Heads, num_tokens: int, num_tiles: int) -> list[Launcher]:
            launches = [
                rope_launch(gpu, bf16, heads, num_tokens),
                prefill_launch(gpu, bf16, heads, num_tokens, num_tiles),
            ]
            if heads.fp8:  # converting a stage for one token would take longer than reading it
                launches.append(decode_launch(gpu, bf16, heads, num_tiles, singles=True))
            return [bind(launch, device) for launch in launches]

        self._decode_launcher = lru_cache(256)(lambda *key: bind(decode_launch(gpu, bf16, *key), device))
        self._prefill_launchers = lru_cache(256)(bind_prefill)
        # Pages are split only while each block has an SM to itself.
        self._packets = like.new_zeros(gpu.num_sms, 8, MAX_HEAD_DIM, dtype=torch.int32)

    def decode(self, layer: Layer, qkv: Sequence[Tensor], tokens: Tensor, drafts: bool = False) -> Tensor:
        """Write each sequence's one token to the cache, or with `drafts` its several, and give their attention."""
        inputs, y = _inputs(layer, qkv, tokens), _result(layer, qkv)
        self._decode_launcher(layer.heads, len(y), drafts)(**inputs, y=y, packets=self._packets)
        return y

    def prefill(self, layer: Layer, qkv: Sequence[Tensor], tokens: Tensor, tiles: Tensor) -> Tensor:
        """The same for any tokens, which `tiles` cover. All are written before any is read."""
        inputs, queries, y = _inputs(layer, qkv, tokens), _result(layer, qkv), _result(layer, qkv)
        for launcher in self._prefill_launchers(layer.heads, len(y), len(tiles)):
            launcher(**inputs, queries=queries, tiles=tiles, y=y)
        return y


def _result(layer: Layer, qkv: Sequence[Tensor]) -> Tensor:
    return qkv[0].new_empty(len(qkv[0]), layer.heads.num_heads * layer.heads.head_dim)


def _inputs(layer: Layer, qkv: Sequence[Tensor], tokens: Tensor) -> dict[str, object]:
    qkv = qkv if layer.heads.own_kv else [qkv[0]] * 3
    weights = {"norms": layer.norms, "sinks": layer.sinks, "layer_offset": layer.offset}
    return {"qkv": qkv, "strides": [each.stride(0) for each in qkv], "tokens": tokens, **weights}
