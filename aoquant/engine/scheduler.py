"""The scheduler: which tokens each step computes, and in which pages. It holds no tensors.

Requests run in the order of their coming. That puts the decoding ones first, and chunks of prompts fill the rest of a
step's token budget. When pages run out, the youngest request is preempted: it waits again, and is then read afresh.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Mapping

from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.pages import PAGE_SIZE, PagePool, digests_of, pages_for
from aoquant.engine.request import NOT_FINITE, FinishReason, Request

_REMEMBERED_PROMPTS = 4096


class Scheduler:
    """Without a `pool` the runner keeps its own cache, and so prompts are not cut, shared or preempted.

    Args:
        max_num_seqs: The most requests that run together, less those that wait for their caller's token.
        max_batch_tokens: A step's token budget.
        repeatable: Whether a prompt that comes again is read as it was the first time. A longer cached prefix would
            change the order of its sums, and so in 16-bit floats perhaps its tokens.
    """

    def __init__(
        self, pool: PagePool | None, max_num_seqs: int, max_batch_tokens: int, *, repeatable: bool = False
    ) -> None:
        self.pool, self.max_num_seqs, self.max_batch_tokens = pool, max_num_seqs, max_batch_tokens
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.refused: list[Request] = []  # those that outgrew the whole pool, until the engine has passed them on
        self._first_reuse: OrderedDict[int, int] | None = OrderedDict() if repeatable else None

    def schedule(self, sources: Mapping[Request, int]) -> Batch | None:
        """The next step, if there is work. `sources` has the row of each pending token among the last step's."""
        chunks: list[Chunk] = []
        budget, before, index = self.max_batch_tokens, len(self.running), 0
        while index < len(self.running) and not self._is_full(chunks, budget):
            request = self.running[index]
            if not _has_work(request):
                index += 1
            elif self._grow(request):
                chunks.append(self._chunk(request, budget, sources))
                budget, index = budget - chunks[-1].count, index + 1
        continued, preempted = len(chunks), len(self.running) < before
        while self.waiting and not preempted and not self._is_full(chunks, budget):
            if not self._admit(self.waiting[0]):
                break
            chunks.append(self._chunk(self.running[-1], budget, sources))
            budget -= chunks[-1].count
        if not chunks:
            return None
        decoding = continued == len(chunks) and all(chunk.count == 1 for chunk in chunks)
        chunks.sort(key=lambda chunk: chunk.source is None)
        return Batch(chunks, decoding, self.pool.size if self.pool else 0)

    def commit(self, request: Request, token: int) -> None:
        """Take a pending token of a request that has not finished."""
        request.pending -= 1
        if token == NOT_FINITE:
            self.finish(request, "not_finite")
            if self.pool:
                self.pool.forget_prefixes()  # a mask does not hide a NaN, so it may have reached earlier tokens
            return
        request.tokens.append(token)
        if token in request.eos_token_ids:
            self.finish(request, "stop")
        elif len(request.tokens) - request.prompt_length == request.max_new_tokens:
            self.finish(request, "length")

    def finish(self, request: Request, reason: FinishReason) -> None:
        if request.finish_reason:
            return
        request.finish_reason = reason
        if request.computed:
            self._publish(request)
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
            request.pages, request.computed, request.published, request.pending = [], 0, 0, 0
        if self.pool:
            self.pool.clear()

    def _is_full(self, chunks: list[Chunk], budget: int) -> bool:
        return self.pool is not None and (budget <= 0 or len(chunks) >= self.max_num_seqs)

    def _chunk(self, request: Request, budget: int, sources: Mapping[Request, int]) -> Chunk:
        start, end = request.computed, request.length
        request.computed = min(end, start + budget) if self.pool else end
        last = request.computed == end
        chunk = Chunk(request, start, request.computed - start, last, sources[request] if request.pending else None)
        # Each layer writes a step's keys and values before it reads any, so the same step may share these pages.
        self._publish(request)
        request.pending += last and request.sampling is not None
        return chunk

    def _grow(self, request: Request) -> bool:
        """Give a running request a page for its last token, or else stop the youngest one, which may be itself."""
        if self.pool is None or pages_for(request.length) <= len(request.pages):
            return True
        if self.pool.available:
            request.pages.append(self.pool.take())
            return True
        self._preempt(self.running[-1])
        return False

    def _admit(self, request: Request) -> bool:
        """Start the oldest waiting request, if there is room for it."""
        if request.pending or sum(each.sampling is not None for each in self.running) >= self.max_num_seqs:
            return False
        if self.pool is None:
            # Such a runner pads its rows to the longest.
            rows = [*self.running, request]
            if self.running and len(rows) * max(each.length for each in rows) > self.max_batch_tokens:
                return False
        elif not self._give_pages(self.pool, request):
            return False
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        self.running.append(self.waiting.popleft())
        return True

    def _give_pages(self, pool: PagePool, request: Request) -> bool:
        pages = pool.share(digests_of(request, self._most_shared(request)))
        missing = pages_for(request.length) - len(pages)
        # A spare page for each running request keeps a newcomer from being preempted at once.
        if missing + len(self.running) > pool.available:
            pool.release(pages)
            if not self.running:
                self.finish(request, "out_of_memory")
                self.refused.append(request)
            return False
        if self._first_reuse is not None and request.cached_tokens is None:
            self._first_reuse[_identity(request)] = len(pages)
            if len(self._first_reuse) > _REMEMBERED_PROMPTS:
                self._first_reuse.popitem(last=False)
        request.published, request.computed = len(pages), len(pages) * PAGE_SIZE
        request.pages = pages + [pool.take() for _ in range(missing)]
        return True

    def _most_shared(self, request: Request) -> int:
        most = (request.length - 1) // PAGE_SIZE  # the last token is always computed, for its logits
        return most if self._first_reuse is None else self._first_reuse.get(_identity(request), most)

    def _publish(self, request: Request) -> None:
        full = min(request.computed, len(request.tokens)) // PAGE_SIZE
        if self.pool and full > request.published:
            digests = digests_of(request, full)
            for index in range(request.published, full):
                self.pool.publish(request.pages[index], digests[index])
            request.published = full

    def _preempt(self, request: Request) -> None:
        self._stop(request)
        self.waiting.appendleft(request)

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        if self.pool:
            self.pool.release(request.pages)
        request.pages, request.computed, request.published = [], 0, 0


def _has_work(request: Request) -> bool:
    return request.computed < request.length < request.prompt_length + request.max_new_tokens


def _identity(request: Request) -> int:
    return hash((request.row, *request.tokens))
