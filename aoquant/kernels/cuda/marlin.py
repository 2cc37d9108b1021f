"""Our own CUDA kernels: one packed copy of a weight, and a launch chosen from the number of rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from aoquant.kernels.base import Kernel, Packed, Spec
from aoquant.kernels.marlin import packing, plan, programs
from aoquant.kernels.marlin.launch import Gpu, Launcher
from aoquant.kernels.marlin.multiply import Multiply, Routing, Swiglu
from aoquant.kernels.marlin.packing import Layout
from aoquant.kernels.marlin.programs import Gemv, Product
from aoquant.weight import Weight


class Marlin(Kernel):
    name = "marlin"
    device_types = ("cuda",)

    def __init__(
        self, describe: Callable[[int], Gpu] = Gpu.of, choose: Callable[[Product], plan.Tiling] = plan.choose
    ) -> None:
        self.describe, self._choose = describe, choose
        self._dense = lru_cache(4096)(self._prepare_dense)
        self._indexed = lru_cache(4096)(self._prepare_indexed)
        self.fused = lru_cache(4096)(self._prepare_fused)
        self.swiglu = lru_cache(4096)(self._prepare_swiglu)

    def why_not(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        if torch.version.hip:
            return "it needs an NVIDIA GPU"
        if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
            return f"it needs sm_80 or later, and this GPU is sm_{capability[0]}{capability[1]}"
        if dtype not in (torch.float16, torch.bfloat16):
            return f"it needs float16 or bfloat16 activations, not {str(dtype).removeprefix('torch.')}"
        if Layout.of(spec).group % 16:
            return f"it needs a group size that 16 divides, not {spec.scheme.group_size}"
        return _why_not_compiled(device.index)

    def caveat(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.scheme.activation is None:
            return None
        if spec.scheme.activation == "fp8" and torch.cuda.get_device_capability(device) < (8, 9):
            return f"{spec.scheme} runs as weight-only: this GPU has no fp8 arithmetic"
        if not plan.quantizable(Layout.of(spec)):
            return f"{spec.scheme} runs as weight-only: its scales, column order or width rule out an 8-bit product"
        return None

    def pack(self, weight: Weight) -> Packed:
        return packing.pack(weight)

    def unpack(self, packed: Packed, spec: Spec) -> Weight:
        return packing.unpack(packed, spec)

    def rows(self, packed: Packed, spec: Spec, ids: Tensor) -> Weight:
        return packing.rows(packed, spec, ids)

    def written(self, packed: Packed) -> None:
        # A launch reads its weights before it waits for the launch ahead of it.
        if packed.codes.is_cuda:
            torch.cuda.current_stream(packed.codes.device).synchronize()

    def linear(self, x: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        if multiply := self._dense(spec.key, x.shape, x.dtype, x.get_device()):
            return multiply(x, packed, bias)
        return x.new_empty(*x.shape[:-1], spec.out_features)

    def experts(self, x: Tensor, ids: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        if not ids.numel():
            return x.new_empty(*ids.shape, spec.out_features)
        multiply = self._indexed(spec.key, len(packed.codes), ids.shape, x.ndim, x.dtype, x.get_device())
        ids = ids.long().contiguous()
        routes = multiply.route(ids)
        return multiply(x, packed, bias, Routing(ids.data_ptr(), 0 if routes is None else routes.data_ptr()))

    def swiglu_experts(
        self, x: Tensor, ids: Tensor, shares: Tensor, gate_up: tuple[Packed, Spec], down: tuple[Packed, Spec]
    ) -> Tensor:
        # The gate's tiles and the up projection's can be paired only if neither shares a tile with the other.
        if gate_up[1].out_features % (2 * packing.TILE) or not ids.numel():
            return super().swiglu_experts(x, ids, shares, gate_up, down)
        ids, float_shares = ids.long().contiguous(), shares.dtype != x.dtype
        shares = (shares.float() if float_shares else shares).contiguous()
        keys = gate_up[1].key, down[1].key
        block = self.swiglu(*keys, len(down[0].codes), ids.shape, float_shares, x.dtype, x.get_device())
        assert block is not None
        return block(x, ids, block.gate_up.route(ids), shares, gate_up[0], down[0])

    def _product(self, key: str, dtype: torch.dtype, device: int, rows: int, **more: Any) -> Product:
        layout = Layout.of(Spec.from_key(key))
        return Product(layout, self.describe(device), dtype == torch.bfloat16, rows, **more)

    def _prepare_dense(self, key: str, shape: torch.Size, dtype: torch.dtype, device: int) -> Multiply | None:
        product = self._product(key, dtype, device, math.prod(shape[:-1]))
        if not product.rows:
            return None
        return Multiply(product, self._choose(product), device, (*shape[:-1], product.out_features))

    def _prepare_fused(self, key: str, dtype: torch.dtype, device: int, rows: int, **more: Any) -> Multiply | None:
        """A dense product with `more` of `Product`'s fields, or None if the launch for these rows cannot do them."""
        product = self._product(key, dtype, device, rows, **more)
        tiling = self._choose(product)
        return Multiply(product, tiling, device, (rows, product.out_features)) if plan.fuses(product, tiling) else None

    def _prepare_indexed(
        self, key: str, experts: int, ids: torch.Size, x_axes: int, dtype: torch.dtype, device: int
    ) -> Multiply:
        product = self._product(key, dtype, device, ids.numel(), experts=experts, fan=ids[1] if x_axes == 2 else 1)
        return Multiply(product, self._choose(product), device, (*ids, product.out_features))

    def _prepare_swiglu(
        self,
        gate_up: str,
        down: str,
        experts: int,
        ids: torch.Size,
        float_shares: bool,
        dtype: torch.dtype,
        device: int,
        residual: bool = False,
        shared: int = 0,
    ) -> Swiglu | None:
        """Only the GEMV does the last two. Where the GEMM runs, `residual` is ignored and `shared` gives None."""
        slots, top_k = ids.numel(), ids[1]
        common = {"experts": experts, "shared": shared}
        first = self._product(gate_up, dtype, device, slots, fan=top_k, gated=True, **common)
        second = self._product(down, dtype, device, slots, summed=top_k, float_shares=float_shares, **common)
        tilings = plan.choose_pair(first, second, self._choose)
        if isinstance(tilings[0], Gemv):
            second = replace(second, residual=residual)
        elif shared:
            return None
        return Swiglu(
            Multiply(first, tilings[0], device, (slots, first.out_features)),
            Multiply(second, tilings[1], device, (ids[0], second.out_features)),
        )


@cache
def _why_not_compiled(index: int | None) -> str | None:
    """Compile and load the smallest kernel, which needs all that the others need."""
    try:
        device = torch.cuda.current_device() if index is None else index
        Launcher(programs.probe(Gpu.of(device)), device)
    except Exception as error:
        return f"its CUDA sources cannot be compiled or loaded here ({str(error).strip().splitlines()[0]})"
    return None
