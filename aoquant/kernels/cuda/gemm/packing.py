"""The packed layout of a `Weight`: the records that record.cuh draws."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.kernels.base import Packed

TILE_N, TILE_K = 16, 128  # a record's output rows and input columns
Element = Enum("Element", "INT4 INT8 FP8 FP4")  # all that record.cuh decodes
ELEMENTS = [name.lower() for name in Element.__members__]
ScaleType = Enum("ScaleType", "FLOAT16 BFLOAT16 FLOAT32")

# A matrix of codes, split along every boundary of the layout, and the order of those axes in memory.
#         0 tile, 1 g, 2 row, 3 record, 4 half, 5 word, 6 h, 7 t, 8 e
_FOUR_BITS = (0, 3, 4, 1, 7, 5, 8, 6, 2)
_EIGHT_BITS = (0, 3, 4, 2, 1, 7, 5, 8, 6)
_ROW_MAJOR = (0, 1, 2, 3, 4, 7, 5, 8, 6)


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
        if scheme.group_size and scheme.group_size < spec.in_features:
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
        return TILE_N * TILE_K * self.spec.scheme.bits // 8, groups * self.spec.scale_dtype.itemsize, zeros

    @property
    def record_bytes(self) -> int:
        return sum(self.parts)

    @property
    def k(self) -> int:
        """The columns of x that the kernels read, 16 bytes at a time."""
        return -(-self.spec.in_features // 8) * 8

    @property
    def element(self) -> Element:
        return Element[self.spec.scheme.element.upper()]

    @property
    def config(self) -> dict[str, int | Enum]:
        """The members of `Config` that record.cuh reads."""
        scale_dtype = self.spec.scale_dtype if self.group_size else torch.float32
        return {
            "ELEMENT": self.element,
            "GROUP_SIZE": self.group_size,
            "SCALE_TYPE": ScaleType[str(scale_dtype).removeprefix("torch.").upper()],
            "ZERO_POINTS": not self.spec.scheme.symmetric,
            "ROW_MAJOR": self.row_major,
        }

    @property
    def axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        order = _ROW_MAJOR if self.row_major else _FOUR_BITS if self.spec.scheme.bits == 4 else _EIGHT_BITS
        return (self.n_tiles, 8, 2, self.k_tiles, 2, 4, 2, 4, 2), order


def pack(weight: Weight) -> Packed:
    """Codes as `[n_tiles, k_tiles, record bytes]`, then row scales and the column order where the layout has them."""
    layout = Layout.of(Spec.of(weight))
    device, padded_k = weight.codes.device, layout.k_tiles * TILE_K
    more_rows = layout.n_tiles * TILE_N - weight.out_features
    sizes, axes = layout.axes
    codes = pad(weight.codes, (0, padded_k - weight.in_features, 0, more_rows)).reshape(sizes).permute(axes)
    if weight.scheme.bits == 4:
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

        records = torch.cat([records, *(by_record(t) for t in (weight.scales, weight.zeros) if t is not None)], 2)
    else:
        row_scales = pad(weight.scales[:, 0].float(), (0, more_rows))
    if weight.order is not None:
        inputs = torch.cat([weight.order, torch.arange(weight.in_features, padded_k, dtype=torch.int32, device=device)])
        order = torch.stack([inputs, inputs.argsort().int()])
    return Packed(records, row_scales, None, order)


def unpack(packed: Packed, spec: Spec) -> Weight:
    layout = Layout.of(spec)
    codes, scale_bytes, zero_bytes = packed.codes.split(layout.parts, 2)
    if spec.scheme.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    elif spec.scheme.is_integer:
        codes = codes ^ 0x80
    sizes, axes = layout.axes
    codes = codes.reshape([sizes[axis] for axis in axes]).permute([axes.index(axis) for axis in range(len(axes))])
    codes = codes.reshape(layout.n_tiles * TILE_N, -1)[: spec.out_features, : spec.in_features].contiguous()

    def by_row(raw: Tensor, dtype: torch.dtype) -> Tensor:
        values = raw.reshape(-1).view(dtype).view(layout.n_tiles, -1, TILE_N).transpose(1, 2).flatten(0, 1)
        starts = torch.arange(0, spec.in_features, spec.scheme.group_size or spec.in_features, device=raw.device)
        return values[: spec.out_features, starts // layout.group_size].contiguous()

    own = packed.scales
    scales = by_row(scale_bytes, spec.scale_dtype) if own is None else own[: len(codes), None].to(spec.scale_dtype)
    zeros = None if spec.scheme.symmetric else by_row(zero_bytes, torch.uint8)
    order = None if packed.order is None else packed.order[0, : spec.in_features]
    return Weight(spec.scheme, codes, scales, zeros, order)


def rows(packed: Packed, spec: Spec, ids: Tensor) -> Weight:
    """The rows `ids`, gathered through views of the records."""
    layout, (tile, row) = Layout.of(spec), (ids // TILE_N, ids % TILE_N)
    codes, scale_bytes, zero_bytes = packed.codes.split(layout.parts, 2)
    sizes, axes = layout.axes
    stored = axes[:-1] if spec.scheme.bits == 4 else axes  # two rows share a byte
    codes = codes.view([sizes[axis] for axis in stored]).permute([*map(stored.index, sorted(stored))])
    if spec.scheme.bits == 4:
        codes = codes[tile, row // 2].flatten(1) >> (row % 2 * 4).byte().unsqueeze(1) & 15
    else:
        codes = codes[tile, row // 2, row % 2].flatten(1) ^ (0x80 if spec.scheme.is_integer else 0)

    def by_row(raw: Tensor, dtype: torch.dtype) -> Tensor:
        values = raw.unflatten(2, (-1, TILE_N, dtype.itemsize))[tile, :, :, row].reshape(-1).view(dtype)
        starts = torch.arange(0, spec.in_features, spec.scheme.group_size or spec.in_features, device=raw.device)
        return values.view(len(ids), -1)[:, starts // layout.group_size]

    own = packed.scales
    scales = by_row(scale_bytes, spec.scale_dtype) if own is None else own[ids, None].to(spec.scale_dtype)
    zeros = None if spec.scheme.symmetric else by_row(zero_bytes, torch.uint8)
    order = None if packed.order is None else packed.order[0, : spec.in_features]
    return Weight(spec.scheme, codes[:, : spec.in_features], scales, zeros, order)
