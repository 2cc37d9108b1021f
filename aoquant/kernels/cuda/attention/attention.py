"""Causal attention with rotary positions over a cache that never moves: for a prompt, and for one new token a row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Program, Source, Struct, bind, on_half_sm

WIDEST_HEAD = 128
_MOST_BLOCKS = 32  # that share one head's tokens
_ARGS = Struct(
    inputs=("const u16*", 3),
    strides=("i64", 3),  # values from one token to the next
    norms=("const u16*", 2),
    cos_sin_cache="const u32*",  # [positions, HEAD_DIM / 2]: a cosine and a sine
    cache="u16*",  # [rows, keys then values, NUM_KV_HEADS, columns, HEAD_DIM]
    columns="i64",
    starts="const i64*",  # [rows]: the column of each row's first token
    y="u16*",
    length="i64",  # rope.cu: tokens in a row
    column="const i64*",  # decode_attention.cu: where the new tokens go
    parts="float2*",
    finished="u32*",  # zero between launches
    rows="i64",
    blocks="i64",  # for each piece of work
)
ROPE, DECODE_ATTENTION = Source(__file__, "rope", _ARGS), Source(__file__, "decode_attention", _ARGS)


class Heads(NamedTuple):
    """The shape of one attention layer: how many heads of each kind, and of what width."""

    queries: int
    keys: int
    width: int
    scale: float
    window: int = 0  # how many tokens each one sees, or 0 for all before it
    epsilon: float | None = None  # of the norms of queries and keys, if it has them

    @property
    def group(self) -> int:
        return self.queries // self.keys


def _program(source: Source, gpu: Gpu, bf16: bool, heads: Heads, **more: float) -> Program:
    shape = {"NUM_HEADS": heads.queries, "NUM_KV_HEADS": heads.keys, "HEAD_DIM": heads.width}
    return source.program(gpu, bf16, **shape, QK_NORM=heads.epsilon is not None, EPS=float(heads.epsilon or 0), **more)


def rotary_launch(gpu: Gpu, bf16: bool, heads: Heads, tokens: int) -> Launch:
    return Launch(_program(ROPE, gpu, bf16, heads), (tokens, -(-(heads.queries + 2 * heads.keys) // 8)), 256)


def _blocks(gpu: Gpu, heads: Heads, rows: int) -> tuple[int, int]:
    """The pieces of work of decode_attention.cu, and the blocks of each."""
    pieces = rows * heads.keys * -(-heads.group // 8)
    return pieces, max(1, min(gpu.num_sms // pieces, _MOST_BLOCKS))


def attend_launch(gpu: Gpu, bf16: bool, heads: Heads, rows: int) -> Launch:
    scale = heads.scale * math.log2(math.e)
    code = _program(DECODE_ATTENTION, gpu, bf16, heads, SCALE=scale, WINDOW=heads.window)
    waiting = 9 * 4096 * -(-heads.width // 64)  # 16 tokens' keys and values for each warp, and the new token's parts
    launch = Launch(code, (math.prod(_blocks(gpu, heads, rows)), 1), 256, smem_bytes=waiting)
    return on_half_sm(gpu, launch) if gpu.prefers_half_sm(heads.queries * heads.width, rows) else launch


class Layer(NamedTuple):
    heads: Heads
    norms: Sequence[Tensor]  # the weights for queries and for keys, or none
    cache: Tensor  # [rows, 2, heads.keys, columns, width]; what was not written yet may hold anything


class AttentionKernels:
    """For one device and dtype. Its launches must not run on two CUDA streams at once.

    `cos_sin_cache` is `[positions, width / 2, 2]`. `inputs` are the queries, keys and values, each
    `[tokens, heads * width]` with any stride between tokens. `starts` holds the column of each row's first token.
    """

    def __init__(self, gpu: Gpu, cos_sin_cache: Tensor) -> None:
        bf16, device = cos_sin_cache.dtype == torch.bfloat16, cos_sin_cache.get_device()

        def prepare_attend(heads: Heads, rows: int) -> tuple[Launcher, int, int]:
            return bind(attend_launch(gpu, bf16, heads, rows), device), *_blocks(gpu, heads, rows)

        self._cos_sin_cache, self._attend = cos_sin_cache, lru_cache(256)(prepare_attend)
        self._rotary = lru_cache(256)(lambda heads, tokens: bind(rotary_launch(gpu, bf16, heads, tokens), device))
        # Blocks share a head, and so are counted, only if there are fewer heads than processors.
        self._finished = torch.zeros(gpu.num_sms, dtype=torch.int32, device=cos_sin_cache.device)

    def attend(self, layer: Layer, inputs: Sequence[Tensor], starts: Tensor, column: Tensor) -> Tensor:
        """Write one token a row at `column`, and give its attention. Calling it twice does no harm."""
        launcher, pieces, blocks = self._attend(layer.heads, len(starts))
        size = pieces * blocks * 8 * (layer.heads.width + 2)
        y, parts = inputs[0].new_empty(inputs[0].shape), starts.new_empty(size, dtype=torch.float32)
        common = self._common(layer, inputs, starts, y)
        launcher(**common, column=column, parts=parts, finished=self._finished, rows=len(starts), blocks=blocks)
        return y

    def prefill(self, layer: Layer, inputs: Sequence[Tensor], starts: Tensor, mask: Tensor | None) -> Tensor:
        """Write each row's tokens from column 0, and give their attention. `mask` is from `prompt_mask`."""
        heads, rows, tokens = layer.heads, len(starts), len(inputs[0])
        queries = inputs[0].new_empty(rows, length := tokens // rows, heads.queries, heads.width)
        self._rotary(heads, tokens)(**self._common(layer, inputs, starts, queries), length=length)
        states = layer.cache[:rows, :, :, :length]
        if mask is not None:  # of torch's fast kernels, the one that takes a mask does not share keys
            states = states.repeat_interleave(heads.group, 2)
        out = torch.nn.functional.scaled_dot_product_attention(
            queries.transpose(1, 2),
            states[:, 0],
            states[:, 1],
            attn_mask=mask,
            is_causal=mask is None,
            scale=heads.scale,
            enable_gqa=mask is None and heads.group > 1,
        )
        return out.transpose(1, 2).reshape(tokens, -1)

    def _common(self, layer: Layer, inputs: Sequence[Tensor], starts: Tensor, y: Tensor) -> dict[str, object]:
        """The arguments that both kernels read."""
        return {
            "inputs": inputs,
            "strides": [each.stride(0) for each in inputs],
            "norms": layer.norms or (None, None),
            "cos_sin_cache": self._cos_sin_cache,
            "cache": layer.cache,
            "columns": layer.cache.shape[3],
            "starts": starts,
            "y": y,
        }


def prompt_mask(starts: Tensor, length: int, window: int, padded: bool) -> Tensor | None:
    """Which tokens each one sees, or None if all before it. `padded` is whether any row starts late."""
    if not 0 < window < length and not padded:
        return None
    columns = torch.arange(length, device=starts.device)
    back = columns[:, None] - columns
    # Padding sees itself, since a token that saw nothing could become NaN.
    return (back >= 0) & (back < (window or length)) & (columns >= starts[:, None, None, None]) | (back == 0)
