"""The CPU kernel: aten's packed matmuls for a few rows, and float matmuls on tiles of the weight for more."""

from __future__ import annotations

from collections import defaultdict
from functools import cache

import torch
from torch import Tensor

from aoquant.kernels import int4_table
from aoquant.kernels.base import Kernel, Packed, Spec
from aoquant.kernels.cpu_layouts import Layout, decode, int4_blocks, layout_of
from aoquant.kernels.operands import finish, padded, round_up, stored_order
from aoquant.kernels.reference import quantize_activations
from aoquant.weight import Weight

FEW_ROWS = 24  # beyond this, decoding the weight once costs less than the packed matmuls' slower arithmetic
SMALL = 1 << 16  # a matrix of this many weights would gain too little from bfloat16 to pay for it in precision
_TILE = 1 << 18  # weights decoded at once by each thread, so that the matmul finds them in the cache


class Cpu(Kernel):
    name = "cpu"
    device_types = ("cpu",)

    def why_not(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        if dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"it takes float32, float16 or bfloat16 activations, not {dtype}"
        if spec.scheme.element == "fp4" and (spec.scheme.group_size or 0) % 2:
            return f"it needs fp4 groups of an even size, not {spec.scheme.group_size}"
        if spec.scheme.element != "int4":
            return None
        if int4_blocks() is None:
            return "this build of torch packs int4 in a layout that aoquant does not know"
        return int4_table.why_no_table(spec)

    def caveat(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        layout = layout_of(spec.key)
        departures = [f"does not quantize activations to {spec.scheme.activation}"] if spec.scheme.activation else []
        if _takes_matmul(layout, dtype):
            rounded = [] if dtype == torch.bfloat16 else ["inputs", "outputs"]
            if not layout.by_row and spec.scale_dtype != torch.bfloat16:
                rounded.append("scales")
            if rounded:
                departures.append(f"rounds {', '.join(rounded)} to bfloat16")
        if not departures:
            return None
        return f"up to {FEW_ROWS} rows, cpu {' and '.join(departures)}; the slower kernel 'reference' is exact"

    def pack(self, weight: Weight) -> Packed:
        return layout_of(Spec.of(weight).key).pack(weight)

    def unpack(self, packed: Packed, spec: Spec) -> Weight:
        return layout_of(spec.key).unpack(packed)

    def linear(self, x: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        layout = layout_of(spec.key)
        rows = stored_order(x, packed, spec)
        count = rows.shape[0]
        if count == 0:
            return x.new_empty(*x.shape[:-1], spec.out_features)
        if count <= FEW_ROWS and _takes_matmul(layout, x.dtype):
            product = layout.matmul(padded(rows.bfloat16(), count, layout.columns), packed)
        elif count > FEW_ROWS and spec.scheme.activation:
            product = _dynamic_product(rows, packed, layout, x.dtype)
        else:
            product = _tiled_product(rows, packed, layout, x.dtype)
        return finish(product, packed.scales if layout.by_row else None, bias, x, spec)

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


def _takes_matmul(layout: Layout, dtype: torch.dtype) -> bool:
    spec = layout.spec
    return layout.has_matmul and (dtype == torch.bfloat16 or spec.out_features * spec.in_features > SMALL)


def _tiled_product(x: Tensor, packed: Packed, layout: Layout, model_dtype: torch.dtype) -> Tensor:
    count = x.shape[0]
    dtype = torch.bfloat16 if count > FEW_ROWS and model_dtype == torch.bfloat16 and _fast_bf16() else torch.float32
    x = padded(x.to(dtype), count, layout.columns)
    out = x.new_empty(count, layout.rows)
    # The matmul reads all of x again for each tile, so more rows need taller tiles.
    height = round_up(max(_TILE * torch.get_num_threads() // layout.columns, min(2 * count, 1024)), 64)
    start = 0
    for tile in layout.tiles(packed, height):
        torch.mm(x, tile.to(dtype), out=out[:, start : start + tile.shape[1]])
        start += tile.shape[1]
    return out


def _dynamic_product(x: Tensor, packed: Packed, layout: Layout, model_dtype: torch.dtype) -> Tensor:
    scheme = layout.spec.scheme
    assert scheme.activation is not None
    values, scales = quantize_activations(x, scheme)
    if scheme.activation == "int8" and layout.has_matmul and _fast_int8():
        return torch._int_mm(padded(values, len(x), layout.columns), packed.codes.T) * scales
    values = decode(values.view(torch.int8), scheme.activation, scales.new_empty(x.shape))
    return _tiled_product(values, packed, layout, model_dtype).float().mul_(scales)


@cache
def _fast_bf16() -> bool:
    """Whether torch has a blocked bfloat16 matmul for this processor. Without one, float32 is six times faster."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@cache
def _fast_int8() -> bool:
    """Whether `torch._int_mm` goes to oneDNN, which takes AVX-512 VNNI. Otherwise it is a plain loop."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()
