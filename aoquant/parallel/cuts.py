"""Taking one rank's slice of a parameter, whether it is float or arrives as `Weight`s."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from aoquant.weight import Weight

Orders = Sequence[Tensor | None]  # a weight's column order, or each expert's; empty if it has none


@dataclass(frozen=True)
class Cut:
    """What a rank keeps of a matrix, a stack of them, or a bias.

    An MLP's hidden units can be dealt out in any order. So each rank takes a run of the down projection's columns *as
    they are stored*, which keeps an act-order weight's groups whole, and the gate and up rows that feed them.
    """

    axis: Literal["rows", "columns"]
    runs: tuple[tuple[int, range], ...]  # for each block of a fused matrix: where it starts, and what is kept of it
    follows: str | None = None  # the weight in whose stored order the runs count
    experts: range | None = None

    @property
    def width(self) -> int:
        return sum(len(run) for _, run in self.runs)

    def kept(self, shape: Sequence[int]) -> float:
        """The share of the elements of a parameter of this shape."""
        if self.experts is None:
            return self.width / shape[self.axis == "columns"]
        return len(self.experts) / shape[0] * self.width / shape[1 + (self.axis == "columns")]

    def weights(self, matrices: Iterable[Weight], orders: Orders) -> Iterator[Weight]:
        for expert, weight in enumerate(matrices):
            if self.experts is None or expert in self.experts:
                which = self._indices(orders, expert, weight.codes.device)
                yield weight.rows(which) if self.axis == "rows" else weight.columns(which)

    def floats(self, whole: Tensor, orders: Orders) -> Tensor:
        def take(tensor: Tensor, expert: int) -> Tensor:
            return tensor.index_select(int(self.axis == "columns"), self._indices(orders, expert, whole.device))

        if self.experts is None:
            return take(whole.detach(), 0)
        return torch.stack([take(whole.detach()[expert], expert) for expert in self.experts])

    def _indices(self, orders: Orders, expert: int, device: torch.device) -> Tensor:
        order = orders[expert] if orders else None
        runs = [(start, torch.arange(run.start, run.stop, device=device)) for start, run in self.runs]
        return torch.cat([start + (run if order is None else order.to(device)[run]) for start, run in runs])
