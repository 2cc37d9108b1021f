"""The grouped matmuls of an MoE block, and the sort by expert that the GEMM needs first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.base import Packed
from aoquant.kernels.cuda.gemm.gemm import Gemm, max_m_blocks
from aoquant.kernels.cuda.gemm.gemv import Gemv, block_logits
from aoquant.kernels.cuda.gemm.matmul import PLAIN, FusedInputs, Matmul, pack_matrices
from aoquant.kernels.cuda.gemm.plan import Tiling
from aoquant.kernels.cuda.gemm.problem import Problem
from aoquant.kernels.cuda.norm.activation import Activation
from aoquant.kernels.cuda.norm.rms_norm import NormForm
from aoquant.kernels.cuda.router import RouterForm
from aoquant.kernels.cuda.runtime import Launch, Source, Struct, bind

_ARGS = Struct(topk_ids="const i64*", routes="int*", m="int", num_experts="int", max_m_blocks="int")
MOE_SORT = Source(__file__, "moe_sort", _ARGS)


def sort_launch(problem: Problem, block_m: int) -> Launch:
    program, threads = MOE_SORT.program(problem.gpu, True, BLOCK_M=block_m), min(1024, -(-problem.m // 32) * 32)
    sizes = {"m": problem.m, "num_experts": problem.num_experts, "max_m_blocks": max_m_blocks(problem, block_m)}
    return Launch(program, (min(32, -(-problem.m // 1024)), 1), threads, sizes, 8 * problem.num_experts + 8)


class GroupedMatmul(Matmul):
    """A matmul in which each row has its own expert."""

    def __init__(self, problem: Problem, tiling: Tiling, device: int, shape: tuple[int, ...]) -> None:
        super().__init__(problem, tiling, device, shape)
        self._sort = None
        if isinstance(tiling, Gemm):
            self._sort = bind(sort_launch(problem, tiling.block_m), device)
            self._routes_size = 4 + 4 * max_m_blocks(problem, tiling.block_m) + problem.m

    def sort(self, topk_ids: Tensor) -> Tensor | None:
        """The `routes` for contiguous int64 ids, or None for the GEMV, which reads the ids itself."""
        if self._sort is None:
            return None
        routes = topk_ids.new_empty(self._routes_size, dtype=torch.int32)
        self._sort(topk_ids=topk_ids, routes=routes)
        return routes


def pack_shared_expert(gate: Packed, up: Packed, down: Packed) -> tuple[bytes, bytes]:
    """A shared expert's matrices, for `SwigluExperts` with `shared_slots`. The caller keeps the tensors alive."""
    return pack_matrices([(gate, None, 0), (up, None, 0)]), pack_matrices([(down, None, 0)])


class ExpertsForm(NamedTuple):
    """What an MoE block's two matmuls do beyond plain SwiGLU. `Problem` describes the fields."""

    activation: Activation = Activation.SILU
    interleaved: bool = False
    biased: bool = False
    keeps_slots: bool = False  # GEMMs give `[tokens, top_k, n]`, and leave the sum to the kernel that reads it
    residual: bool = False  # GEMMs ignore this
    scale: float = 1.0
    # Only GEMVs can do these:
    shared_slots: int = 0
    norm: NormForm | None = None
    router: RouterForm | None = None


class SwigluExperts(NamedTuple):
    """The two matmuls of an MoE block. `routes` is what `gate_up.sort(topk_ids)` gave."""

    gate_up: GroupedMatmul
    down: Matmul

    @property
    def board_shape(self) -> tuple[int, int]:
        """Of a first matmul that routes: its blocks, and the router's rows for each."""
        tiling = self.gate_up.tiling
        assert isinstance(tiling, Gemv)
        return tiling.num_blocks, block_logits(self.gate_up.problem, tiling)

    def __call__(
        self,
        x: Tensor,
        topk_ids: Tensor,
        routes: Tensor | None,
        topk_weights: Tensor,
        gate_up: Packed,
        down: Packed,
        residual: Tensor | None = None,
        shared_expert: Sequence[bytes] = (b"", b""),
        biases: Sequence[Tensor | None] = (None, None),
        prologue: FusedInputs = PLAIN,  # of the first matmul
    ) -> Tensor:
        first = prologue._replace(topk_ids=topk_ids, routes=routes, more_matrices=shared_expert[0])
        hidden = self.gate_up(x, gate_up, biases[0], first)
        fused = FusedInputs(topk_ids, routes, topk_weights, residual=residual, more_matrices=shared_expert[1])
        return self.down(hidden, down, biases[1], fused)
