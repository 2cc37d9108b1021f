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
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.drafters.model_drafter import ModelDrafter, run_drafts
from aoquant.engine.pages import PagePool
from aoquant.engine.paths import PagedRunner
from aoquant.engine.request import Request
from aoquant.engine.sampler import Sampler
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

    def observe(self, batch: Batch) -> None:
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

    def draft(self, chunks: Sequence[Chunk], sampler: Sampler) -> list[list[int]]:
        self._flush_leavers()
        self._num_pages = max(self._num_pages, self._pool.size)
        shadows = [self._shadows[chunk.request] for chunk in chunks]
        if sum(shadow.end - shadow.start for shadow in shadows) > MAX_TOKENS:
            self._flush(shadows)
        pairs = zip(shadows, chunks, strict=True)
        own = [Chunk(shadow.request, shadow.start, chunk.start - shadow.start, True) for shadow, chunk in pairs]
        parts = [shadow.take(chunk.end, chunk.end) for shadow, chunk in zip(shadows, own, strict=True)]
        logits = self._forward(own, parts, all(chunk.count == 1 for chunk in own))

        def next_batch(index: int, rows: int) -> Batch:
            hidden, end = self._runner.final_hidden(), 0
            if index:
                self._hidden[:rows] = hidden[:rows]
            else:
                lasts = [hidden[(end := end + chunk.count) - 1] for chunk in own[:rows]]
                torch.stack(lasts, out=self._hidden[:rows])
            return Batch([Chunk(each.request, each.end + index, 1, True) for each in own[:rows]], True, self._num_pages)

        return run_drafts(self._runner, sampler, chunks, logits, next_batch)

    def trim(self) -> None:
        self._flush_leavers()
        self._flush(list(self._shadows.values()))
        self._shadows, self._num_pages = {}, min(self._pool.size, self._pool.retain)
        self._runner.shrink(self._num_pages)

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

    def _forward(self, chunks: list[Chunk], hidden: list[Tensor], decoding: bool) -> Tensor:
        torch.cat(hidden, out=self._hidden[: sum(chunk.count for chunk in chunks)])
        return self._runner.forward(Batch(chunks, decoding, self._num_pages), None)
