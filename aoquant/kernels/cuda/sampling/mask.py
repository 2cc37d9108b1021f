"""Token bitmasks applied to logits in one launch, which touches only the rows that have one."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Source, Struct, bind

_THREADS, _PER_THREAD = 256, 8

_ARGS = Struct(
    logits="void*",
    table="const u32*",
    stride="i64",  # between the rows of the logits
    vocabulary="int",
    value="float",  # of a forbidden token
)
MASK_LOGITS = Source(__file__, "mask_logits", _ARGS)


def launch(gpu: Gpu, dtype: torch.dtype, masks: int, vocabulary: int) -> Launch:
    config = {"FP32": dtype == torch.float32, "THREADS": _THREADS, "PER_THREAD": _PER_THREAD}
    grid = -(-vocabulary // (_THREADS * _PER_THREAD)), masks
    return Launch(
        MASK_LOGITS.program(gpu, dtype == torch.bfloat16, **config), grid, _THREADS, {"vocabulary": vocabulary}
    )


def mask_logits(logits: Tensor, table: Tensor, value: float) -> None:
    """Each row of the logits is contiguous. mask_logits.cu has the table's layout."""
    launcher = _launcher(logits.get_device(), logits.dtype, table.shape[0], logits.shape[1])
    launcher(logits=logits, table=table, stride=logits.stride(0), value=value)


@lru_cache(1024)
def _launcher(device: int, dtype: torch.dtype, masks: int, vocabulary: int) -> Launcher:
    return bind(launch(Gpu.of(device), dtype, masks, vocabulary), device)
