"""`Cut`: the indices of one rank's shard of a parameter, whether it is float or arrives as `Weight`s."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from aoquant.core.weight import Weight
from aoquant.parallel import splits

Orders = Sequence[Tensor | None]  # a weight's column order, or each expert's; empty if it has none
_MAX_PADDING = 0.06  # of a rank's weights; beyond it, an all-gather in each layer is cheaper than the padding


@dataclass(frozen=True)
class Cut:
    """One rank's shard of a matrix, a stack of experts, or a bias.

    An MLP's intermediate features can be sharded in any order. So each rank takes a range of down_proj's columns *as
    they are stored*, which keeps an act-order weight's groups whole, and the gate and up rows that feed them.
    """

    axis: Literal["rows", "columns"]
    runs: tuple[tuple[int, range], ...]  # for each block of a fused matrix: where it starts, and what is kept of it
    follows: str | None = None  # the weight in whose stored order the runs count
    experts: range | None = None
    unit: int = 1  # the rows that a run counts as one: 2 where gate and up are interleaved
    transposed: bool = False  # the parameter is [..., K, N]

    @property
    def width(self) -> int:
        return self.unit * sum(len(run) for _, run in self.runs)

    def kept(self, shape: Sequence[int]) -> float:
        """The fraction of a parameter of this shape that the shard holds."""
        if self.experts is None:
            return self.width / shape[self._dim]
        return len(self.experts) / shape[0] * self.width / shape[1 + self._dim]

    def indices(self, orders: Orders, expert: int) -> list[Tensor]:
        """The rows or columns that are kept, in their new order, for each of the runs."""
        order, found = orders[expert] if orders else None, []
        for start, run in self.runs:
            units = torch.arange(run.start, run.stop) if order is None else order[run.start : run.stop].cpu().long()
            found.append(start + (units[:, None] * self.unit + torch.arange(self.unit)).flatten())
        return found

    def weights(self, matrices: Iterable[Weight], orders: Orders) -> Iterator[Weight]:
        for expert, weight in enumerate(matrices):
            if self.experts is None or expert in self.experts:
                which = torch.cat(self.indices(orders, expert)).to(weight.codes.device)
                yield weight.rows(which) if self.axis == "rows" else weight.columns(which)

    def floats(self, whole: Tensor, orders: Orders) -> Tensor:
        def take(tensor: Tensor, expert: int) -> Tensor:
            return tensor.index_select(self._dim, torch.cat(self.indices(orders, expert)).to(whole.device))

        if self.experts is None:
            return take(whole.detach(), 0)
        return torch.stack([take(whole.detach()[expert], expert) for expert in self.experts])

    @property
    def _dim(self) -> int:
        return int((self.axis == "columns") != self.transposed)


@dataclass(frozen=True, kw_only=True)
class HeadsCut(Cut):
    """The shard of o_proj: the input features that a rank's attention heads produce.

    Under act-order they are a few columns of every group, and must be padded. Where that would cost too much, the cut
    follows the stored order instead, and the ranks must all-gather their heads' outputs first.
    """

    ranges: tuple[range, ...]  # each rank's input features
    fraction: float  # of all sharded weights, the fraction that is in o_proj layers
    rank: int
    order: Tensor | None = field(default=None, compare=False)  # the stored order, once it is followed

    def settled(self, name: str, row: Weight) -> Cut:
        """The cut to make of an act-order weight, given any row of it. Every rank comes to the same kind."""

        def bits(weight: Weight) -> int:
            return weight.in_features * weight.scheme.bits + weight.scales.shape[-1] * 8 * (weight.scales.itemsize + 1)

        ranks = len(self.ranges)
        growth = max(bits(row.columns(slice(run.start, run.stop))) / len(run) for run in self.ranges)
        growth /= bits(row) / row.in_features
        if (growth - 1) * self.fraction <= _MAX_PADDING or ranks > splits.max_ranks(row.in_features):
            return self
        run = splits.split_features(row.in_features, ranks)[self.rank]
        return replace(self, runs=((0, run),), follows=name, order=row.order)
