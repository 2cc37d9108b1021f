"""The gated delta rule with its convolution and gated norm: one kernel for decode steps, and three more for prompts.

All that differs between steps is read on the device, from a table of `RUN`s. They hold the addresses of slots, so a
captured graph stays valid when the cache grows.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.norm.rms_norm import Norm
from aoquant.kernels.cuda.runtime import Constant, Gpu, Launch, Launcher, Program, Source, Struct, bind, on_half_sm

HEAD_DIMS, CONV_WIDTH = (32, 64, 128), 4
CHUNK = 32  # tokens
MAX_DRAFTS = 8  # tokens of one run in a decode step
MAX_PENDING = 4  # updates that a slot keeps apart from its state
MAX_HIDDEN_SIZE = 8192  # at which the decode kernel can hold the gates' weights
_SCAN_STAGES = 3

# A step with prompts has an entry for each run, longest first, and a decode step one for each row. Zeros are padding.
RUN = Struct(
    "Run",
    first="i64",  # its first row
    count="i64",  # in a decode step, -1 for a row that belongs to an earlier row's run
    read="u8*",  # the slot that it goes on from, or null for zeros
    write="u8*",  # the slot for the state after the run or, in a decode step, after this row
    first_chunk="i64",  # how many chunks the earlier entries have; a run of one token has none
)
_ARGS = Struct(
    "Args",
    (RUN,),
    inputs=("const u16*", 6),  # q, k, v, z, b, a
    row_strides=("int", 6),
    head_strides=("int", 6),  # from one key head's values to the next one's
    conv="const uint4*",
    a_log="const void*",
    dt_bias="const void*",
    norm="const void*",
    residual="const uint4*",
    input_norm="const uint4*",
    runs="const Run*",
    layer_offset="i64",  # bytes from a slot's address to this layer's part of it
    qk="uint4*",  # [key heads, tokens, q | k]
    mixing="uint4*",  # [value heads, tokens, T | P]
    decays="float4*",  # [value heads, tokens]
    y="u16*",
    num_tokens="int",
    num_runs="int",
)
DECODE, PREPARE, SCAN, NORM = (
    Source(__file__, f"delta_{name}", _ARGS) for name in ("decode", "prepare", "scan", "norm")
)


class Heads(NamedTuple):
    """The shape of one layer."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    eps: float = 1e-6  # of the gated norm
    float32: tuple[bool, ...] = (False, False, False)  # whether A_log, dt_bias and the norm's weight are

    @property
    def group(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def head_bytes(self) -> list[int]:
        """Of each member of `HeadState` in delta.cuh."""
        key_dim, value_dim, update = self.key_dim, self.value_dim, 8 * self.value_dim + 4 * self.key_dim
        return [4 * key_dim * value_dim, 8 * (2 * key_dim + value_dim), MAX_PENDING * update, 2 * value_dim]

    @property
    def state_bytes(self) -> int:
        return -(-self.num_value_heads * sum(self.head_bytes) // 256) * 256


class Layer(NamedTuple):
    heads: Heads
    conv: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm: Tensor
    offset: int  # see `layer_offset`


class Decode(NamedTuple):
    """What decides a launch of the decode kernel, besides the heads."""

    num_runs: int  # entries of the table
    hidden_size: int = 0
    input_norm: tuple[float, bool] | None = None  # its eps and plus_one, if the kernel projects the gates itself
    drafts: bool = False
    mixed: bool = False


def _program(source: Source, gpu: Gpu, bf16: bool, heads: Heads, **more: Constant) -> Program:
    more |= {"NUM_KEY_HEADS": heads.num_key_heads, "GROUP": heads.group, "CHUNK": CHUNK, "MAX_PENDING": MAX_PENDING}
    more |= {"KEY_DIM": heads.key_dim, "VALUE_DIM": heads.value_dim, "EPS": float(heads.eps)}
    more |= zip(("FLOAT_A_LOG", "FLOAT_DT_BIAS", "FLOAT_NORM"), heads.float32, strict=True)
    return source.program(gpu, bf16, **more)


def decode_launch(gpu: Gpu, bf16: bool, heads: Heads, step: Decode) -> Launch:
    (eps, plus_one), projected = step.input_norm or (0, False), step.hidden_size if step.input_norm else 0
    gates = {"HIDDEN_SIZE": projected, "INPUT_EPS": float(eps), "PLUS_ONE": plus_one}
    program = _program(DECODE, gpu, bf16, heads, **gates, MAX_TOKENS=MAX_DRAFTS if step.drafts else 1, MIXED=step.mixed)
    grid = step.num_runs * heads.num_value_heads, 1
    launch = Launch(program, grid, 2 * heads.value_dim, {"num_runs": step.num_runs}, smem_bytes=8 * projected)
    return on_half_sm(gpu, launch) if gpu.prefers_half_sm(step.hidden_size, step.num_runs) else launch


def prefill_launches(gpu: Gpu, bf16: bool, heads: Heads, num_tokens: int, num_runs: int) -> list[Launch]:
    sizes, qk_row = {"num_tokens": num_tokens, "num_runs": num_runs}, 4 * heads.key_dim + 16
    max_chunks = max(1, min((num_tokens + num_runs * (CHUNK - 1)) // CHUNK, num_tokens // 2))
    prepare_blocks, prepare_bytes = max_chunks * heads.num_key_heads, CHUNK * (qk_row + 8 * (CHUNK + 4))
    scan_warps, width = min(4, heads.value_dim // 16), heads.num_value_heads * heads.value_dim
    scan = _program(SCAN, gpu, bf16, heads, NUM_WARPS=scan_warps, NUM_STAGES=_SCAN_STAGES)
    scan_blocks = min(gpu.num_sms, num_runs * width // (16 * scan_warps))
    stage_bytes = CHUNK * (qk_row + (32 * scan_warps + 16) + (4 * CHUNK + 16))
    scan_bytes = max(_SCAN_STAGES * stage_bytes, gpu.smem_per_block(2) + 512)  # over half, so one block an SM
    return [
        Launch(_program(PREPARE, gpu, bf16, heads), (prepare_blocks, 1), 128, sizes, prepare_bytes),
        Launch(scan, (scan_blocks, 1), 32 * scan_warps, sizes, scan_bytes),
        decode_launch(gpu, bf16, heads, Decode(num_runs, mixed=True)),
        Launch(_program(NORM, gpu, bf16, heads), (num_tokens, -(-width // 2048)), 128, sizes),
    ]


class DeltaRule:
    """For one device and dtype.

    `inputs` are q, k, v, z, b and a, each as `[tokens, key heads, values]` with any strides but the last. A call
    advances the states, so a run that writes the slot which it reads must not be repeated. A launch without PDL must
    lie between a call and any earlier use of the same part of a slot, or write of the table: see delta_decode.cu.
    """

    def __init__(self, like: Tensor) -> None:
        bf16, device = like.dtype == torch.bfloat16, like.get_device()
        self.gpu = gpu = Gpu.of(device)

        def bind_prefill(heads: Heads, num_tokens: int, num_runs: int) -> list[Launcher]:
            return [bind(launch, device) for launch in prefill_launches(gpu, bf16, heads, num_tokens, num_runs)]

        self._decode_launcher = lru_cache(256)(lambda *key: bind(decode_launch(gpu, bf16, *key), device))
        self._prefill_launchers = lru_cache(256)(bind_prefill)

    def decode(
        self, layer: Layer, inputs: Sequence[Tensor], table: Tensor, residual: Tensor, norm: Norm | None, drafts: bool
    ) -> Tensor:
        """With a `norm`, b and a are their layers' transposed weights, which apply to that norm of the `residual`."""
        y = _new_output(layer.heads, inputs[0])
        step = Decode(len(y), residual.shape[1], norm and (norm.eps, norm.plus_one), drafts)
        launcher = self._decode_launcher(layer.heads, step)
        launcher(**_arguments(layer, inputs, table), residual=residual, input_norm=norm and norm.weight, y=y)
        return y

    def prefill(self, layer: Layer, inputs: Sequence[Tensor], table: Tensor, num_runs: int) -> Tensor:
        heads, arguments = layer.heads, _arguments(layer, inputs, table)
        y = _new_output(heads, inputs[0])
        qk = y.new_empty(heads.num_key_heads, len(y), 2 * heads.key_dim)
        mixing = y.new_empty(heads.num_value_heads, len(y), 2 * CHUNK)
        decays = y.new_empty(heads.num_value_heads, len(y), 4, dtype=torch.float32)
        for launcher in self._prefill_launchers(heads, len(y), num_runs):
            launcher(**arguments, qk=qk, mixing=mixing, decays=decays, y=y)
        return y


def read_state(heads: Heads, part: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From a layer's bytes of a slot, the `[value heads, key_dim, value_dim]` state and the `[channels, 3]` history."""
    key_dim, value_dim, head_bytes = heads.key_dim, heads.value_dim, sum(heads.head_bytes)
    of_heads = part[: heads.num_value_heads * head_bytes].view(-1, head_bytes)
    tiles, pairs, updates, counts = of_heads.view(torch.float32).split_with_sizes([n // 4 for n in heads.head_bytes], 1)
    tiles = tiles.unflatten(1, (value_dim // 16, key_dim // 8, 8, 4, 2, 2)).permute(0, 2, 4, 6, 1, 5, 3)
    state, counts = tiles.reshape(-1, key_dim, value_dim), counts.view(torch.int32)[:, :1, None]
    for index, update in enumerate(updates.chunk(MAX_PENDING, 1)):
        rows, key = update.tensor_split([2 * value_dim], 1)
        deltas, decay = rows.unflatten(1, (-1, 8, 4))[..., :2].mT.flatten(1), rows[:, 2, None, None]
        state = torch.where(index < counts, decay * state + key[:, :, None] * deltas[:, None], state)
    channels = pairs.view(dtype).unflatten(1, (-1, 4, 2)).mT.flatten(1, 2)[..., : CONV_WIDTH - 1]
    q, k, v = channels.split_with_sizes([key_dim, key_dim, value_dim], 1)
    return state, torch.cat([each.flatten(0, 1) for each in (q[:: heads.group], k[:: heads.group], v)])


def _new_output(heads: Heads, q: Tensor) -> Tensor:
    return q.new_empty(len(q), heads.num_value_heads * heads.value_dim)


def _arguments(layer: Layer, inputs: Sequence[Tensor], table: Tensor) -> dict[str, object]:
    row_strides, head_strides = ([each.stride(dim) for each in inputs] for dim in (0, 1))
    weights = {"conv": layer.conv, "a_log": layer.a_log, "dt_bias": layer.dt_bias, "norm": layer.norm}
    strides = {"row_strides": row_strides, "head_strides": head_strides}
    return {"inputs": inputs, **strides, **weights, "runs": table, "layer_offset": layer.offset}
