"""How many drafts are worth verifying: the tokens that a round is expected to give, against what it costs.

Costs are estimates, and not timings. The choice changes the order of a step's sums, so it must be the same in every
run and on every rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from aoquant.engine.batch import MAX_VERIFIED

_MEMORY = 0.95  # what a trial counts for after the next one


class Costs(NamedTuple):
    """In plain steps of one request."""

    row: float  # of each further token in a step
    round: float = 0.0  # of having drafts at all: a GPU waits for the host, and a CPU leaves its kernels for one row
    draft: float = 0.0  # of the drafter's step, which makes one draft for every request


class Odds:
    """The chance that a draft is right if those before it are, from the recent ones."""

    __slots__ = ("_trials", "chance")

    def __init__(self, prior: float, trials: float = 3) -> None:
        self.chance, self._trials = prior, trials

    def add(self, hit: bool) -> None:
        self._trials = self._trials * _MEMORY + 1
        self.chance += (hit - self.chance) / self._trials


def choose(chances: Sequence[Sequence[float]], costs: Costs | None) -> list[int]:
    """How many drafts of each request give the most tokens for the time, or with no `costs` all that fit in a step.

    `chances` has, for each request's drafts in turn, the chance that it and all before it are accepted.
    """
    size = len(chances)
    ranked = sorted([(-chance, depth, row) for row, own in enumerate(chances) for depth, chance in enumerate(own, 1)])
    del ranked[max(MAX_VERIFIED - size, 0) :]
    if costs:
        tokens, time = float(size), 1 + costs.row * (size - 1)
        best, kept, deepest = tokens / time, 0, 0
        for count, (negated, depth, _) in enumerate(ranked, 1):
            tokens, deepest = tokens - negated, max(deepest, depth)
            rate = tokens / (time + costs.round + costs.row * count + costs.draft * deepest)
            if rate > best:
                best, kept = rate, count
        del ranked[kept:]
    counts = [0] * size
    for _, _, row in ranked:
        counts[row] += 1
    return counts
