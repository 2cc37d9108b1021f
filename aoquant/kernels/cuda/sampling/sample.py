"""Sampling as one launch, whatever the number of rows and their settings."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Source, Struct, bind

SEEN, END = 1, 2  # the bits of `Row.flags`
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_VOCABULARY = 2**20  # 64 KiB of tiles, which every GPU's shared memory holds
MAX_ROWS = 65535  # CUDA's limit on a grid's second axis
_THREADS, _TILE, _TILE_BYTES = 1024, 256, 16


@dataclass(frozen=True, eq=False)
class Row:
    """One sequence's sampling settings, as numbers that float32 holds. The defaults are greedy."""

    # A uint8 for each token, padded to a multiple of 8, if there is a penalty or a ban. A sampled token becomes SEEN.
    flags: Tensor | None = None
    ends_from: int = 0  # the first position that an END token may take
    penalty: float = 1.0
    seed: int = 0
    scale: float = 0.0  # 1 / temperature
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    min_gap: float = float("inf")  # min-p, as how far a logit may lie below the best

    @cached_property
    def packed(self) -> bytes:
        """As the kernel reads it, at position 0."""
        return _ROW.pack(**vars(self))


_ROW = Struct(
    "Row",
    flags="u8*",
    seed="u64",
    ends_from="int",
    penalty="float",
    scale="float",
    top_k="int",
    top_p="float",
    min_gap="float",
    position="int",
    blocks_done="u32",  # zero between launches
)
_ARGS = Struct(
    logits="const void*",
    rows="void*",  # a `Row` for each
    tiles="void*",  # scratch: [rows, tiles] of the kernel's `Tile`
    tokens="i64*",
    reported="i64*",  # the same, with -1 where the logits are NaN or infinite
    stride="i64",  # between the rows of the logits
    vocabulary="int",
    steps="int",  # how far every row has moved on from its `position`
)
SAMPLE = Source(__file__, "sample", _ARGS)


def launch(gpu: Gpu, dtype: torch.dtype, rows: int, vocabulary: int) -> Launch:
    config = {"THREADS": _THREADS, "TILE": _TILE, "SEEN": SEEN, "END": END, "NOT_FINITE": -1}
    program = SAMPLE.program(gpu, dtype == torch.bfloat16, FP32=dtype == torch.float32, **config)
    program = replace(program, headers=(("row.cuh", _ROW.declaration),))
    tiles = -(-vocabulary // _TILE)
    blocks = max(1, min(-(-tiles // (_THREADS // 32)), gpu.num_sms // rows))
    return Launch(program, (blocks, rows), _THREADS, {"vocabulary": vocabulary}, smem_bytes=tiles * _TILE_BYTES)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor's copy on `device`, which on a GPU does not wait for the work that is queued there."""
    if device.type != "cuda":
        return values.to(device)
    pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    pinned.numpy()[...] = values.numpy()  # torch would wake all its threads for a few masks, which takes milliseconds
    return pinned.to(device, non_blocking=True)


class SampleKernel:
    """The kernel for one device, dtype and vocabulary.

    The rows' settings stay on the device, so that while the same rows move on together a step is only its launch.
    """

    def __init__(self, gpu: Gpu, device: torch.device, dtype: torch.dtype, vocabulary: int) -> None:
        self._gpu, self._device, self._dtype, self._vocabulary = gpu, device, dtype, vocabulary
        self._launchers: dict[int, Launcher] = {}
        self._uploaded: tuple[list[weakref.ref[Row]], list[int]] = [], []  # weakly, so that flags go with their rows
        self._table: Tensor | None = None

    def __call__(self, logits: Tensor, rows: Sequence[Row], positions: list[int], reported: Tensor) -> Tensor:
        """The tokens. `reported`, which may be pinned memory, must be kept until the launch has run."""
        count, references = len(rows), list(map(weakref.ref, rows))
        steps = positions[0] - self._uploaded[1][0] if self._uploaded[1] else 0
        if (references, [position - steps for position in positions]) != self._uploaded:
            self._table = upload(_pack(rows, positions), self._device)
            self._uploaded, steps = (references, positions), 0
        if count not in self._launchers:
            described = launch(self._gpu, self._dtype, count, self._vocabulary)
            self._launchers[count] = bind(described, logits.get_device())
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        tokens = logits.new_empty(count, dtype=torch.long)
        tiles = logits.new_empty(count * -(-self._vocabulary // _TILE) * _TILE_BYTES, dtype=torch.uint8)
        self._launchers[count](
            logits=logits,
            rows=self._table,
            tiles=tiles,
            tokens=tokens,
            reported=reported,
            stride=logits.stride(0),
            steps=steps,
        )
        return tokens


def _pack(rows: Sequence[Row], positions: Sequence[int]) -> Tensor:
    table = np.frombuffer(bytearray().join([row.packed for row in rows]), np.int32).reshape(len(rows), -1)
    table[:, -2] = positions  # the last field but one
    return torch.from_numpy(table)
