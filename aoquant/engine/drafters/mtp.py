"""The MTP drafter: the checkpoint's own multi-token prediction layer, on a second runner of the model's kind.

    the model's final hidden state at i ─┐
                                         ├─▶ entry i of the MTP layer ─▶ its hidden state ─▶ head ─▶ token i + 2
    the embedding of token i + 1 ────────┘

A further draft feeds the layer its own hidden state and its own token. The layer has a KV cache of its own, under the
model's page numbers, so a cached prefix brings its entries along. Hidden states wait until drafts are wanted, or until
another request might share their pages, so that a step without drafts does not run the layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.drafters.model_drafter import ModelDrafter, run_drafts
from aoquant.engine.pages import PagePool
from aoquant.engine.paths import PagedRunner
from aoquant.engine.request import Request
from aoquant.engine.sampler import Sampled, Sampler
from aoquant.engine.speculation.policy import Costs

MAX_TOKENS, MAX_SEQS = 512, 64  # in one step of the layer
_MAX_WAITING = 64  # hidden states of one request


class MtpRunner(NamedTuple):
    runner: PagedRunner
    hidden: Tensor  # [MAX_TOKENS, hidden_size]: what its steps read beside their tokens


class _Shadow:
    """A request as the layer sees it, whose token i is the real one's token i + 1, with the waiting hidden states."""

    def __init__(self, real: Request, start: int) -> None:
        self.real, self.request = real, Request([], 0, real.sampling)
        self.request.pages, self.request.long_rope = real.pages, real.long_rope
        self.start, self.end = start, start  # of the positions that `_parts` has
        self._parts: list[Tensor] = []

    @property
    def has_left(self) -> bool:
        return self.real.pages is not self.request.pages

    def add(self, start: int, hidden: Tensor) -> None:
        if start < self.end:  # those of rejected drafts
            self._parts = [self._joined()[: start - self.start]]
        self._parts.append(hidden)
        self.end = start + len(hidden)

    def since(self, start: int) -> Tensor:
        return self._joined()[start - self.start :]

    def take(self, end: int, keep_from: int) -> Tensor:
        """The hidden states from `start` up to a position, after which only those from another still wait."""
        self.request.tokens += self.real.tokens[len(self.request.tokens) + 1 :]
        hidden, start = self._joined(), self.start
        self.start = max(start, min(keep_from, self.end))
        self._parts = [hidden[self.start - start :]]
        return hidden[: end - start]

    def _joined(self) -> Tensor:
        parts = [part for part in self._parts if len(part)] or self._parts
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class MtpDrafter(ModelDrafter):
    def __init__(self, target: PagedRunner, pool: PagePool, own: MtpRunner, costs: Costs) -> None:
        super().__init__(costs, 0)
        self._target, self._pool, self._runner, self._hidden = target, pool, own.runner, own.hidden
        self._shadows: dict[Request, _Shadow] = {}
        self._num_pages = 0
        # While the layer's last step is a `look_ahead`: its drafts, and the row of each of its entries
        self._ahead: tuple[Sampled, dict[tuple[_Shadow, int], int]] | None = None

    def observe(self, batch: Batch) -> None:
        self._ahead = None
        self._flush_leavers()
        hidden, row = self._target.final_hidden()[: sum(chunk.count for chunk in batch.chunks)].clone(), 0
        self._num_pages, is_due = max(self._num_pages, batch.num_pages), not batch.decoding
        for chunk in batch.chunks:
            if (shadow := self._shadows.get(chunk.request)) is None:
                shadow = self._shadows[chunk.request] = _Shadow(chunk.request, chunk.start)
            shadow.add(chunk.start, hidden[row : row + chunk.count])
            row, is_due = row + chunk.count, is_due or shadow.end - shadow.start >= _MAX_WAITING
        if is_due:
            self._flush(list(self._shadows.values()))

    def look_ahead(self, chunks: Sequence[Chunk], sampled: Sampled, sampler: Sampler) -> None:
        """Make the next first draft for every number of accepted ones, from the tokens on the device."""
        if not self._runner.runs_ahead:
            return
        sources = accumulate((chunk.count for chunk in chunks), initial=0)
        chosen = [(chunk, source) for chunk, source in zip(chunks, sources, strict=False) if chunk.drafts]
        rows: dict[tuple[_Shadow, int], int] = {}
        own, parts = [], []
        for chunk, source in chosen:
            shadow = self._shadows[chunk.request]
            own.append(Chunk(shadow.request, chunk.start, chunk.count, True, source, num_logits=chunk.count))
            parts.append(shadow.since(chunk.start))
            for position in range(chunk.start, chunk.end):
                rows[shadow, position] = len(rows)
        logits, verified = self._forward(own, parts, True, sampled.tokens), [chunk for chunk, _ in chosen]
        sampler = sampler.fork([chunk.request for chunk in verified], "look-ahead")
        self._ahead = sampler.verify(logits, verified, ahead=1), rows

    def draft(self, chunks: Sequence[Chunk], sampler: Sampler) -> list[list[int]]:
        self._flush_leavers()
        self._num_pages = max(self._num_pages, self._pool.size)
        requests = [chunk.request for chunk in chunks]
        shadows, ends = [self._shadows[request] for request in requests], [chunk.start for chunk in chunks]
        sampler = sampler.fork(requests, "drafts")
        lasts = [(shadow, end - 1) for shadow, end in zip(shadows, ends, strict=True)]
        if self._ahead and all(last in self._ahead[1] for last in lasts):
            first = self._ahead[0], (rows := [self._ahead[1][last] for last in lasts])
            for shadow, end in zip(shadows, ends, strict=True):
                shadow.take(end, end)
        else:
            logits, rows = self._catch_up(shadows, ends)
            first = sampler(logits, requests), list(range(len(chunks)))
        self._ahead = None

        def next_batch(index: int, count: int) -> Batch:
            hidden = self._runner.final_hidden()
            parts = [hidden[:count]] if index else [hidden[row : row + 1] for row in rows[:count]]
            torch.cat(parts, out=self._hidden[:count])
            own = [Chunk(shadow.request, end + index, 1, True) for shadow, end in zip(shadows, ends, strict=True)]
            return Batch(own[:count], True, self._num_pages)

        return run_drafts(self._runner, sampler, chunks, first, next_batch)

    def trim(self) -> None:
        self._flush_leavers()
        self._flush(list(self._shadows.values()))
        self._shadows, self._num_pages = {}, min(self._pool.size, self._pool.retain)
        self._runner.shrink(self._num_pages)

    def _catch_up(self, shadows: list[_Shadow], ends: list[int]) -> tuple[Tensor, list[int]]:
        """Write the waiting entries up to these positions, and give the logits and the rows of the last ones."""
        if sum(shadow.end - shadow.start for shadow in shadows) > MAX_TOKENS:
            self._flush(shadows)
        pairs = list(zip(shadows, ends, strict=True))
        chunks = [Chunk(shadow.request, shadow.start, end - shadow.start, True) for shadow, end in pairs]
        parts = [shadow.take(end, end) for shadow, end in pairs]
        logits = self._forward(chunks, parts, all(chunk.count == 1 for chunk in chunks))
        return logits, [end - 1 for end in accumulate(chunk.count for chunk in chunks)]

    def _flush_leavers(self) -> None:
        """Their pages may have new owners, whose entries must be written after these."""
        for shadow in [shadow for shadow in self._shadows.values() if shadow.has_left]:
            del self._shadows[shadow.real]
            self._flush([shadow])

    def _flush(self, shadows: list[_Shadow]) -> None:
        """Write every waiting entry. The last ones go on waiting, as a draft starts there or their token is unknown."""
        chunks: list[Chunk] = []
        parts: list[Tensor] = []
        for shadow in shadows:
            start = shadow.start
            hidden = shadow.take(shadow.end, len(shadow.real.tokens) - 2)
            for part in hidden.split(MAX_TOKENS) if len(hidden) else ():
                if len(chunks) == MAX_SEQS or sum(chunk.count for chunk in chunks) + len(part) > MAX_TOKENS:
                    self._forward(chunks, parts, False)
                    chunks, parts = [], []
                unknown = min(max(start + len(part) - len(shadow.request.tokens), 0), len(part))
                chunks.append(Chunk(shadow.request, start, len(part), False, drafts=[0] * unknown))
                parts.append(part)
                start += len(part)
        if chunks:
            self._forward(chunks, parts, False)

    def _forward(self, chunks: list[Chunk], hidden: list[Tensor], decoding: bool, ids: Tensor | None = None) -> Tensor:
        self._ahead = None
        torch.cat(hidden, out=self._hidden[: sum(chunk.count for chunk in chunks)])
        return self._runner.forward(Batch(chunks, decoding, self._num_pages), ids)
