"""The assistant drafter: a smaller model with the same tokenizer, on an engine of its own.

Its requests are shadows, which hold only tokens that the model has confirmed. Drafts are computed past a shadow's end,
in its own pages and in a spare slot, so a rejected one leaves nothing to undo.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.drafters.model_drafter import ModelDrafter, run_drafts
from aoquant.engine.engine import Engine
from aoquant.engine.request import Request
from aoquant.engine.sampler import Sampler
from aoquant.engine.speculation.policy import Costs

_UNLIMITED = 2**62


@dataclass
class _Shadow:
    request: Request
    pages: list[int] = field(default_factory=list)
    written: Sequence[int] = ()  # the drafts whose keys and values follow its tokens in those pages


class AssistantDrafter(ModelDrafter):
    """Its `engine` must be paged and `running()`."""

    def __init__(self, engine: Engine, costs: Costs) -> None:
        super().__init__(costs, costs.draft * costs.row / 2)  # many tokens at once cost less each than a few
        self._engine = engine
        self._shadows: dict[Request, _Shadow] = {}

    def draft(self, chunks: Sequence[Chunk], sampler: Sampler) -> list[list[int]]:
        engine, shadows = self._engine, [self._catch_up(chunk.request) for chunk in chunks]
        logits = engine.next_logits([shadow.request for shadow in shadows])
        scheduler, allocator = engine.scheduler, engine.scheduler.allocator
        if allocator is None:
            raise RuntimeError(engine.reason)
        recurrent, spare_slots = bool(allocator.needs.slot_cost), []
        for shadow, chunk in zip(shadows, chunks, strict=True):
            own = shadow.request
            slots = allocator.extend(own, own.length + chunk.count - 2, recurrent) if own.computed else None
            if slots is None:
                break
            spare_slots.append(tuple(slots))

        def next_batch(index: int, rows: int) -> Batch:
            own = [Chunk(each.request, each.request.length + index, 1, True) for each in shadows[:rows]]
            for chunk, slots in zip(own, spare_slots, strict=False):
                chunk.read_slot, chunk.write_slots = slots[0] if slots and index else chunk.request.slot, slots
            return scheduler.batch(own, True)

        if len(spare_slots) == len(chunks):
            sampler = sampler.fork(requests := [chunk.request for chunk in chunks], "drafts")
            first = sampler(logits, requests), range(len(chunks))
            drafts = run_drafts(engine.runner, sampler, chunks, first, next_batch)
            for shadow, written in zip(shadows, drafts, strict=True):
                shadow.pages, shadow.written = shadow.request.pages, () if recurrent else written[:-1]
        else:  # its memory is short, so only the first draft is a real guess
            firsts = logits.argmax(1).tolist()
            drafts = [[first] * (chunk.count - 1) for first, chunk in zip(firsts, chunks, strict=True)]
        allocator.slots.release([slot for slots in spare_slots for slot in slots])
        self._drop([request for request, shadow in self._shadows.items() if not shadow.request.computed])
        return drafts

    def observe(self, batch: Batch) -> None:
        self._drop([request for request in self._shadows if not request.computed])

    def trim(self) -> None:
        self._drop(list(self._shadows))
        self._engine.trim()

    def _catch_up(self, request: Request) -> _Shadow:
        """Give a request's shadow the new tokens. Those that were its own drafts have been computed already."""
        if (shadow := self._shadows.get(request)) is None:
            shadow = self._shadows[request] = _Shadow(Request(list(request.tokens), _UNLIMITED, None))
            self._engine.add(shadow.request)
        own = shadow.request
        new = request.tokens[len(own.tokens) :]
        own.tokens += new
        for token, draft in zip(new[:-1], shadow.written if own.pages is shadow.pages else (), strict=False):
            if token != draft:
                break
            own.computed += 1
        shadow.written = ()
        return shadow

    def _drop(self, requests: list[Request]) -> None:
        for request in requests:
            self._engine.cancel(self._shadows.pop(request).request)
