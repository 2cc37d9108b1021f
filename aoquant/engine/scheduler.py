"""The scheduler: which tokens each step computes. It holds no tensors.

Requests run in the order of their coming. That puts the decoding ones first, and chunks of prompts fill the rest of a
step's token budget. When memory runs out, the youngest request is preempted: it waits again, and is then read afresh.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence

from aoquant.engine.allocator import Allocator
from aoquant.engine.batch import Batch, Chunk, Needs
from aoquant.engine.pages import PagePool
from aoquant.engine.request import NOT_FINITE, FinishReason, Request

_WORTH_A_STEP = 64  # tokens; a prompt's chunk ends early, to save a state, only if that spares a later request so many


class Scheduler:
    """Without a `pool` the runner keeps its own cache, and so prompts are not cut, shared or preempted.

    Args:
        max_num_seqs: The most requests that run together, less those that wait for their caller's token.
        max_batch_tokens: A step's token budget, which must hold any span of a request's media.
        needs: What the runner needs beside the pool's pages.
        kept_sequences: See `Allocator`.
        repeatable: Whether a prompt that comes again is read as it was the first time. A longer cached prefix would
            change the order of its sums, and so in 16-bit floats perhaps its tokens.
    """

    def __init__(
        self,
        pool: PagePool | None,
        max_num_seqs: int,
        max_batch_tokens: int,
        *,
        needs: Needs = Needs(),  # noqa: B008
        kept_sequences: int = 0,
        repeatable: bool = False,
    ) -> None:
        self.pool, self.max_num_seqs, self.max_batch_tokens = pool, max_num_seqs, max_batch_tokens
        self.allocator = None if pool is None else Allocator(pool, needs, kept_sequences, repeatable)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.refused: list[Request] = []  # those that outgrew the whole pool, until the engine has passed them on
        self._long_from = needs.long_from

    def schedule(self, sources: Mapping[Request, int]) -> Batch | None:
        """The next step, if there is work. `sources` has the row of each pending token among the last step's.

        A request whose pending token is not among those has yet to be sampled, and is passed over.
        """
        if self.allocator:
            self.allocator.release_read_slots()
        if self._long_from:
            for request in reversed([each for each in self.running if self._needs_long_rope(each)]):
                self._preempt(request)
        chunks: list[Chunk] = []
        budget, before, index = self.max_batch_tokens, len(self.running), 0
        while index < len(self.running) and not self._is_full(chunks, budget):
            request = self.running[index]
            if not _has_work(request) or (request.pending and request not in sources):
                index += 1
            elif (count := self._run(request, budget, sources, chunks)) is None:
                self._preempt(self.running[-1])
            else:
                budget, index = budget - count, index + 1
        continued, preempted = len(chunks), len(self.running) < before
        while self.waiting and not preempted and not self._is_full(chunks, budget):
            if not self._admit(self.waiting[0]):
                break
            count = self._run(self.running[-1], budget, sources, chunks)
            assert count is not None
            budget -= count
        if not chunks:
            return None
        decoding = continued == len(chunks) and all(map(_is_decoding, chunks))
        chunks.sort(key=lambda chunk: chunk.source is None)
        return self.batch(chunks, decoding)

    def batch(self, chunks: list[Chunk], decoding: bool) -> Batch:
        pages, window_pages, slots = self.allocator.sizes if self.allocator else (0, 0, 0)
        return Batch(chunks, decoding, pages, slots, window_pages)

    def most_drafts(self, request: Request) -> int:
        """How many drafts may follow a request's last token. None passes its end or the change to long RoPE."""
        if request.sampling and not request.sampling.is_plain:
            return 0
        most = request.prompt_length + request.max_new_tokens - 1
        if self._long_from and not request.long_rope:
            most = min(most, self._long_from)
        return max(most - len(request.tokens), 0)

    def widen(self, chunk: Chunk, count: int) -> bool:
        """Make room for `count` drafts in a decoding chunk with no `source`, if no request need be preempted for it."""
        assert self.allocator
        slots = self.allocator.extend(chunk.request, chunk.end + count, count * len(chunk.write_slots))
        if slots is None:
            return False
        chunk.count = chunk.num_logits = 1 + count
        chunk.write_slots += tuple(slots)
        return True

    def commit(self, request: Request, token: int) -> None:
        """Take a pending token of a request that has not finished."""
        request.pending -= 1
        if token == NOT_FINITE:
            self.finish(request, "not_finite")
            if self.allocator:
                self.allocator.forget_prefixes()  # a mask does not hide a NaN, so it may have reached earlier tokens
            return
        request.tokens.append(token)
        if token in request.eos_token_ids:
            self.finish(request, "stop")
        elif len(request.tokens) - request.prompt_length == request.max_new_tokens:
            self.finish(request, "length")

    def commit_drafts(self, chunk: Chunk, tokens: Sequence[int]) -> None:
        """Take a widened chunk's accepted drafts and the token after them, up to an end token.

        `Request.computed` counts no draft before this, so the others are just overwritten, and their states dropped.
        """
        assert self.allocator
        request, slots = chunk.request, list(chunk.write_slots[1:])
        if not request.finish_reason:
            request.drafted += len(chunk.drafts)
            self.commit(request, tokens[0])
        for token in tokens[1:]:
            if request.finish_reason:
                break
            if slots:
                self.allocator.move_state(request, slots.pop(0))
            request.computed += 1
            request.pending += 1
            request.accepted += 1
            self.commit(request, token)
        self.allocator.slots.release(slots)

    def finish(self, request: Request, reason: FinishReason) -> None:
        if request.finish_reason:
            return
        request.finish_reason = reason
        if request.computed or request.pages:
            self._stop(request)
        else:
            self.waiting.remove(request)

    def preempt_youngest(self) -> None:
        """Make room when every running request waits for its caller. The one that gives way goes last in the queue."""
        if self.running:
            self._stop(request := self.running[-1])
            self.waiting.append(request)

    def restart(self) -> None:
        """Forget all that was computed or is pending, as after a step that failed. Every request waits again.

        Ctrl-C can stop a step at any line, so this relies on no count being right.
        """
        self.waiting = deque(each for each in (*self.running, *self.waiting) if not each.finish_reason)
        self.running = []
        for request in self.waiting:
            request.forget_progress()
            request.pending = 0
        if self.allocator:
            self.allocator.clear()

    def _is_full(self, chunks: list[Chunk], budget: int) -> bool:
        return self.pool is not None and (budget <= 0 or len(chunks) >= self.max_num_seqs)

    def _needs_long_rope(self, request: Request) -> bool:
        """As in transformers' `generate`, a request that grows past the threshold is read again from its start."""
        return request.length > self._long_from and not request.long_rope and _has_work(request)

    def _run(self, request: Request, budget: int, sources: Mapping[Request, int], chunks: list[Chunk]) -> int | None:
        """Add a running request's next chunk, and give what it takes of the budget. None if memory is short."""
        start, end = request.computed, request.length
        if self.allocator and end - start > 1:
            end = self._chunk_end(self.allocator, request, min(end, start + budget))
            if end == start:
                return budget  # its span waits for a step with more room, which younger requests must not fill
        last = end == request.length
        chunk = Chunk(request, start, end - start, last, sources[request] if request.pending else None)
        if self.allocator and not self.allocator.place(chunk):
            return None
        if self.allocator and self.allocator.pages.retain:
            self.allocator.publish(request)  # the earlier chunks' pages, while the device is still busy with them
        request.computed = end
        request.pending += last and request.sampling is not None
        chunks.append(chunk)
        return chunk.count

    @staticmethod
    def _chunk_end(allocator: Allocator, request: Request, most: int) -> int:
        if allocator.slots.retain:
            saved = max(at for at in request.checkpoints if at <= request.computed)
            for at in request.checkpoints:
                if saved + _WORTH_A_STEP <= at < most and request.computed < at == request.cut_before(at):
                    return at
        return request.cut_before(most)

    def _admit(self, request: Request) -> bool:
        """Start the oldest waiting request, if there is room for it."""
        if request.pending or sum(each.sampling is not None for each in self.running) >= self.max_num_seqs:
            return False
        if self.allocator is None:
            # Such a runner pads its rows to the longest.
            rows = [*self.running, request]
            if self.running and len(rows) * max(each.length for each in rows) > self.max_batch_tokens:
                return False
        elif not self._give_memory(self.allocator, request):
            if not self.running:
                self.finish(request, "out_of_memory")
                self.refused.append(request)
            return False
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        self.running.append(self.waiting.popleft())
        return True

    def _give_memory(self, allocator: Allocator, request: Request) -> bool:
        # Each layer writes a step's keys and values before it reads any, so the same step may share these pages.
        for each in self.running:
            allocator.publish(each)
        return allocator.admit(request, len(self.running), self.max_batch_tokens)

    def _preempt(self, request: Request) -> None:
        self._stop(request)
        self.waiting.appendleft(request)

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        if self.allocator:
            if self.allocator.pages.retain or self.waiting or not request.finish_reason:  # or none would read them
                self.allocator.publish(request)
            self.allocator.release(request)
        else:
            request.forget_progress()


def _has_work(request: Request) -> bool:
    return request.computed < request.length < request.prompt_length + request.max_new_tokens


def _is_decoding(chunk: Chunk) -> bool:
    return chunk.count == 1 and (chunk.request.media is None or chunk.start >= chunk.request.prompt_length)
