"""The launches of one product, with the buffers between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.base import Packed
from aoquant.kernels.marlin import programs
from aoquant.kernels.marlin.launch import Launch, Launcher
from aoquant.kernels.marlin.packing import COLUMNS, TILE
from aoquant.kernels.marlin.plan import Cublas, Tiling, best_gemm
from aoquant.kernels.marlin.programs import Gemm, Gemv, Product


class Routing(NamedTuple):
    """Addresses of what tells a launch about experts. The caller keeps the tensors alive."""

    ids: int = 0
    routes: int = 0
    shares: int = 0


_DENSE = Routing()


def launches(product: Product, tiling: Tiling) -> dict[str, Launch]:
    """What `Multiply` launches, by role."""
    if isinstance(tiling, Gemv):
        return {"product": programs.gemv(product, tiling)}
    steps = {}
    if product.layout.spec.reordered:
        steps["reorder"] = programs.reorder(product)
    if tiling.quantized:
        steps["quantize"] = programs.quantize(product, for_cublas=isinstance(tiling, Cublas))
    if isinstance(tiling, Cublas):
        return steps if tiling.quantized else {**steps, "unpack": programs.unpack(product)}
    steps["product"] = programs.gemm(product, tiling)
    if product.experts:
        steps["route"] = programs.route(product, tiling.rows)
    if product.summed:
        steps["combine"] = programs.combine(product, product.rows // product.summed, product.summed, False)
    elif tiling.split > 1 and not product.gpu.hopper:
        steps["combine"] = programs.combine(product, product.rows, tiling.split, True)
    return steps


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Multiply:
    """One product, ready to run on one device. The result has `shape`, whatever the shape of x."""

    def __init__(self, product: Product, tiling: Tiling, device: int, shape: tuple[int, ...]) -> None:
        self.product, self.tiling, self.shape = product, tiling, shape
        steps = {role: Launcher(launch, device) for role, launch in launches(product, tiling).items()}
        self._steps = steps
        self._own: Multiply | None = None  # stands in where cuBLAS refuses
        self._width = product.layout.spec.in_features
        self._alone: Callable[..., None] | None = steps["product"] if steps.keys() - {"route"} == {"product"} else None

    def route(self, ids: Tensor) -> Tensor | None:
        """The slots sorted by expert, where the launch needs that."""
        if not isinstance(self.tiling, Gemm):
            return None
        size = 4 + 4 * programs.batches(self.product, self.tiling.rows) + self.product.rows
        routes = ids.new_empty(size, dtype=torch.int32)
        self._steps["route"](ids=ids.data_ptr(), routes=routes.data_ptr())
        return routes

    def __call__(
        self, x: Tensor, packed: Packed, bias: Tensor | None, routing: Routing = _DENSE, fused: tuple[int, ...] = ()
    ) -> Tensor:
        """`fused` is the third part of `Args`, for a product that reads it."""
        address, stride = x.data_ptr(), 2 * self._width
        if (address | stride) & 15 or not x.is_contiguous():
            x = self._aligned(x)
            address, stride = x.data_ptr(), 2 * x.stride(0)
        if bias is not None:
            bias = bias.contiguous()
        if self._alone is None:
            return self._in_steps(x, stride, packed, bias, routing, fused)
        y = x.new_empty(self.shape)
        codes, scales, _, order = packed
        self._alone(
            address,
            stride,
            y.data_ptr(),
            codes.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            0 if order is None else order.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0,
            *routing,
            fused=fused,
        )
        return y

    def _aligned(self, x: Tensor) -> Tensor:
        """x as rows that can be read 16 bytes at a time, with zeros after the last column."""
        x = x.reshape(-1, self._width)
        if self._width % 8:
            return torch.nn.functional.pad(x, (0, -self._width % 8)).contiguous()
        if x.stride(1) != 1 or x.stride(0) % 8 or not self._width <= x.stride(0) < 2**30 or x.data_ptr() % 16:
            return x.clone(memory_format=torch.contiguous_format)
        return x

    def _in_steps(
        self, x: Tensor, stride: int, packed: Packed, bias: Tensor | None, routing: Routing, fused: tuple[int, ...]
    ) -> Tensor:
        product, steps, layout = self.product, self._steps, self.product.layout
        width, given, given_stride, x_scales = layout.depth * COLUMNS, x, stride, None
        if reorder := steps.get("reorder"):
            x = given.new_empty(product.rows, width)
            reorder(given.data_ptr(), stride, x.data_ptr(), order=address_of(packed.order), ids=routing.ids)
            stride = 2 * width
        elif quantize := steps.get("quantize"):
            x = given.new_empty(product.rows // product.fan, width, dtype=torch.uint8)
            x_scales = given.new_empty(len(x), 1, dtype=torch.float32)
            largest = torch.linalg.vector_norm(given, torch.inf) if layout.spec.scheme.per_tensor else None
            quantize(given.data_ptr(), stride, x.data_ptr(), x_scales=x_scales.data_ptr(), largest=address_of(largest))
            stride = width

        if unpack := steps.get("unpack"):
            matrix = given.new_empty(layout.tiles * TILE, width)
            unpack(y=matrix.data_ptr(), codes=packed.codes.data_ptr(), row_scales=address_of(packed.scales))
            x = x.reshape(product.rows, -1)
            return torch.nn.functional.linear(x, matrix[: product.out_features, : x.shape[1]], bias).view(self.shape)
        if isinstance(self.tiling, Cublas):
            assert x_scales is not None and packed.scales is not None
            x, codes = x.view(torch.float8_e4m3fn), packed.codes.view(torch.float8_e4m3fn).view(-1, width)
            scales = x_scales, packed.scales[None]
            try:
                return torch._scaled_mm(x, codes.T, *scales, bias, None, given.dtype, True).view(self.shape)
            except RuntimeError as error:
                # cuBLAS has no algorithm for some shapes, and says so only when asked.
                if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                    raise
            own = self._own = self._own or Multiply(product, best_gemm(product, True), given.get_device(), self.shape)
            return own._in_steps(given, given_stride, packed, bias, routing, fused)

        assert isinstance(self.tiling, Gemm)
        parts = y = given.new_empty(self.shape)
        if combine := steps.get("combine"):
            dtype = given.dtype if product.summed else torch.float32
            parts = given.new_empty(product.rows, self.tiling.split, product.out_features, dtype=dtype)
        weight = packed.codes.data_ptr(), address_of(packed.scales), 0, address_of(bias)
        steps["product"](x.data_ptr(), stride, parts.data_ptr(), *weight, address_of(x_scales), *routing, fused=fused)
        if combine:
            combine(parts.data_ptr(), y=y.data_ptr())
        return y


class Swiglu(NamedTuple):
    """The two products of an MoE block. `ids` are contiguous int64, and `routes` is what `gate_up.route` gave."""

    gate_up: Multiply
    down: Multiply

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        routes: Tensor | None,
        shares: Tensor,
        gate_up: Packed,
        down: Packed,
        residual: Tensor | None = None,
        shared: Sequence[Packed] = (),
    ) -> Tensor:
        """`shared` is a shared expert's gate, up and down projections, for products that read one."""
        routing = Routing(ids.data_ptr(), address_of(routes), shares.data_ptr())
        later = [word for each in shared for word in (each.codes.data_ptr(), address_of(each.scales), 0, 0)]
        first, second = (0, 0, *later[:8]), (0, address_of(residual), *later[8:])
        return self.down(self.gate_up(x, gate_up, None, routing, first), down, None, routing, second)
