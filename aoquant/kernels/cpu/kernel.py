"""The CPU kernel: aten's packed matmuls for a few rows, and float matmuls on tiles of the weight for more."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.kernels.aten import int4_table, operands
from aoquant.kernels.aten.operands import finish, padded, round_up, stored_order
from aoquant.kernels.base import Kernel, Packed, why_not_element
from aoquant.kernels.cpu.layouts import GAINS, Int4, Layout, decode, int4_blocks, layout_of
from aoquant.kernels.reference import quantize_activations
from aoquant.utils.compat import torch as compat

_TILE_BYTES = 1 << 21  # decoded at once by each thread, so that the matmul finds them in the cache


class Cpu(Kernel):
    name = "cpu"
    device_types = ("cpu",)

    def why_not(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        if reason := operands.why_not_dtype(dtype) or why_not_element(spec, GAINS):
            return reason
        if spec.scheme.element == "fp4" and (spec.scheme.group_size or 0) % 2:
            return f"it needs fp4 groups of an even size, not {spec.scheme.group_size}"
        if spec.scheme.element != "int4":
            return None
        if int4_blocks() is None:
            return "this build of torch packs int4 in a layout that aoquant does not know"
        return int4_table.why_no_table(spec)

    def caveat(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        layout = layout_of(spec.key)
        departures = ["runs weight-only"] if spec.scheme.activation else []
        if layout.has_matmul and (loss := operands.bfloat16_loss(spec, dtype)):
            departures.append(loss)
        if not departures:
            return None
        rows = (_weight_only_rows if spec.scheme.activation else _few_rows)(layout, dtype)
        return f"up to {rows} rows, cpu {' and '.join(departures)}; kernel 'reference' does not"

    def pack(self, weight: Weight) -> Packed:
        return layout_of(Spec.of(weight).key).pack(weight)

    def unpack(self, packed: Packed, spec: Spec) -> Weight:
        return layout_of(spec.key).unpack(packed)

    def rows(self, packed: Packed, spec: Spec, ids: Tensor) -> Weight:
        return layout_of(spec.key).pick(packed, ids)

    def linear(self, x: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        layout = layout_of(spec.key)
        rows = stored_order(x, packed, spec)
        count = rows.shape[0]
        if count == 0:
            return x.new_empty(*x.shape[:-1], spec.out_features)
        scales = packed.scales if layout.by_row else None
        few = count <= _few_rows(layout, x.dtype)
        if few and layout.has_matmul and operands.may_use_bfloat16(spec, x.dtype):
            return finish(layout.matmul(padded(rows.bfloat16(), count, layout.columns), packed), scales, bias, x, spec)
        dtype = torch.bfloat16 if not few and x.dtype == torch.bfloat16 and _fast_bf16() else torch.float32
        dynamic = spec.scheme.activation and count > _weight_only_rows(layout, x.dtype)
        out, start = x.new_empty(count, spec.out_features), 0
        # Each part is finished while the cache still holds it.
        for product in (_dynamic_products if dynamic else _tiled_products)(rows, packed, layout, dtype):
            part = slice(start, start := min(start + product.shape[1], spec.out_features))
            product = product[:, : part.stop - part.start]
            if scales is not None:
                product = product.float().mul_(scales[part, 0])
            out[:, part] = product if bias is None else product + bias[part]
        return out.view(*x.shape[:-1], spec.out_features)

    def bind_linear(self, packed: Packed, spec: Spec, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        layout, general = layout_of(spec.key), super().bind_linear(packed, spec, bias)
        unpadded = (layout.rows, layout.columns) == (spec.out_features, spec.in_features)
        if not (isinstance(layout, Int4) and unpadded) or layout.by_row or packed.order is not None:
            return general
        few, strides = _few_rows(layout, torch.bfloat16), (layout.columns, 1)
        matmul, weight = compat.weight_int4pack_mm_for_cpu, (packed.codes, layout.group_size, packed.zeros)

        def linear(x: Tensor) -> Tensor:
            if x.dtype is not torch.bfloat16 or not 0 < x.shape[0] <= few or x.stride() != strides or x.data_ptr() % 32:
                return general(x)
            return matmul(x, *weight) if bias is None else matmul(x, *weight).add_(bias)

        return linear

    def experts(self, x: Tensor, ids: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        # Sorting in Python leaves one gather and one scatter in all, which counts when a token's products are so short.
        slots_of = defaultdict(list)
        for slot, expert in enumerate(ids.flatten().tolist()):
            slots_of[expert].append(slot)
        chosen = [expert for expert in slots_of if 0 <= expert < packed.codes.shape[0]]
        out = x.new_zeros(ids.numel(), spec.out_features)
        if chosen:
            slots = torch.tensor([slot for expert in chosen for slot in slots_of[expert]], device=x.device)
            rows = x.flatten(0, -2).index_select(0, slots // ids.shape[1] if x.ndim == 2 else slots)
            products = [
                self.linear(part, packed.expert(expert), spec, None if bias is None else bias[expert])
                for expert, part in zip(chosen, rows.split([len(slots_of[expert]) for expert in chosen]), strict=True)
            ]
            out.index_copy_(0, slots, torch.cat(products))
        return out.view(*ids.shape, spec.out_features)


def _few_rows(layout: Layout, dtype: torch.dtype) -> int:
    return layout.few_rows_bf16 if dtype == torch.bfloat16 and _fast_bf16() else layout.few_rows


def _weight_only_rows(layout: Layout, dtype: torch.dtype) -> int:
    """Up to how many rows activations are left unquantized: no fewer than on a GPU."""
    return max(_few_rows(layout, dtype), 16)


def _tiled_products(x: Tensor, packed: Packed, layout: Layout, dtype: torch.dtype) -> Iterator[Tensor]:
    """The product without the rows' scales, some of its columns at a time."""
    count, columns = x.shape
    x = x.to(dtype).contiguous()
    weights = _TILE_BYTES // dtype.itemsize * torch.get_num_threads()
    # The matmul reads all of x again for each tile, so more rows need taller tiles.
    height = round_up(max(weights // layout.columns, min(2 * count, 1024), 1), 64)
    gain = GAINS[layout.spec.scheme.element]
    for tile in layout.tiles(packed, height, dtype):
        yield x.new_empty(count, tile.shape[1]).addmm_(x, tile[:columns], beta=0, alpha=gain)


def _dynamic_products(x: Tensor, packed: Packed, layout: Layout, dtype: torch.dtype) -> Iterator[Tensor]:
    """The same with quantized activations."""
    scheme = layout.spec.scheme
    assert scheme.activation is not None
    values, scales = quantize_activations(x, scheme)
    if scheme.activation == "int8" and layout.has_matmul and layout.columns <= operands.INT32_COLUMNS and _fast_int8():
        values = padded(values, len(x), layout.columns)
        for codes in packed.codes.split(round_up(max(_TILE_BYTES // 4 * torch.get_num_threads() // len(x), 512), 64)):
            yield compat.int_mm(values, codes.T).float().mul_(scales)
        return
    values = decode(values.view(torch.int8), scheme.activation, scales.new_empty(x.shape))
    scales = scales * GAINS[scheme.activation]
    for product in _tiled_products(values, packed, layout, dtype):
        yield product.float().mul_(scales)


@cache
def _fast_bf16() -> bool:
    """Whether torch has a blocked bfloat16 matmul for this processor. Without one, float32 is six times faster."""
    return torch.backends.mkldnn.is_available() and compat.has_mkldnn_bf16()


@cache
def _fast_int8() -> bool:
    """Whether `torch._int_mm` goes to oneDNN, which takes AVX-512 VNNI. Otherwise it is a plain loop."""
    return torch.backends.mkldnn.is_available() and compat.has_vnni()
