"""What the drafters that run a model have in common: their odds, and their loop of one step for each draft."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from aoquant.engine.batch import Batch, Chunk, Runner
from aoquant.engine.request import Request
from aoquant.engine.sampler import Sampled, Sampler
from aoquant.engine.speculation.policy import Costs, Odds
from aoquant.engine.speculation.speculator import Drafter

_PRIOR, _PRIOR_TRIALS = 0.7, 2  # few, since each trial costs a round
_PROBE_SHARE = 0.01  # of the time, for finding out whether drafts that did not pay have got better


class _Record(Odds):
    """A request's odds, and what it had been through when they were last brought up to date."""

    __slots__ = ("accepted", "drafted", "length")

    def __init__(self, request: Request) -> None:
        super().__init__(_PRIOR, _PRIOR_TRIALS)
        self.drafted, self.accepted, self.length = request.drafted, request.accepted, len(request.tokens)


class ModelDrafter(Drafter):
    """`backlog` is the cost of reading, at the next draft, one token that was made without drafts."""

    def __init__(self, costs: Costs, backlog: float) -> None:
        probe = 2 * costs.draft + costs.round + costs.row  # with one more step of the drafter's, to catch up
        self._probe_after = probe / (_PROBE_SHARE - backlog) if backlog < _PROBE_SHARE else float("inf")
        self._records: WeakKeyDictionary[Request, _Record] = WeakKeyDictionary()

    def chances(self, request: Request, count: int, pending: bool) -> list[float]:
        if (record := self._records.get(request)) is None:
            record = self._records[request] = _Record(request)
        if drafted := request.drafted - record.drafted:
            hits = request.accepted - record.accepted
            for index in range(min(hits + 1, drafted)):
                record.add(index < hits)
            record.drafted, record.accepted, record.length = request.drafted, request.accepted, len(request.tokens)
        if not request.drafted or len(request.tokens) + pending - record.length >= self._probe_after:
            return [1.0] + [0.0] * (count - 1)  # so that one is tried
        return [record.chance**depth for depth in range(1, count + 1)]


def run_drafts(
    runner: Runner,
    sampler: Sampler,
    chunks: Sequence[Chunk],
    first: tuple[Sampled, Sequence[int]],
    next_batch: Callable[[int, int], Batch],
) -> list[list[int]]:
    """The drafts for chunks, the widest first, given the `first` draft of each and its row.

    `sampler` is a fork of the one that will verify them, so where the two models agree they draw the same tokens.
    `next_batch(index, count)` gives the step that reads draft `index` of the first so many, still without its ids.
    """
    requests, steps = [chunk.request for chunk in chunks], [first]
    for index in range(1, chunks[0].count - 1):
        (last, rows), count = steps[-1], sum(chunk.count - 1 > index for chunk in chunks)
        batch = next_batch(index - 1, count)
        for row, chunk in zip(rows, batch.chunks, strict=False):
            if runner.runs_ahead:
                chunk.source = row
            else:
                chunk.drafts = [int(last.tokens[row])]
        steps.append((sampler(runner.forward(batch, last.tokens), requests[:count], ahead=index), range(count)))
    drafts: list[list[int]] = [[] for _ in chunks]
    for sampled, rows in steps:
        tokens = sampled.tolist()
        for own, row in zip(drafts, rows, strict=False):
            own.append(max(tokens[row], 0))
    return drafts
