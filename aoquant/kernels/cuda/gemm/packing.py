"""The packed layout of a `Weight`: the records that record.cuh draws."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from aoquant.core import elements
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.kernels.base import Packed

TILE_N, TILE_K = 16, 128  # a record's output rows and input columns
Element = Enum("Element", "INT4 INT8 FP8 FP4 NVFP4 TABLE")  # all that record.cuh decodes
ELEMENTS = {
    name: Element.__members__.get(name.upper(), Element.TABLE)
    for name, element in elements.ELEMENTS.items()
    if name.upper() in Element.__members__ or (isinstance(element, elements.Codebook) and element.bits == 4)
}
ScaleType = Enum("ScaleType", "FLOAT16 BFLOAT16 FLOAT32")

# A matrix of codes, split along every boundary of the layout, and the order of those axes in memory.
#         0 tile, 1 g, 2 row, 3 record, 4 half, 5 word, 6 h, 7 t, 8 e
_FOUR_BITS = (0, 3, 4, 1, 7, 5, 8, 6, 2)
_TABLE = (0, 3, 4, 1, 7, 5, 6, 2, 8)
_EIGHT_BITS = (0, 3, 4, 2, 1, 7, 5, 8, 6)
_ROW_MAJOR = (0, 1, 2, 3, 4, 7, 5, 8, 6)
# For each of the four e2m1 codes in 16 bits, where its bits go, from the mantissa to the sign. See tables.cuh.
_E2M1_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11))
_NVFP4_GAIN = 128  # by which its decoded values are too small


@dataclass(frozen=True)
class Layout:
    """The shape and the records of a packed matrix."""

    spec: Spec
    n_tiles: int
    k_tiles: int  # records for each tile
    group_size: int  # columns that share a scale inside a record; 0 where each row's one scale is kept apart

    @staticmethod
    @cache
    def of(spec: Spec) -> Layout:
        scheme = spec.scheme
        if scheme.has_tensor_scale:
            group = math.gcd(scheme.group_size or 0, 16)
        elif scheme.group_size and scheme.group_size < spec.in_features:
            group = math.gcd(scheme.group_size, TILE_K)
        else:
            group = 0 if scheme.bits == 8 and scheme.symmetric else TILE_K
        return Layout(spec, -(-spec.out_features // TILE_N), -(-spec.in_features // TILE_K), group)

    @property
    def takes_quantized_input(self) -> bool:
        scheme = self.spec.scheme
        return scheme.activation == scheme.element and not self.group_size and not self.spec.reordered

    @property
    def row_major(self) -> bool:
        return self.takes_quantized_input and self.spec.scheme.element == "fp8"

    @property
    def parts(self) -> tuple[int, int, int]:
        """Bytes of codes, scales and zero points in a record."""
        groups = TILE_N * TILE_K // self.group_size if self.group_size else 0
        zeros = 0 if self.spec.scheme.symmetric else groups
        scale_bytes = 1 if self.spec.scheme.has_tensor_scale else self.spec.scale_dtype.itemsize
        return TILE_N * TILE_K * self.spec.scheme.bits // 8, groups * scale_bytes, zeros

    @property
    def record_bytes(self) -> int:
        return sum(self.parts)

    @property
    def k(self) -> int:
        """The columns of x that the kernels read, 16 bytes at a time."""
        return -(-self.spec.in_features // 8) * 8

    @property
    def element(self) -> Element:
        return ELEMENTS[self.spec.scheme.element]

    @property
    def config(self) -> dict[str, int | Enum]:
        """The members of `Config` that record.cuh reads."""
        scale_dtype = self.spec.scale_dtype if self.group_size else torch.float32
        return {
            "ELEMENT": self.element,
            "GROUP_SIZE": 0 if self.element is Element.NVFP4 else self.group_size,
            "SCALE_TYPE": ScaleType[str(scale_dtype).removeprefix("torch.").upper()],
            "ZERO_POINTS": not self.spec.scheme.symmetric,
            "ROW_MAJOR": self.row_major,
        }

    @property
    def axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        order = _ROW_MAJOR if self.row_major else _FOUR_BITS if self.spec.scheme.bits == 4 else _EIGHT_BITS
        order = _TABLE if self.element is Element.TABLE else order
        return (self.n_tiles, 8, 2, self.k_tiles, 2, 4, 2, 4, 2), order


def pack(weight: Weight) -> Packed:
    """Codes as `[n_tiles, k_tiles, record bytes]`, then row scales and the column order where the layout has them."""
    layout = Layout.of(Spec.of(weight))
    device, padded_k = weight.codes.device, layout.k_tiles * TILE_K
    more_rows = layout.n_tiles * TILE_N - weight.out_features
    sizes, axes = layout.axes
    codes = pad(weight.codes, (0, padded_k - weight.in_features, 0, more_rows)).reshape(sizes).permute(axes)
    if layout.element in (Element.FP4, Element.NVFP4):
        codes = _spread_e2m1(codes.reshape(-1, 4))
    elif weight.scheme.bits == 4:
        codes = codes[..., 0] | codes[..., 1] << 4
    elif weight.scheme.is_integer:
        codes = codes ^ 0x80
    records = codes.reshape(layout.n_tiles, layout.k_tiles, -1).contiguous()

    row_scales = order = None
    if layout.group_size:
        source = torch.arange(0, padded_k, layout.group_size, device=device).clamp_(max=weight.in_features - 1)
        source //= weight.group_size

        def by_record(values: Tensor) -> Tensor:
            values = pad(values[:, source], (0, 0, 0, more_rows)).reshape(layout.n_tiles, TILE_N, layout.k_tiles, -1)
            return values.permute(0, 2, 3, 1).contiguous().view(-1).view(torch.uint8).view(*records.shape[:2], -1)

        if weight.row_scales is None:
            records = torch.cat([records, *(by_record(t) for t in (weight.scales, weight.zeros) if t is not None)], 2)
        else:
            scales = pad((weight.scales[:, source] * _NVFP4_GAIN).view(torch.int16) >> 7, (0, 0, 0, more_rows)).byte()
            scales = scales.reshape(layout.n_tiles, 8, 2, layout.k_tiles, 2, 2, 2).permute(0, 3, 4, 1, 5, 2, 6)
            records = torch.cat([records, scales.flatten(2)], 2)
            row_scales = pad(weight.row_scales[:, 0] * _NVFP4_GAIN, (0, more_rows))
    else:
        row_scales = pad(weight.scales[:, 0].float(), (0, more_rows))
    if weight.order is not None:
        inputs = torch.cat([weight.order, torch.arange(weight.in_features, padded_k, dtype=torch.int32, device=device)])
        order = torch.stack([inputs, inputs.argsort().int()])
    return Packed(records, row_scales, None, order)


def unpack(packed: Packed, spec: Spec) -> Weight:
    layout = Layout.of(spec)
    codes = packed.codes[..., : layout.parts[0]]
    if layout.element in (Element.FP4, Element.NVFP4):
        halves = codes.contiguous().view(torch.int16)
        codes = torch.stack([_gather_e2m1(halves, bits) for bits in _E2M1_BITS], -1)
    elif spec.scheme.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    elif spec.scheme.is_integer:
        codes = codes ^ 0x80
    sizes, axes = layout.axes
    codes = codes.reshape([sizes[axis] for axis in axes]).permute([axes.index(axis) for axis in range(len(axes))])
    codes = codes.reshape(layout.n_tiles * TILE_N, -1)[: spec.out_features, : spec.in_features].contiguous()

    def by_row(raw: Tensor, itemsize: int) -> Tensor:
        return _by_tile_row(layout, raw, itemsize).flatten(0, 2)[: spec.out_features]

    return _weight(layout, packed, codes, by_row, slice(spec.out_features))


def rows(packed: Packed, spec: Spec, ids: Tensor) -> Weight:
    """The rows `ids`, gathered through views of the records."""
    layout, (tile, pair, row) = Layout.of(spec), (ids // TILE_N, ids % TILE_N // 2, ids % 2)
    codes = packed.codes[..., : layout.parts[0]]
    sizes, axes = layout.axes
    stored = axes[:-1] if spec.scheme.bits == 4 else axes  # the last axis is inside a byte
    codes = codes.view([sizes[axis] for axis in stored]).permute([*map(stored.index, sorted(stored))])
    if layout.element in (Element.FP4, Element.NVFP4):
        low, high = codes[tile, pair].short().unbind(4)  # where other layouts have the axis h
        each, odd = [_gather_e2m1(low | high << 8, bits) for bits in _E2M1_BITS], (row == 1).view(-1, 1, 1, 1, 1, 1)
        codes = torch.stack([each[2 * h + 1].where(odd, each[2 * h]) for h in range(2)], 4)
    elif layout.element is Element.TABLE:
        codes = codes[tile, pair, row]
        codes = torch.stack([codes & 15, codes >> 4], -1)
    elif spec.scheme.bits == 4:
        codes = codes[tile, pair].flatten(1) >> (row * 4).byte().unsqueeze(1) & 15
    else:
        codes = codes[tile, pair, row] ^ (0x80 if spec.scheme.is_integer else 0)

    def by_row(raw: Tensor, itemsize: int) -> Tensor:
        return _by_tile_row(layout, raw, itemsize)[tile, pair, row]

    return _weight(layout, packed, codes.flatten(1)[:, : spec.in_features], by_row, ids)


def _by_tile_row(layout: Layout, raw: Tensor, itemsize: int) -> Tensor:
    """A view of the records' scales or zero points as `[tile, g, row, ...]`, with a row's bytes in the last axes."""
    if layout.element is Element.NVFP4:
        return raw.unflatten(2, (2, 8, 2, 2, 2)).permute(0, 3, 5, 1, 2, 4, 6)
    return raw.unflatten(2, (-1, 8, 2, itemsize)).permute(0, 3, 4, 1, 2, 5)


def _weight(
    layout: Layout, packed: Packed, codes: Tensor, by_row: Callable[[Tensor, int], Tensor], index: slice | Tensor
) -> Weight:
    """The weight of the rows `index`, given their codes and a way to take their bytes from a part of the records."""
    spec, (_, scale_bytes, zero_bytes) = layout.spec, packed.codes.split(layout.parts, 2)

    def by_group(raw: Tensor, dtype: torch.dtype) -> Tensor:
        values = by_row(raw, dtype.itemsize).contiguous().view(-1).view(dtype).view(len(codes), -1)
        starts = torch.arange(0, spec.in_features, spec.scheme.group_size or spec.in_features, device=raw.device)
        return values[:, starts // layout.group_size]

    order = None if packed.order is None else packed.order[0, : spec.in_features]
    if packed.scales is None:
        zeros = None if spec.scheme.symmetric else by_group(zero_bytes, torch.uint8)
        return Weight(spec.scheme, codes, by_group(scale_bytes, spec.scale_dtype), zeros, order)
    row_scales = packed.scales[index, None]
    if not spec.scheme.has_tensor_scale:
        return Weight(spec.scheme, codes, row_scales.to(spec.scale_dtype), None, order)
    scales = (by_group(scale_bytes, torch.uint8).short() << 7).view(torch.float16) / _NVFP4_GAIN
    return Weight(spec.scheme, codes, scales, None, order, row_scales / _NVFP4_GAIN)


def _spread_e2m1(codes: Tensor) -> Tensor:
    """`[count, 4]` codes as the bytes of `count` 16-bit words."""
    halves = codes.new_zeros(len(codes), dtype=torch.int16)
    for code, bits in zip(codes.unbind(1), _E2M1_BITS, strict=True):
        wide = code.short()
        for mask, shift in _moves(bits):
            halves |= (wide & mask) << shift
    return halves.view(torch.uint8)


def _gather_e2m1(halves: Tensor, bits: tuple[int, ...]) -> Tensor:
    first, second = (halves >> shift & mask for mask, shift in _moves(bits))
    return (first | second).byte()


def _moves(bits: tuple[int, ...]) -> list[tuple[int, int]]:
    """The masks of a code's bits that move together, and how far."""
    shifts = [to - bit for bit, to in enumerate(bits)]
    return [(sum(1 << bit for bit in range(4) if shifts[bit] == shift), shift) for shift in dict.fromkeys(shifts)]
