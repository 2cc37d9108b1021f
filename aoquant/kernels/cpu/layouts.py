"""The `cpu` kernel's layouts of each element type, and their dequantization tile by tile."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from aoquant.core.elements import ELEMENTS, Codebook, ElementName
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.kernels.aten import int4_table
from aoquant.kernels.aten.operands import has_row_scales, pack_bytes, padded, round_up, unpack_bytes
from aoquant.kernels.base import Packed, pack_row_major, unpack_row_major
from aoquant.utils.compat import torch as compat

# The elements that this kernel takes, and the factor by which `decode` leaves each too small. The matmul makes that up.
_TABLES = [name for name, element in ELEMENTS.items() if isinstance(element, Codebook)]
GAINS = {"int4": 1.0, "int8": 1.0, "fp8": 2.0**8, **dict.fromkeys(_TABLES, 1.0), "fp4": 2.0**14}


class Layout(ABC):
    """One `Spec`'s layout, as a matrix of `[rows, columns]` with its padding."""

    rows: int
    columns: int
    has_matmul = False
    few_rows: int  # beyond this, decoding the weight once costs less than the packed matmul's slower arithmetic
    few_rows_bf16: int  # the same where the decoded weight meets a bfloat16 matmul in hardware

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.by_row = has_row_scales(spec)  # such scales are left out of `matmul` and `tiles`

    @abstractmethod
    def pack(self, weight: Weight) -> Packed: ...

    @abstractmethod
    def unpack(self, packed: Packed) -> Weight: ...

    @abstractmethod
    def pick(self, packed: Packed, ids: Tensor) -> Weight:
        """Some rows."""

    @abstractmethod
    def tiles(self, packed: Packed, height: int, dtype: torch.dtype) -> Iterator[Tensor]:
        """The weight's transpose over its gain, rounded once, in `[columns, height]` tiles that may share memory."""

    def matmul(self, x: Tensor, packed: Packed) -> Tensor:
        """aten's packed matmul, from aligned bfloat16 `[M, columns]` to bfloat16 `[M, rows]`."""
        raise NotImplementedError


class Int4(Layout):
    """aten's own layout: blocks of rows, each stored column by column.

        codes[block, column, byte] = row r | row r + run << 4,  where r = byte // run * 2 * run + byte % run

    The height of a block and `run` depend on the instruction set; see `int4_blocks`.
    """

    has_matmul = True
    few_rows = 48
    few_rows_bf16 = 96

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        blocks = int4_blocks()
        assert blocks is not None
        self.block, self.run = blocks
        self.group_size = int4_table.group_size(spec.in_features, spec.scheme.group_size)
        self.rows = round_up(spec.out_features, self.block)  # a short block would have a layout of its own
        self.columns = round_up(spec.in_features, self.group_size)

    def pack(self, weight: Weight) -> Packed:
        codes = compat.convert_weight_to_int4pack_for_cpu(padded(weight.codes, self.rows, self.columns).int(), 1)
        scales, table = int4_table.build(weight, self.rows, self.columns, self.group_size)
        return Packed(codes, scales, table, None if weight.order is None else weight.order.contiguous())

    def unpack(self, packed: Packed) -> Weight:
        codes = _nibbles(packed.codes, self.block, self.run).T
        return int4_table.restore(codes, packed, self.spec, self.group_size)

    def pick(self, packed: Packed, ids: Tensor) -> Weight:
        row, run = ids % self.block, self.run
        blocks = packed.codes.view(-1, self.columns, self.block // 2)
        pairs = blocks[ids // self.block, :, row // (2 * run) * run + row % run]
        codes = pairs >> (row // run % 2 * 4).byte().unsqueeze(1) & 15
        return int4_table.restore_rows(codes, packed, self.spec, self.group_size, ids)

    def matmul(self, x: Tensor, packed: Packed) -> Tensor:
        assert packed.zeros is not None
        return compat.weight_int4pack_mm_for_cpu(x, packed.codes, self.group_size, packed.zeros)

    def tiles(self, packed: Packed, height: int, dtype: torch.dtype) -> Iterator[Tensor]:
        assert packed.zeros is not None
        zeros = int4_table.zero_points(packed.zeros).unsqueeze(1)
        exact = dtype if self.by_row or self.spec.scale_dtype == dtype else torch.float32
        scales = None if self.by_row else int4_table.group_scales(packed, self.spec, self.group_size)[:, None].to(exact)
        height = min(round_up(height, self.block), self.rows)
        scratch = packed.codes.new_empty(height * self.columns, dtype=exact)
        for start in range(0, self.rows, height):
            part = slice(start, start + height)
            steps = _nibbles(packed.codes[part], self.block, self.run).view(torch.int8)
            steps = steps.view(len(zeros), self.group_size, -1).sub_(zeros[..., part])
            tile = scratch[: steps.numel()].view(steps.shape).copy_(steps)
            yield (tile if scales is None else tile.mul_(scales[..., part])).flatten(0, 1).to(dtype)


def _nibbles(codes: Tensor, block: int, run: int) -> Tensor:
    """Whole blocks of aten's packed `[N, K / 2]` as uint8 `[K, N]`."""
    rows, columns = len(codes), 2 * codes.shape[1]
    codes = codes.view(-1, columns, block // 2)
    if run == 1:
        wide = codes.short()
        halves = wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).unsqueeze(0)
    else:
        halves = codes.new_empty(2, *codes.shape)
        torch.bitwise_and(codes, 15, out=halves[0])
        torch.bitwise_right_shift(codes, 4, out=halves[1])
    # Transposing is paid by the element, so the bytes move as the widest element there is.
    return halves.view(torch.complex128).permute(2, 1, 0, 3).contiguous().view(torch.uint8).view(columns, rows)


@cache
def int4_blocks() -> tuple[int, int] | None:
    """The block height and run that aten packs with in this process, found by trying it. None if they are unknown."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (256, 32), generator=generator, dtype=torch.int32, device="cpu")
    packed = compat.convert_weight_to_int4pack_for_cpu(codes, 1)
    for block in (16, 32, 64, 128):
        for run in (1, block // 2) if block > 16 else (1,):
            if torch.equal(_nibbles(packed, block, run).T.int(), codes):
                return block, run
    return None


class Rows(Layout):
    """Codes row by row, which is what aten's int8 matmul reads. fp4 has two a byte: column j, and j + columns / 2."""

    few_rows = 24
    few_rows_bf16 = 8

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        scheme = spec.scheme
        self.has_matmul = scheme.element == "int8" and scheme.symmetric and self.by_row
        self.rows = spec.out_features
        # aten's int8 matmul loads 16 aligned columns at a time, and checks nothing.
        self.columns = round_up(spec.in_features, 16 if self.by_row else scheme.group_size or 1)
        if self.has_matmul:
            # It also takes its scales in bfloat16, four at a time. It gets ones, so that ours are not rounded.
            self.ones = torch.ones(round_up(self.rows, 4), dtype=torch.bfloat16, device="cpu")[: self.rows]

    def pack(self, weight: Weight) -> Packed:
        packed = pack_bytes(weight, self.rows, self.columns)
        if weight.scheme.bits == 8:
            return packed
        low, high = packed.codes.chunk(2, 1)
        return packed._replace(codes=low | high << 4)

    def unpack(self, packed: Packed) -> Weight:
        if self.spec.scheme.bits == 4:
            packed = packed._replace(codes=torch.cat([packed.codes, packed.codes >> 4], 1).bitwise_and_(15))
        return unpack_bytes(packed, self.spec.with_rows(len(packed.codes)))

    def pick(self, packed: Packed, ids: Tensor) -> Weight:
        return self.unpack(packed.rows(ids))

    def matmul(self, x: Tensor, packed: Packed) -> Tensor:
        return compat.weight_int8pack_mm(x, packed.codes, self.ones)

    def tiles(self, packed: Packed, height: int, dtype: torch.dtype) -> Iterator[Tensor]:
        assert packed.scales is not None
        scales = None if self.by_row else packed.scales.float().unsqueeze(2)
        zeros = None if packed.zeros is None else packed.zeros.unsqueeze(2) - 128.0
        # bfloat16 holds an integer code less its zero point. From float16, aten gets there fastest through float32.
        exact = dtype if self.by_row and self.spec.scheme.is_integer else torch.float32
        scratch = packed.codes.new_empty(min(height, self.rows), self.columns, dtype=exact)
        for start in range(0, self.rows, height):
            part = slice(start, start + height)
            codes = packed.codes[part]
            tile = decode(codes, self.spec.scheme.element, scratch[: len(codes)])
            groups = tile.view(len(tile), packed.scales.shape[1], -1)
            if zeros is not None:
                groups.sub_(zeros[part])
            if scales is not None:
                groups.mul_(scales[part])
            yield tile.to(dtype).T


class Table(Layout):
    """Codes that index a table of 16 values, row by row. One lookup turns a byte into two neighbouring weights."""

    few_rows = Rows.few_rows
    few_rows_bf16 = Rows.few_rows_bf16

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.by_row = False
        self.rows, self.columns = spec.out_features, spec.in_features
        self.group_size = min(spec.scheme.group_size or spec.in_features, spec.in_features)

    def pack(self, weight: Weight) -> Packed:
        return pack_row_major(weight)

    def unpack(self, packed: Packed) -> Weight:
        return unpack_row_major(packed, self.spec)

    def pick(self, packed: Packed, ids: Tensor) -> Weight:
        return self.unpack(packed.rows(ids))

    def tiles(self, packed: Packed, height: int, dtype: torch.dtype) -> Iterator[Tensor]:
        assert packed.scales is not None
        pairs, whole = _byte_values(self.spec.scheme.element), self.columns // self.group_size
        scratch = pairs.new_empty(min(height, self.rows) * packed.codes.shape[1])
        for start in range(0, self.rows, height):
            part = slice(start, start + height)
            codes, scales = packed.codes[part], packed.scales[part]
            tile = torch.index_select(pairs, 0, codes.flatten().int(), out=scratch[: codes.numel()])
            tile = tile.view(torch.float32).view(len(codes), -1)[:, : self.columns]
            if packed.zeros is not None:  # the row scales, over e4m3 scales
                scales = decode(scales.view(torch.int8), "fp8", tile.new_empty(scales.shape))
                scales.mul_(GAINS["fp8"]).mul_(packed.zeros[part])
            scales = scales.float()
            tile[:, : whole * self.group_size].unflatten(1, (whole, -1)).mul_(scales[:, :whole, None])
            if whole < scales.shape[1]:
                tile[:, whole * self.group_size :].mul_(scales[:, whole:])
            yield tile.to(dtype).T


@cache
def _byte_values(element: ElementName) -> Tensor:
    """For each byte, the float32 values of its two codes as one 8-byte element."""
    both = torch.arange(256, device="cpu").unsqueeze(1) >> torch.tensor([0, 4], device="cpu") & 15
    return ELEMENTS[element].decode(both, torch.float32).view(torch.int64).squeeze(1)


def decode(codes: Tensor, element: str, out: Tensor) -> Tensor:
    """Fill `out` with the values of codes in the `Rows` layout, divided by their element's gain.

    aten converts fp8 one number at a time. Moving the bits into a float16 is ten times faster, and right but for a
    power of two. Widening an int8 spreads its sign to the top bit, and the mask clears the copies in between.
    """
    if element == "int8":
        return out.copy_(codes)
    if element == "fp8":
        return out.copy_(codes.short().mul_(1 << 7).bitwise_and_(~0x4000).view(torch.float16))
    top = torch.cat([codes << 4, codes], 1).short()
    return out.copy_(top.mul_(1 << 5).bitwise_and_(~0x71FF).view(torch.float16))


@cache
def layout_of(key: str) -> Layout:
    """The layout for a `Spec.key`, which is quicker to hash than the spec."""
    spec = Spec.from_key(key)
    layouts: dict[str, type[Layout]] = {"int4": Int4, "int8": Rows, "fp8": Rows, "fp4": Rows}
    return layouts.get(spec.scheme.element, Table)(spec)
