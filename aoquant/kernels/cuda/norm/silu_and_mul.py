"""The gated activation, for the shapes at which no matmul applies it in its epilogue."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Source, Struct, bind

_ARGS = Struct(gate="const u16*", up="const u16*", gate_stride="i64", up_stride="i64", y="uint4*", row_vectors="i64")
SILU_AND_MUL = Source(__file__, "silu_and_mul", _ARGS)


def silu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, which may be column ranges of one matrix."""
    if (gate.shape[1] | gate.stride(0) | up.stride(0)) % 8:
        return torch.nn.functional.silu(gate) * up
    y, launcher = gate.new_empty(gate.shape), _launcher(gate.get_device(), gate.dtype, gate.shape)
    launcher(gate=gate, up=up, gate_stride=gate.stride(0), up_stride=up.stride(0), y=y)
    return y


def launch(gpu: Gpu, bf16: bool, rows: int, columns: int) -> Launch:
    return Launch(SILU_AND_MUL.program(gpu, bf16), (rows, -(-columns // 2048)), 256, {"row_vectors": columns // 8})


@lru_cache(1024)
def _launcher(device: int, dtype: torch.dtype, shape: torch.Size) -> Launcher:
    return bind(launch(Gpu.of(device), dtype == torch.bfloat16, *shape), device)
