"""One matmul made ready to run: its launches, and the buffers between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.aten.scaled_mm import is_refused_shape
from aoquant.kernels.base import Packed
from aoquant.kernels.cuda.gemm import auxiliary, gemm, gemv
from aoquant.kernels.cuda.gemm.gemm import Gemm
from aoquant.kernels.cuda.gemm.gemv import Gemv
from aoquant.kernels.cuda.gemm.packing import TILE_K, TILE_N
from aoquant.kernels.cuda.gemm.plan import Cublas, Tiling, best_gemm
from aoquant.kernels.cuda.gemm.problem import MATRIX, MAX_MATRICES, Problem
from aoquant.kernels.cuda.runtime import Launch, bind
from aoquant.utils.compat import torch as compat


class FusedInputs(NamedTuple):
    """What a matmul reads beside x and the weight, where its `Problem` asks for it. `ARGS` describes the fields."""

    topk_ids: Tensor | None = None
    routes: Tensor | None = None
    topk_weights: Tensor | None = None
    residual: Tensor | None = None
    more_matrices: bytes = b""  # from `pack_matrices`
    pending: bytes = b""
    routing: bytes = b""
    board: Tensor | None = None
    ahead: bytes = b""


PLAIN = FusedInputs()
_Activations = tuple[Tensor, int, Tensor | None]  # x, its stride in bytes, and its scales if it is quantized


def pack_matrices(matrices: Sequence[tuple[Packed, Tensor | None, int]]) -> bytes:
    """Up to three matrices, each with its bias and its first row in the stack. The caller keeps the tensors alive."""
    given = [MATRIX.pack(codes=w.codes, row_scales=w.scales, bias=b, first_tile=n // TILE_N) for w, b, n in matrices]
    return b"".join(given) + MATRIX.pack(first_tile=2**31) * (MAX_MATRICES - 1 - len(given))


def launches(problem: Problem, tiling: Tiling) -> dict[str, Launch]:
    """What `Matmul` launches, by role."""
    if isinstance(tiling, Gemv):
        return {"matmul": gemv.launch(problem, tiling)}
    steps = {}
    if problem.layout.spec.reordered:
        steps["permute"] = auxiliary.permute_columns(problem)
    if tiling.quantized:
        steps["quantize"] = auxiliary.quantize_activations(problem, for_cublas=isinstance(tiling, Cublas))
    if isinstance(tiling, Cublas):
        return steps if tiling.quantized else {**steps, "dequantize": auxiliary.dequantize(problem)}
    steps["matmul"] = gemm.launch(problem, tiling)
    if top_k := problem.sum_top_k:
        steps["sum"] = auxiliary.sum_partials(problem, problem.m // top_k, top_k, fp32_input=False)
    elif tiling.split_k > 1 and not problem.gpu.hopper:
        steps["sum"] = auxiliary.sum_partials(problem, problem.m, tiling.split_k, fp32_input=True)
    return steps


class Matmul:
    """One problem with its tiling, on one device. The result has `shape`, whatever the shape of x."""

    def __init__(self, problem: Problem, tiling: Tiling, device: int, shape: tuple[int, ...]) -> None:
        self.problem, self.tiling, self.shape = problem, tiling, shape
        steps = {role: bind(launch, device) for role, launch in launches(problem, tiling).items()}
        self._prepare, self._dequantize = steps.get("permute") or steps.get("quantize"), steps.get("dequantize")
        self._matmul, self._sum = steps.get("matmul"), steps.get("sum")
        self._fallback: Matmul | None = None  # our own GEMM, once cuBLAS has refused
        self._k = problem.layout.spec.in_features

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None, fused: FusedInputs = PLAIN) -> Tensor:
        stride = 2 * self._k
        if (x.data_ptr() | stride) & 15 or not x.is_contiguous():
            x = self._aligned(x)
            stride = 2 * x.stride(0)
        if bias is not None:
            bias = bias.contiguous()
        if self._matmul is None:
            return self._cublas(x, stride, packed, bias, fused)
        out = y = x.new_empty(self.shape)
        x, stride, x_scales = self._prepared(x, stride, packed, fused) if self._prepare else (x, stride, None)
        if self._sum:
            assert isinstance(self.tiling, Gemm)
            dtype = y.dtype if self.problem.sum_top_k else torch.float32
            out = x.new_empty(self.problem.m, self.tiling.split_k, self.problem.n, dtype=dtype)
        self._matmul(
            x=x,
            x_stride=stride,
            y=out,
            codes=packed.codes,
            row_scales=packed.scales,
            order=packed.order,
            bias=bias,
            x_scales=x_scales,
            topk_ids=fused.topk_ids,
            routes=fused.routes,
            topk_weights=fused.topk_weights,
            residual=fused.residual,
            more_matrices=fused.more_matrices,
            pending=fused.pending,
            routing=fused.routing,
            board=fused.board,
            ahead=fused.ahead,
        )
        if self._sum:
            self._sum(x=out, y=y)
        return y

    def _aligned(self, x: Tensor) -> Tensor:
        """x as rows that can be read 16 bytes at a time, with zeros after the last column."""
        x = x.reshape(-1, self._k)
        if self._k % 8:
            return torch.nn.functional.pad(x, (0, -self._k % 8)).contiguous()
        if x.stride(1) != 1 or x.stride(0) % 8 or not self._k <= x.stride(0) < 2**30 or x.data_ptr() % 16:
            return x.clone(memory_format=torch.contiguous_format)
        return x

    def _prepared(self, x: Tensor, stride: int, packed: Packed, fused: FusedInputs) -> _Activations:
        """x permuted for act-order, or else quantized."""
        assert self._prepare is not None
        problem, layout, padded_k = self.problem, self.problem.layout, self.problem.layout.k_tiles * TILE_K
        if layout.spec.reordered:
            y = x.new_empty(problem.m, padded_k)
            self._prepare(x=x, x_stride=stride, y=y, order=packed.order, topk_ids=fused.topk_ids)
            return y, 2 * padded_k, None
        y = x.new_empty(problem.m // problem.top_k, padded_k, dtype=torch.uint8)
        scales = x.new_empty(len(y), 1, dtype=torch.float32)
        amax = torch.linalg.vector_norm(x, torch.inf) if layout.spec.scheme.per_tensor else None
        self._prepare(x=x, x_stride=stride, y=y, x_scales=scales, amax=amax)
        return y, padded_k, scales

    def _cublas(self, given: Tensor, stride: int, packed: Packed, bias: Tensor | None, fused: FusedInputs) -> Tensor:
        problem, layout = self.problem, self.problem.layout
        x, _, x_scales = self._prepared(given, stride, packed, fused) if self._prepare else (given, stride, None)
        if self._dequantize:
            matrix, x = x.new_empty(layout.n_tiles * TILE_N, layout.k_tiles * TILE_K), x.reshape(problem.m, -1)
            self._dequantize(y=matrix, codes=packed.codes, row_scales=packed.scales)
            return torch.nn.functional.linear(x, matrix[: problem.n, : x.shape[1]], bias).view(self.shape)
        assert x_scales is not None and packed.scales is not None
        x, codes = x.view(torch.float8_e4m3fn), packed.codes.view(torch.float8_e4m3fn).view(-1, x.shape[1])
        scales = x_scales, packed.scales[None]
        try:
            return compat.scaled_mm(x, codes.T, *scales, bias, None, given.dtype, True).view(self.shape)
        except RuntimeError as error:
            if not is_refused_shape(error):
                raise
        self._fallback = self._fallback or Matmul(problem, best_gemm(problem, True), x.get_device(), self.shape)
        return self._fallback(given[..., : self._k], packed, bias, fused)
