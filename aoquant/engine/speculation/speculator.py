"""The speculator, which adds drafts to an engine's decode steps, and the rule that accepts them.

    tokens      … a b            the step reads    b  c  d  e
    drafts            c d e      and samples       c  d  x  ·     so c and d are accepted, and x comes with them

Each row is sampled as plain decoding would sample its position, with that position's own noise. A draft is accepted
only if it is that very token. So whatever the drafter does, the tokens are those of plain decoding.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from aoquant.engine.batch import MAX_VERIFIED, Batch, Chunk
from aoquant.engine.request import Request
from aoquant.engine.sampler import Sampled, Sampler
from aoquant.engine.scheduler import Scheduler
from aoquant.engine.speculation import policy
from aoquant.engine.speculation.options import Speculation
from aoquant.utils.wording import one_line


class Drafter:
    """A source of drafts. It cannot change an answer, only how soon it comes."""

    def chances(self, request: Request, count: int, pending: bool) -> list[float]:
        """For up to `count` drafts, the chance that each and all before it are accepted.

        They follow `request.tokens`, and if `pending` one more token that is not known yet.
        """
        return []

    def draft(self, chunks: Sequence[Chunk], sampler: Sampler) -> list[list[int]]:
        """`count - 1` drafts for each of these widened chunks, the widest of which come first."""
        raise NotImplementedError

    def observe(self, batch: Batch) -> None:
        """Take note of a step that has just been queued."""

    def look_ahead(self, chunks: Sequence[Chunk], sampled: Sampled, sampler: Sampler) -> None:
        """Give the device work for the time in which the host reads the tokens of a step with drafts."""

    def trim(self) -> None:
        """Free what only the requests so far needed, which have all left or are about to."""


@dataclass
class Outcome:
    """What speculation did for one call."""

    drafter: str
    tokens: int = 0  # new ones, of all rows
    drafted: int = 0
    accepted: int = 0
    reason: str | None = None  # why it could not run, or stopped

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / (self.tokens - self.accepted) if self.tokens else 1.0

    def count(self, request: Request) -> None:
        self.tokens += len(request.tokens) - request.prompt_length
        self.drafted += request.drafted
        self.accepted += request.accepted

    def stop(self, reason: str) -> None:
        self.reason = reason
        warnings.warn(f"decoding goes on without drafts, since {reason}.", stacklevel=2)

    def __str__(self) -> str:
        figures = f"{self.tokens_per_step:.2f} tokens a step, {self.accepted} of {self.drafted} drafts accepted"
        parts = [figures] * bool(self.drafted or not self.reason) + [f"off, since {self.reason}"] * bool(self.reason)
        return f"{self.drafter}: {', then '.join(parts)}"


def accepted(drafts: Sequence[int], sampled: list[int]) -> list[int]:
    """A chunk's new tokens: those that were sampled, up to the first that differs from its draft."""
    for index, draft in enumerate(drafts):
        if sampled[index] != draft:
            return sampled[: index + 1]
    return sampled


class Speculator:
    """A drafter that fails is dropped, and `outcome.reason` says so."""

    def __init__(
        self, drafter: Drafter, wanted: Speculation, costs: policy.Costs, scheduler: Scheduler, outcome: Outcome
    ) -> None:
        self.outcome, self._drafter, self._scheduler = outcome, drafter, scheduler
        self._max_drafts, self._costs = wanted.max_drafts, None if wanted.constant else costs

    def is_worth_waiting(self, requests: Sequence[Request]) -> bool:
        """Whether to read these requests' pending tokens before the next step, which can then have drafts."""
        return (self._costs is None and not self.outcome.reason) or any(self._counts(requests, True))

    def add_drafts(self, batch: Batch, sampler: Sampler) -> Batch:
        """Widen a decode step whose tokens the host knows."""
        scheduler, counts = self._scheduler, self._counts([chunk.request for chunk in batch.chunks], False)
        pairs = zip(batch.chunks, counts, strict=False)
        chunks = [chunk for chunk, count in pairs if count and chunk.wants_logits and scheduler.widen(chunk, count)]
        if not chunks:
            return batch
        chunks.sort(key=lambda chunk: -chunk.count)
        try:
            drafts = self._drafter.draft(chunks, sampler)
        except Exception as error:
            self._drop(error)
            drafts = [[0] * (chunk.count - 1) for chunk in chunks]
        for chunk, own in zip(chunks, drafts, strict=True):
            chunk.drafts = own
        return scheduler.batch(batch.chunks, True)

    def observe(self, batch: Batch, verified: Sampled | None, sampler: Sampler) -> None:
        """Take note of a step that has just been queued, and of its tokens if it has drafts."""
        try:
            self._drafter.observe(batch)
            if verified:
                self._drafter.look_ahead([chunk for chunk in batch.chunks if chunk.wants_logits], verified, sampler)
        except Exception as error:
            self._drop(error)

    def trim(self) -> None:
        try:
            self._drafter.trim()
        except Exception as error:
            self._drop(error)

    def stop(self, reason: str) -> None:
        if not self.outcome.reason:
            self._drafter = Drafter()
            self.outcome.stop(reason)

    def _drop(self, error: Exception) -> None:
        self.stop(f"the drafter failed ({one_line(error)})")

    def _counts(self, requests: Sequence[Request], pending: bool) -> list[int]:
        if self.outcome.reason or len(requests) >= MAX_VERIFIED:
            return []
        chances = []
        for request in requests:
            most = min(self._max_drafts, self._scheduler.most_drafts(request) - pending)
            chances.append(self._drafter.chances(request, most, pending) if most > 0 else [])
        return policy.choose(chances, self._costs) if any(chances) else []
