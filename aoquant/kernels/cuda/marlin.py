"""The `marlin` backend: one packed copy of a weight, and the GEMV or the GEMM chosen for each number of rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from aoquant.core.spec import Spec
from aoquant.kernels.aten.scaled_mm import has_arithmetic, why_no_rowwise
from aoquant.kernels.base import Kernel, Packed, why_not_element
from aoquant.kernels.cuda.gemm import auxiliary, packing, plan
from aoquant.kernels.cuda.gemm.gemv import Gemv
from aoquant.kernels.cuda.gemm.matmul import FusedInputs, Matmul
from aoquant.kernels.cuda.gemm.packing import Layout
from aoquant.kernels.cuda.gemm.problem import Problem
from aoquant.kernels.cuda.moe.experts import ExpertsForm, GroupedMatmul, SwigluExperts
from aoquant.kernels.cuda.runtime import Gpu, bind

_SWIGLU = ExpertsForm()


class Marlin(Kernel):
    name = "marlin"
    device_types = ("cuda",)
    pack = staticmethod(packing.pack)
    unpack = staticmethod(packing.unpack)
    rows = staticmethod(packing.rows)

    def __init__(
        self, describe: Callable[[int], Gpu] = Gpu.of, choose: Callable[[Problem], plan.Tiling] = plan.choose
    ) -> None:
        self.describe, self._choose = describe, choose
        self._dense = lru_cache(4096)(self._prepare_dense)
        self._grouped = lru_cache(4096)(self._prepare_grouped)
        self.fused = lru_cache(4096)(self._prepare_fused)
        self.swiglu = lru_cache(4096)(self._prepare_swiglu)

    def why_not(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        if torch.version.hip:
            return "it needs an NVIDIA GPU"
        if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
            return f"it needs sm_80 or later, and this GPU is sm_{capability[0]}{capability[1]}"
        if dtype not in (torch.float16, torch.bfloat16):
            return f"it needs float16 or bfloat16 activations, not {str(dtype).removeprefix('torch.')}"
        if reason := why_not_element(spec, packing.ELEMENTS):
            return reason
        if Layout.of(spec).group_size % 16:
            return f"it needs a group size that 16 divides, not {spec.scheme.group_size}"
        return _why_not_compiled(device.index)

    def caveat(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.scheme.activation is None:
            return None
        if not has_arithmetic(spec.scheme.activation, device):
            return f"{spec.scheme} runs as weight-only: this GPU has no {spec.scheme.activation} arithmetic"
        if not plan.quantizable(Layout.of(spec)):
            return f"{spec.scheme} runs as weight-only: its scales, act-order or in_features rule out an 8-bit matmul"
        if Layout.of(spec).row_major and dtype == torch.bfloat16 and (reason := why_no_rowwise(device)):
            return f"large batches of {spec.scheme} run on aoquant's GEMM in place of torch's faster one: {reason}"
        return None

    def written(self, packed: Packed) -> None:
        # With PDL, a kernel prefetches its weights before it waits for the previous kernel.
        if packed.codes.is_cuda:
            torch.cuda.current_stream(packed.codes.device).synchronize()

    def linear(self, x: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        if matmul := self._dense(spec.key, x.shape, x.dtype, x.get_device()):
            return matmul(x, packed, bias)
        return x.new_empty(*x.shape[:-1], spec.out_features)

    def experts(self, x: Tensor, ids: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        if not ids.numel():
            return x.new_empty(*ids.shape, spec.out_features)
        matmul = self._grouped(spec.key, len(packed.codes), ids.shape, x.ndim, x.dtype, x.get_device())
        ids = ids.long().contiguous()
        return matmul(x, packed, bias, FusedInputs(ids, matmul.sort(ids)))

    def swiglu_experts(
        self, x: Tensor, ids: Tensor, topk_weights: Tensor, gate_up: tuple[Packed, Spec], down: tuple[Packed, Spec]
    ) -> Tensor:
        # The gate's tiles and the up projection's can be paired only if neither shares a tile with the other.
        if gate_up[1].out_features % (2 * packing.TILE_N) or not ids.numel():
            return super().swiglu_experts(x, ids, topk_weights, gate_up, down)
        ids, fp32_topk_weights = ids.long().contiguous(), topk_weights.dtype != x.dtype
        topk_weights = (topk_weights.float() if fp32_topk_weights else topk_weights).contiguous()
        keys = gate_up[1].key, down[1].key
        block = self.swiglu(*keys, len(down[0].codes), ids.shape, fp32_topk_weights, x.dtype, x.get_device())
        assert block is not None
        return block(x, ids, block.gate_up.sort(ids), topk_weights, gate_up[0], down[0])

    def _problem(self, key: str, dtype: torch.dtype, device: int, rows: int, **more: Any) -> Problem:
        layout = Layout.of(Spec.from_key(key))
        return Problem(layout, self.describe(device), dtype == torch.bfloat16, rows, **more)

    def _tiling(self, problem: Problem, device: int) -> plan.Tiling:
        tiling = self._choose(problem)
        if tiling == plan.Cublas(quantized=True) and why_no_rowwise(torch.device("cuda", device)):
            return plan.best_gemm(problem, quantized=True)
        return tiling

    def _prepare_dense(self, key: str, shape: torch.Size, dtype: torch.dtype, device: int) -> Matmul | None:
        problem = self._problem(key, dtype, device, math.prod(shape[:-1]))
        return Matmul(problem, self._tiling(problem, device), device, (*shape[:-1], problem.n)) if problem.m else None

    def _prepare_fused(self, key: str, dtype: torch.dtype, device: int, rows: int, **more: Any) -> Matmul | None:
        """A dense matmul with `more` of `Problem`'s fields, or None if the kernel for these rows cannot fuse them."""
        problem = self._problem(key, dtype, device, rows, specialized=True, **more)
        tiling = self._tiling(problem, device)
        return Matmul(problem, tiling, device, (rows, problem.n)) if plan.fuses(problem, tiling) else None

    def _prepare_grouped(
        self, key: str, experts: int, ids: torch.Size, x_axes: int, dtype: torch.dtype, device: int
    ) -> GroupedMatmul:
        top_k = ids[1] if x_axes == 2 else 1
        problem = self._problem(key, dtype, device, ids.numel(), num_experts=experts, top_k=top_k)
        return GroupedMatmul(problem, self._tiling(problem, device), device, (*ids, problem.n))

    def _prepare_swiglu(
        self,
        gate_up: str,
        down: str,
        experts: int,
        ids: torch.Size,
        fp32_topk_weights: bool,
        dtype: torch.dtype,
        device: int,
        form: ExpertsForm = _SWIGLU,
    ) -> SwigluExperts | None:
        """An MoE block's matmuls, or None if the kernels for this many slots cannot take the form."""
        slots, (tokens, top_k) = ids.numel(), ids
        common: dict[str, Any] = {"num_experts": experts, "fp32_topk_weights": fp32_topk_weights}
        common |= {"shared_slots": form.shared_slots, "biased": form.biased, "specialized": form.keeps_slots}
        own = {"activation": form.activation, "interleaved": form.interleaved, "norm": form.norm, "router": form.router}
        first = self._problem(gate_up, dtype, device, slots, top_k=top_k, gated=True, **common, **own)
        second = self._problem(down, dtype, device, slots, sum_top_k=top_k, **common)
        tilings, shape = plan.choose_pair(first, second, self._choose), [tokens, second.n]
        if form.router and not plan.fuses(first, tilings[0]):
            return None
        if isinstance(tilings[0], Gemv):
            second = replace(second, residual=form.residual, scale=form.scale)
        elif form.shared_slots:
            return None
        elif form.keeps_slots:
            second, shape = replace(second, sum_top_k=0, weighted=True), [tokens, top_k, second.n]
        grouped = GroupedMatmul(first, tilings[0], device, (slots, first.n))
        return SwigluExperts(grouped, Matmul(second, tilings[1], device, tuple(shape)))


@cache
def _why_not_compiled(index: int | None) -> str | None:
    """Compile and load the smallest kernel, which needs all that the others need."""
    try:
        device = torch.cuda.current_device() if index is None else index
        bind(auxiliary.probe(Gpu.of(device)), device)
    except ImportError:  # torch depends on cuda-bindings only on Linux
        major = (torch.version.cuda or "13").partition(".")[0]
        return f'it needs the cuda-bindings package; run pip install "cuda-bindings=={major}.*"'
    except Exception as error:
        return f"its CUDA sources cannot be compiled or loaded here ({str(error).strip().splitlines()[0]})"
    return None
