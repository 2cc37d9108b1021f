"""One rank's shard of a parameter, read a strip of rows at a time so that the whole matrix is never in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor

from aoquant.checkpoint.load.sources import Block, Device, Region, Source, Strip, check_finite, check_stored
from aoquant.core import lossless
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.parallel.cuts import Cut, Orders

Part = TypeVar("Part", Tensor, Weight)
_TINY = 2.0**-14  # below about this, int4's rounding asks whether the whole matrix is as small


class ShardReader:
    def __init__(self, source: Source, cut: Cut, orders: Orders, device: Device) -> None:
        self.target, self.cut, self.orders, self.device = source.target, cut, orders, device
        self.region, self.packed = source.regions(device), source.quantized
        self.rows, self.columns = map(range, self.target.matrix_shape[-2:])

    def weights(
        self, scheme: Scheme | None, requantizing: Callable[[Scheme], None] = lambda scheme: None
    ) -> Iterator[Weight]:
        """The matrix's shard, or each local expert's. A float source is rounded to `scheme` as the whole would be.

        So is an 8-bit one if the scheme has 4 bits, and `requantizing` is told of it.
        """
        if self.packed and scheme:
            self.region = partial(self._requantizable, self.region, scheme, requantizing)
        for expert in self.cut.experts or [0]:
            group_size = (scheme.group_size or len(self.columns)) if scheme else 1
            convert = partial(self._rounded, scheme, cache(partial(self._amax, expert)))
            yield self._weight(expert, convert, group_size)

    def _requantizable(
        self, region: Region, scheme: Scheme, told: Callable[[Scheme], None], expert: int, rows: range, columns: range
    ) -> Iterator[Strip]:
        """A region with 8-bit blocks as floats, cut to the columns that were asked for, where new groups start."""
        for row, column, block in region(expert, rows, columns):
            if lossless.is_requantized(block, scheme):
                told(block.scheme)
                yield row, columns.start, self._float(block)[:, columns.start - column : columns.stop - column]
            else:
                yield row, column, block

    def floats(self) -> Tensor:
        """The parameter's shard, dequantized if need be."""
        shape = [len(self.rows), len(self.columns)]
        shape[self.cut.axis == "columns"] = self.cut.width
        experts, transposed = self.cut.experts, self.target.transposed
        out = torch.empty(
            len(experts or [0]), *(shape[::-1] if transposed else shape), dtype=self.target.dtype, device=self.device
        )
        for matrix, expert in zip(out.mT if transposed else out, experts or [0], strict=True):
            for rows, part in self._parts(expert, self._float, 1):
                matrix[rows] = part
        return check_stored(out if experts else out[0], self.target.name)

    def _weight(self, expert: int, convert: Callable[[Block], Weight], group_size: int) -> Weight:
        positions, parts = zip(*self._parts(expert, convert, group_size), strict=True)
        weight, rows = lossless.join(parts), torch.cat(positions)
        del parts
        return weight if (rows.diff() > 0).all() else weight.rows(rows.argsort().to(self.device))

    def _parts(self, expert: int, convert: Callable[[Block], Part], group_size: int) -> Iterator[tuple[Tensor, Part]]:
        """The shard, some rows at a time, with their row indices in it."""
        done = 0
        for wanted in self.cut.indices(self.orders, expert):
            start, stop = int(wanted.min()), int(wanted.max()) + 1
            if self.cut.axis == "columns":
                groups = range(start // group_size * group_size, min(stop + -stop % group_size, len(self.columns)))
                for row, column, block in self.region(expert, self.rows, groups):
                    part, index = convert(block), (wanted - column).to(self.device)
                    kept = part.columns(index) if isinstance(part, Weight) else part[:, index]
                    yield torch.arange(row, row + _num_rows(part)), kept
                continue
            for row, _, block in self.region(expert, range(start, stop), self.columns):
                positions = ((wanted >= row) & (wanted < row + _num_rows(block))).nonzero().flatten()
                if len(positions):
                    index = (wanted[positions] - row).to(self.device)
                    yield done + positions, convert(block.rows(index) if isinstance(block, Weight) else block[index])
            done += len(wanted)

    def _float(self, block: Block) -> Tensor:
        return block.dequantize(self.target.dtype) if isinstance(block, Weight) else block

    def _rounded(self, scheme: Scheme | None, amax: Callable[[], Tensor], block: Block) -> Weight:
        if isinstance(block, Weight):
            return lossless.as_asked(block, scheme, self.target.name)
        if scheme is None:
            raise lossless.Unfit(lossless.SOME_FLOAT)
        if check_finite(block, self.target.name) >= _TINY and not (scheme.per_tensor or scheme.has_tensor_scale):
            return round_to_nearest(block, scheme)
        # All that rounding takes from other rows is their largest value, so one row stands for them.
        return round_to_nearest(torch.cat([block, amax().expand(1, block.shape[1])]), scheme).rows(slice(-1))

    def _amax(self, expert: int) -> Tensor:
        strips = self.region(expert, self.rows, self.columns)
        return torch.stack([check_finite(self._float(block), self.target.name) for *_, block in strips]).amax()


def _num_rows(block: Block) -> int:
    return block.out_features if isinstance(block, Weight) else len(block)
