"""The engine: continuous batching for one model.

    requests ─▶ Scheduler ─▶ Batch ─▶ Runner ─▶ logits ─▶ Sampler ─▶ tokens

On a GPU a step is queued before the tokens of the last one are read, so the device never waits for the host. A request
that meets an end token therefore runs one step too many, whose token is dropped. Only a step with drafts
must wait for the last one's tokens.
"""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from aoquant.engine import logprobs, paths
from aoquant.engine.adjustments import Adjuster
from aoquant.engine.batch import Batch, Chunk, Needs, PendingFn, Runner, needs_of, requests_of
from aoquant.engine.bitmasks import Bitmasks
from aoquant.engine.fused.runner import FusedRunner
from aoquant.engine.masker import Masker
from aoquant.engine.pages import PagePool, pages_for
from aoquant.engine.request import Request
from aoquant.engine.sampler import Sampled, Sampler
from aoquant.engine.scheduler import Scheduler
from aoquant.engine.snapshot import Snapshot
from aoquant.engine.speculation import speculator
from aoquant.utils.wording import one_line


class NoRunnerError(RuntimeError):
    """An engine that is `fused_only` cannot run its model. Its message is the reason."""


class _Queued(NamedTuple):
    chunks: list[Chunk]  # those that want logits
    sampled: Sampled
    decoding: bool
    has_drafts: bool
    scores: logprobs.Scores | None


class Engine:
    """One thread at a time enters `running()`, and there adds requests and calls `step` for as long as it is `busy`.

    Args:
        model: A causal transformers model, which the caller keeps alive.
        max_length: The most tokens in a request.
        compile: As for `Decoder`.
        max_num_seqs: The most requests in a step.
        max_batch_tokens: The most tokens in a step of a paged runner.
        max_padded_tokens: The most tokens, padding included, that another runner holds unless one request needs more.
        num_pages: The most pages of the KV cache. The default is what the requests need and the memory allows.
        cached_tokens: How many tokens' pages outlast their requests and `running()`, for prefixes that come again.
        repeatable: See `Scheduler`.
        fused_only: Take the fused runner or raise `NoRunnerError`, and hold no reference to the model.
        fp8_kv: Keep the KV cache in fp8. Unless `fused_only`, a model that no paged runner takes raises `ValueError`.
    """

    def __init__(
        self,
        model: Any,
        max_length: int,
        compile: bool | None = None,
        *,
        max_num_seqs: int = 256,
        max_batch_tokens: int = 2048,
        max_padded_tokens: int = 2**62,
        num_pages: int | None = None,
        cached_tokens: int = 0,
        repeatable: bool = False,
        fused_only: bool = False,
        fp8_kv: bool = False,
    ) -> None:
        self._model = weakref.ref(model)
        self.limits = paths.Limits(max_length, max_num_seqs, max_batch_tokens, fp8_kv)
        self._compile, self._fused_only, self._repeatable = compile, fused_only, repeatable
        self._max_padded_tokens, self._num_pages, self._retain = max_padded_tokens, num_pages, pages_for(cached_tokens)
        self.cached_tokens = cached_tokens
        self.speculator: speculator.Speculator | None = None  # see `drafters.session`
        self._changed: list[Request] = []
        self._verifying = False  # the step that is being queued has drafts
        self._runners: list[Runner] = []
        self._queued: _Queued | None = None
        self._planned = self._prepared = False
        self._plan()

    @property
    def model(self) -> Any:
        return self._model()

    @property
    def runner(self) -> Runner:
        if not self._runners:
            raise NoRunnerError(self.reason)
        return self._runners[0]

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def is_stale(self) -> bool:
        """Whether the model has changed, so that its runners must be chosen again."""
        if not self._planned or self._autocast != torch.is_autocast_enabled(self._device.type):
            return True
        if not self._snapshot.same_structure():
            return True
        # The other runners read the weights through the model, and a compilation would be dear to lose.
        return self.scheduler.pool is not None and not self._snapshot.same_versions()

    @contextmanager
    def running(self, checked: bool = False) -> Iterator[None]:
        """Get ready for the model as it is now. At the end, requests that have not finished are cancelled.

        `checked` says that the caller has just found the engine not to be stale.
        """
        # Buffers outlive the call, and one made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            if not checked and self.is_stale():
                self._plan()
            self._prepare()
            if allocator := self.scheduler.allocator:
                if self._retain and not self._snapshot.same_values():
                    allocator.forget_prefixes()
                self.fit_pool()
            try:
                yield
            finally:
                self._end()

    def warm_up(self) -> None:
        """Do now all that a later step would wait for, and on a GPU take the memory for the retained pages."""
        if allocator := self.scheduler.allocator:
            allocator.reserved = allocator.retained(allocator.pages)
        self.runner.warm_up(allocator.reserved if allocator else 0)

    def trim(self) -> None:
        """Free what the cache holds beyond its retained prefixes. No request may be running."""
        if self.speculator:
            self.speculator.trim()
        allocator = self.scheduler.allocator
        if allocator and any(pool.size > pool.retain for pool in allocator.pools):
            self._shrink()

    def fit_pool(self, share: float = 1.0) -> None:
        """Let the cache take this share of the memory that it could have now."""
        if pool := self.scheduler.pool:
            affordable = self.runner.affordable_pages()
            pool.capacity = self._num_pages or (2**62 if affordable is None else int(affordable * share))

    def add(self, request: Request) -> None:
        """Queue a request, whose ids and length the caller has checked."""
        spans, most = request.media.spans if request.media else (), self.scheduler.max_batch_tokens
        if (longest := max(map(len, spans), default=0)) > most:
            raise ValueError(f"an image's {longest} tokens must be read in one step, which holds {most}. Shrink it.")
        sampling = request.sampling
        if sampling and sampling.temperature and sampling.seed is None:
            request.sampling = replace(sampling, seed=int(torch.randint(2**63 - 1, (), device="cpu")))
        self.scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        self.scheduler.finish(request, "cancelled")

    def step(self) -> list[Request]:
        """Run a step, and give the requests that gained tokens or finished. If it raises, no request is lost."""
        last, self._queued = self._queued, None
        with self._or_next_runner():
            if last and self._must_wait_for(last):
                self._commit(last)
                last = None
            sources = {chunk.request: row for row, chunk in enumerate(last.chunks)} if last else {}
            if batch := self._schedule(sources):
                self._queue(batch, last)
            elif self._masker.holds_rows and not last:
                self._queue(Batch([], True), None)
            self._commit(last)
            if not self.runner.runs_ahead:
                self._commit(self._queued)
                self._queued = None
        return self.take_changed()

    def take_changed(self) -> list[Request]:
        """What `step` gives, also after one that raised."""
        changed = self._changed + self.scheduler.refused
        self._changed, self.scheduler.refused = [], []
        return list(dict.fromkeys(changed))

    def next_logits(self, requests: Sequence[Request]) -> Tensor:
        """The `[len(requests), vocabulary]` logits for requests with no `sampling`, which must be all that there are.

        The caller then appends a token to each. The result is valid until the next call.
        """
        parts: list[Tensor] = []
        rows: dict[Request, int] = {}
        while not all(map(rows.__contains__, requests)):
            with self._or_next_runner():
                if not (batch := self._schedule_all()):
                    continue
                logits, sampled = self.runner.forward(batch, None), batch.sampled
                if sampled == list(requests):
                    return logits
                rows.update({request: sum(map(len, parts)) + row for row, request in enumerate(sampled)})
                parts.append(logits.clone())
        return torch.cat(parts)[[rows[request] for request in requests]]

    def _schedule(self, sources: dict[Request, int]) -> Batch | None:
        batch, allocator = self.scheduler.schedule(sources), self.scheduler.allocator
        if allocator and allocator.was_emptied:
            self._shrink_runner((0, 0, 0))
            allocator.was_emptied = False
        return batch

    def _schedule_all(self) -> Batch | None:
        batch = self._schedule({})
        if self.scheduler.refused:
            raise out_of_memory(self.scheduler.refused[0])
        if not batch:
            self.scheduler.preempt_youngest()
        return batch

    def _must_wait_for(self, last: _Queued) -> bool:
        if last.has_drafts or not (self.speculator and last.decoding):
            return last.has_drafts
        return self.speculator.is_worth_waiting(self.scheduler.running)

    def _queue(self, batch: Batch, last: _Queued | None) -> None:
        if self.speculator and batch.decoding and last is None:
            batch = self.speculator.add_drafts(batch, self._sampler)
            self._verifying = any(chunk.drafts for chunk in batch.chunks)
        if not (batch.decoding or self.runner.paged):
            logprobs.score_prompts(self.model, batch)
        chunks = [chunk for chunk in batch.chunks if chunk.wants_logits]
        previous, masks = last.sampled.tokens if last else None, None

        def pending() -> dict[Request, int]:
            tokens = last.sampled.tolist() if last else []
            return {chunk.request: tokens[chunk.source] for chunk in batch.chunks if chunk.source is not None}

        if self._masker.holds_rows or any(map(_has_grammar, chunks)):
            chunks, logits, masks = self._forward_with_masks(batch, chunks, previous, pending)
        else:
            logits = self.runner.forward(batch, previous)
        if chunks:
            sampled, scores = self._choose_tokens(logits, chunks, masks, pending)
            self._queued = _Queued(chunks, sampled, batch.decoding, self._verifying, scores)
        if self.runner.paged:
            logprobs.score_chunks(cast(paths.PagedRunner, self.runner), batch)
        verified, self._verifying = self._queued.sampled if self._queued and self._verifying else None, False
        if self.speculator:
            self.speculator.observe(batch, verified, self._sampler)

    def _forward_with_masks(
        self, batch: Batch, chunks: list[Chunk], previous: Tensor | None, pending: PendingFn
    ) -> tuple[list[Chunk], Tensor, Bitmasks]:
        """The chunks to sample, which may not be the batch's own, with their logits and masks."""
        if not isinstance(runner := self.runner, FusedRunner) or self.speculator:  # a drafter follows each step's rows
            return self._masker(chunks, runner.forward(batch, previous), pending, may_hold=False)
        may_hold = not all(map(_has_grammar, batch.chunks))
        chunks, hidden, masks = self._masker(chunks, runner.hidden_states(batch, previous), pending, may_hold)
        return chunks, runner.logits(hidden, requests_of(chunks), masks), masks

    def _choose_tokens(
        self, logits: Tensor, chunks: list[Chunk], masks: Bitmasks | None, pending: PendingFn
    ) -> tuple[Sampled, logprobs.Scores | None]:
        requests, adjusted = requests_of(chunks), logits
        special = [each.sampling for each in requests if each.sampling and not each.sampling.is_plain]
        scored = any(each.logprobs is not None for each in special)
        if masks:
            masks(adjusted := logits.clone() if scored else logits, -math.inf)
        adjusted = self._adjuster(adjusted, requests, pending) if special else adjusted
        sampled = self._sampler.verify(adjusted, chunks) if self._verifying else self._sampler(adjusted, requests)
        return sampled, logprobs.of_sampled(logits, sampled.tokens, requests) if scored else None

    def _commit(self, queued: _Queued | None) -> None:
        if queued is None:
            return
        if queued.scores:
            queued.scores.record()
        tokens, scheduler, row = queued.sampled.tolist(), self.scheduler, 0
        self._changed += [chunk.request for chunk in queued.chunks if not chunk.request.finish_reason]
        for chunk in queued.chunks:
            if chunk.drafts:
                scheduler.commit_drafts(chunk, speculator.accepted(chunk.drafts, tokens[row : row + chunk.count]))
            elif not chunk.request.finish_reason:
                scheduler.commit(chunk.request, tokens[row])
            row += chunk.num_logits

    @contextmanager
    def _or_next_runner(self) -> Iterator[None]:
        """After a failure every request waits again, and the runner gives way to the next if that might help."""
        try:
            return (yield)
        except BaseException as error:
            verifying, self._verifying = self._verifying, False
            self._queued, self._sampler, self._adjuster, self._masker = None, Sampler(), Adjuster(), Masker()
            self.scheduler.restart()
            # Lack of memory is the batch's fault, and later ones should not lose the runner for it.
            if isinstance(error, torch.OutOfMemoryError):
                error.add_note(f"Pass fewer or shorter prompts, or lower max_length from {self.limits.max_length}.")
                raise
            if isinstance(error, Exception) and verifying and self.speculator:
                return self.speculator.stop(f"a step with drafts failed ({one_line(error)})")
            if not isinstance(error, Exception) or len(self._runners) <= (0 if self._fused_only else 1):
                raise
            failure = f"the {self.runner.path} step failed ({one_line(error)})"
        del self._runners[0]
        self._failures.append(failure)
        self.reason = "; ".join(self._failures)
        waiting = self.scheduler.waiting
        self._start_runner()
        self.scheduler.waiting = waiting
        following = f"the {self.runner.path} step" if self._runners else "transformers' own loop"
        warnings.warn(f"{failure}, so decoding goes on with {following}.", stacklevel=3)
        if self.speculator:
            self.speculator.stop(failure)
        if not self._runners:
            raise NoRunnerError(self.reason)

    def _prepare(self) -> None:
        try:
            while not self._prepared:
                with self._or_next_runner():
                    self.runner.prepare(self.model)
                    self._prepared = True
        except NoRunnerError:
            raise
        except BaseException:
            self._plan()  # a runner that is half prepared holds memory, and graphs that read its buffers
            raise

    def _plan(self) -> None:
        model = self.model
        self._planned, self._runners = False, []  # frees the old cache first
        self._device, self._snapshot = model.device, Snapshot(model)
        self._autocast = torch.is_autocast_enabled(self._device.type)
        if self._fused_only:
            self._runners, self.reason = paths.fused_only(model, self.limits)
        else:
            self._runners, self.reason = paths.every(model, self.limits, self._compile)
        self._failures: list[str] = []
        self._start_runner()
        self._planned = True

    def _start_runner(self) -> None:
        paged = bool(self._runners) and self.runner.paged
        pool = PagePool(0, self._retain) if paged else None
        budget = self.limits.max_batch_tokens if paged else self._max_padded_tokens
        self.scheduler = Scheduler(
            pool,
            self.limits.max_num_seqs,
            budget,
            needs=needs_of(self.runner) if paged else Needs(),
            kept_sequences=-(-self._retain // pages_for(self.limits.max_length)),
            repeatable=self._repeatable,
        )
        self._sampler, self._adjuster, self._masker, self._prepared = Sampler(), Adjuster(), Masker(), False

    def _end(self) -> None:
        scheduler, last, self._queued, self._masker = self.scheduler, self._queued, None, Masker()
        for request in (*scheduler.running, *scheduler.waiting):
            self.cancel(request)
        scheduler.refused = []
        if scheduler.allocator:
            scheduler.allocator.reserved = 0
        else:
            self._snapshot.accept_settings()
        self._commit(last)  # it frees the slots of any drafts, and the next call may come on another CUDA stream
        self._changed = []
        if self._runners:
            self._shrink()

    def _shrink(self) -> None:
        if not (allocator := self.scheduler.allocator):
            return self._shrink_runner((0, 0, 0))
        allocator.shrink()
        pages, window_pages, slots = allocator.sizes
        self._shrink_runner((max(pages, allocator.reserved), window_pages, slots))

    def _shrink_runner(self, sizes: tuple[int, int, int]) -> None:
        needs = needs_of(self.runner)
        self.runner.shrink(*(sizes if needs.window or needs.slot_cost else sizes[:1]))


def _has_grammar(chunk: Chunk) -> bool:
    return bool((sampling := chunk.request.sampling) and sampling.grammar)


def out_of_memory(request: Request) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"the free memory cannot hold the KV cache of {request.length} tokens. Shorten the sequence, or free some."
    )


def not_finite() -> RuntimeError:
    return RuntimeError(
        "the model gave NaN or infinite logits. If it is in float16, which overflows easily, load it in bfloat16."
    )


def raise_if_failed(request: Request) -> None:
    if request.finish_reason == "out_of_memory":
        raise out_of_memory(request)
    if request.finish_reason == "not_finite":
        raise not_finite()
