"""The gated activation, for the shapes at which no matmul applies it in its epilogue."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from aoquant.kernels.cuda.norm.activation import Activation
from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Source, Struct, bind

_ARGS = Struct(gate="const u16*", up="const u16*", gate_stride="i64", up_stride="i64", y="uint4*", row_vectors="i64")
ACT_AND_MUL = Source(__file__, "act_and_mul", _ARGS)


def act_and_mul(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """`activation(gate, up)`, which may be column ranges of one matrix."""
    if gate.shape[1] % 8 or any(x.stride(0) % 8 or x.stride(1) != 1 or x.data_ptr() % 16 for x in (gate, up)):
        return activation(gate, up)
    y, launcher = gate.new_empty(gate.shape), _launcher(gate.get_device(), gate.dtype, activation, gate.shape)
    launcher(gate=gate, up=up, gate_stride=gate.stride(0), up_stride=up.stride(0), y=y)
    return y


def launch(gpu: Gpu, bf16: bool, activation: Activation, rows: int, columns: int) -> Launch:
    program = ACT_AND_MUL.program(gpu, bf16, ACTIVATION=activation)
    return Launch(program, (rows, -(-columns // 2048)), 256, {"row_vectors": columns // 8})


@lru_cache(1024)
def _launcher(device: int, dtype: torch.dtype, activation: Activation, shape: torch.Size) -> Launcher:
    return bind(launch(Gpu.of(device), dtype == torch.bfloat16, activation, *shape), device)
