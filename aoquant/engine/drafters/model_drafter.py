"""What the drafters that run a model have in common: their odds, and their loop of one step for each draft."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from aoquant.engine.batch import Batch, Chunk, Runner
from aoquant.engine.request import Request
from aoquant.engine.sampler import Sampler
from aoquant.engine.speculation.policy import Costs, Odds
from aoquant.engine.speculation.speculator import Drafter

_PRIOR = 0.75
_PROBE_SHARE = 0.01  # of the time, for finding out whether drafts that did not pay have got better


class _Record(Odds):
    """A request's odds, and what it had been through when they were last brought up to date."""

    __slots__ = ("accepted", "drafted", "length")

    def __init__(self, request: Request) -> None:
        super().__init__(_PRIOR)
        self.drafted, self.accepted, self.length = request.drafted, request.accepted, len(request.tokens)


class ModelDrafter(Drafter):
    """`backlog` is the cost of reading, at the next draft, one token that was made without drafts."""

    def __init__(self, costs: Costs, backlog: float) -> None:
        probe = costs.draft + costs.round + costs.row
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
        is_probe = len(request.tokens) + pending - record.length >= self._probe_after  # so its first draft is made
        return [record.chance ** (depth - is_probe) for depth in range(1, count + 1)]


def run_drafts(
    runner: Runner,
    sampler: Sampler,
    chunks: Sequence[Chunk],
    logits: Tensor,
    next_batch: Callable[[int, int], Batch],
) -> list[list[int]]:
    """The drafts for chunks, the widest first, from the logits of the first draft of each.

    They are sampled with the noise that will verify them, so where the two models agree they draw the same tokens.
    `next_batch(index, rows)` gives the step that reads draft `index` of the first so many, still without its ids.
    """
    requests = [chunk.request for chunk in chunks]
    sampler = sampler.fork(requests)
    steps = [sampler(logits, requests)]
    for index in range(1, chunks[0].count - 1):
        rows = sum(chunk.count - 1 > index for chunk in chunks)
        batch, known = next_batch(index - 1, rows), None if runner.runs_ahead else steps[-1].tokens.tolist()
        for row, chunk in enumerate(batch.chunks):
            if known is None:
                chunk.source = row
            else:
                chunk.drafts = [known[row]]
        steps.append(sampler(runner.forward(batch, steps[-1].tokens), requests[:rows], ahead=index))
    columns = [step.tolist() for step in steps]
    return [[max(column[row], 0) for column in columns[: chunk.count - 1]] for row, chunk in enumerate(chunks)]
