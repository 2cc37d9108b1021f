"""Grammars' masks, which a thread works out while the device runs the forward pass.

A mask needs the request's last token, and only the head and the sampler need the mask:

    device   ── step n ──┬── forward of n + 1 ─────────────┬─ head, mask, sample ─┬── forward of n + 2 ──
    host                 └─ read token n ─ masks ─ queue the rest of n + 1, and the forward of n + 2

Requests with no grammar wait for masks only as long as the host has time to spare. A row whose mask is later than that
is held: its hidden state goes through the head with a later step's, and until then its request is not scheduled.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from aoquant.engine.batch import Chunk, PendingFn
from aoquant.engine.bitmasks import Bitmasks
from aoquant.engine.request import NOT_FINITE, Bitmask, Matcher, Request
from aoquant.kernels.cuda.sampling.sample import upload

_MARGIN = 1.5e-3  # seconds of the host's spare time that are kept for its own work, which comes in bursts
_DECAY = 0.75  # the last wait may have kept the device idle, so not all of it counts as spare time


@dataclass(slots=True)
class _Progress:
    matcher: Matcher
    position: int  # of the request's first token that the matcher has not been given


@dataclass(slots=True)
class _Job:
    """The masks that one step asked for."""

    chunks: dict[int, Chunk]  # by the row of each one's hidden state
    masks: Future[Sequence[Bitmask | ValueError]]


class Masker:
    """Each request's grammar matcher, and the rows that are held for their masks.

    It gives pending tokens to the matchers, so after dropping one, make a new `Masker`.
    """

    def __init__(self) -> None:
        self._progress: WeakKeyDictionary[Request, _Progress] = WeakKeyDictionary()
        self._held: list[_Job] = []
        self._held_hidden: Tensor | None = None
        self._waited = 0.0

    @property
    def holds_rows(self) -> bool:
        return bool(self._held)

    def __call__(
        self, chunks: list[Chunk], hidden: Tensor, pending: PendingFn, may_hold: bool
    ) -> tuple[list[Chunk], Tensor, Bitmasks]:
        """The chunks that can be sampled now, those of earlier steps included, with their hidden states and masks.

        `hidden` has the rows of the `chunks`. Both it and the result may have more rows after those.
        """
        start, tokens = time.perf_counter(), pending()
        spare = time.perf_counter() - start + _DECAY * self._waited - _MARGIN
        unmasked, jobs = self._submit(chunks, tokens)
        ready, late = self._wait(self._held + jobs, max(spare, 0) if may_hold else None)
        if not (self._held or late):
            return chunks, hidden, Bitmasks([(row, chunk.request, mask) for row, chunk, mask in _live_rows(ready)])
        if self._held_hidden is not None:
            for job in self._held:
                job.chunks = {len(hidden) + row: chunk for row, chunk in job.chunks.items()}
            hidden = torch.cat([hidden, self._held_hidden])
        masked = _live_rows(ready)
        order = [*unmasked, *(row for row, _, _ in masked)]
        for job in late:
            rows, job.chunks = job.chunks, dict(enumerate(job.chunks.values(), len(order)))
            order += rows
        hidden = hidden.index_select(0, upload(torch.tensor(order, dtype=torch.long, device="cpu"), hidden.device))
        self._held, self._held_hidden = late, hidden if late else None
        masks = [(row, chunk.request, mask) for row, (_, chunk, mask) in enumerate(masked, len(unmasked))]
        return [*unmasked.values(), *(chunk for _, chunk, _ in masked)], hidden, Bitmasks(masks)

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "aoquant-masks")

    def _submit(self, chunks: list[Chunk], pending: Mapping[Request, int]) -> tuple[dict[int, Chunk], list[_Job]]:
        """The chunks that need no mask, by their rows, and a job for any others."""
        unmasked, masked, matchers, tokens, row = {}, {}, [], [], 0
        for chunk in chunks:
            request = chunk.request
            grammar, last = request.sampling and request.sampling.grammar, pending.get(request)
            if grammar and last != NOT_FINITE and last not in request.eos_token_ids:  # or this token is dropped
                if (own := self._progress.get(request)) is None:
                    own = self._progress[request] = _Progress(grammar.start(), request.prompt_length)
                new = request.tokens[own.position :] + ([] if last is None else [last])
                masked[row], own.position = chunk, own.position + len(new)
                matchers.append(own.matcher)
                tokens.append(new)
            else:
                unmasked[row] = chunk
            row += chunk.num_logits
        jobs = [_Job(masked, self._thread.submit(matchers[0].advance_all, matchers, tokens))] if masked else []
        return unmasked, jobs

    def _wait(self, jobs: list[_Job], seconds: float | None) -> tuple[list[_Job], list[_Job]]:
        """The jobs that are done within so many seconds, and the others. They end in the order of their coming."""
        start = time.perf_counter()
        if jobs and seconds != 0:
            with suppress(TimeoutError):
                jobs[-1].masks.exception(seconds)
        self._waited = min(time.perf_counter() - start, seconds or 0)
        done = sum(job.masks.done() for job in reversed(jobs))  # backwards, since one may end meanwhile
        return jobs[:done], jobs[done:]


def _live_rows(jobs: list[_Job]) -> list[tuple[int, Chunk, Bitmask | ValueError]]:
    found = (zip(job.chunks.items(), job.masks.result(), strict=True) for job in jobs)
    return [(row, chunk, mask) for own in found for (row, chunk), mask in own if not chunk.request.finish_reason]
