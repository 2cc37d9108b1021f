"""A toy model whose next token is a hash of all that it should have seen, and the engine's loop around it.

Its layers are attention with a window, a recurrence, and full attention. Without window pages the first uses the plain
ones, and without slots the second is left out.
"""

import random

import pytest

from aoquant.engine.batch import MAX_DRAFTS, Needs
from aoquant.engine.pages import PAGE_SIZE, PagePool
from aoquant.engine.scheduler import Scheduler

VOCABULARY, WINDOW = 50, 5


def expected(request, needs):
    """What follows each prefix of the request that ends at or after its prompt, computed with no cache."""
    tokens, media, window, found = request.tokens, request.media, needs.window or WINDOW, {}
    inputs = [(token, at + (media.offset if media else 0)) for at, token in enumerate(tokens)]
    inputs = [(token, at, at) for token, at in inputs]
    last_seen = list(range(len(tokens)))
    if media:
        for at, axes in enumerate(media.positions.T.tolist()):
            inputs[at] = (tokens[at], *axes)
        for place, embed in zip(media.places, media.embeds, strict=True):
            inputs[place] = (embed, *inputs[place][1:])
        for span in media.spans:
            last_seen[span.start : span.stop] = [span.stop - 1] * len(span)
    for long in {False, bool(needs.long_from)}:
        values, state, outputs = [hash((*each, long)) for each in inputs], 0, []
        for at in range(len(tokens)):
            state = hash((state * bool(needs.slot_cost), *values[max(at + 1 - window, 0) : last_seen[at] + 1]))
            outputs.append(state)
        for length in range(request.prompt_length, len(tokens)):
            if long == (0 < needs.long_from < length):
                found[length] = hash(tuple(outputs[:length])) % VOCABULARY
    return [found[length] for length in sorted(found)]


class ToyRunner:
    def __init__(self, needs):
        self.needs, self.window = needs, needs.window or WINDOW
        self.near, self.far, self.states = {}, {}, {}

    def forward(self, batch, previous):
        """For each chunk that wants logits, the token after each of its last."""
        chunks = batch.chunks
        self._check(batch)
        for chunk in chunks:
            for at, each in enumerate(self._inputs(chunk, previous), chunk.start):
                self.near[self._near(chunk, at)] = hash((*each, chunk.request.long_rope))
        for chunk in chunks:
            state, states = 0 if chunk.read_slot is None else self.states[chunk.read_slot], []
            for at, last in enumerate(chunk.last_seen(True) or range(chunk.start, chunk.end), chunk.start):
                seen = (self.near[self._near(chunk, each)] for each in range(max(at + 1 - self.window, 0), last + 1))
                states.append(state := hash((state * bool(self.needs.slot_cost), *seen)))
                self.far[_slot(chunk.request.pages, at)] = state
            self.states.update(zip(reversed(chunk.write_slots), reversed(states), strict=False))
        answers = []
        for chunk in (chunk for chunk in chunks if chunk.wants_logits):
            seen = [self.far[_slot(chunk.request.pages, at)] for at in range(chunk.end)]
            ends = range(chunk.end + 1 - chunk.num_logits, chunk.end + 1)
            answers.append((chunk, [hash(tuple(seen[:end])) % VOCABULARY for end in ends]))
        return answers

    def _near(self, chunk, at):
        return _slot(chunk.request.window_pages if self.needs.window else chunk.request.pages, at)

    @staticmethod
    def _inputs(chunk, previous):
        ids = chunk.ids if chunk.source is None else [previous[chunk.source]]
        for index, embed in zip(*chunk.embeds or ((), ()), strict=True):
            ids[index] = embed
        given = chunk.rope_positions
        counted = [(at, at) for at in range(chunk.rope_start, chunk.rope_start + chunk.count)]
        return [(id, *axes) for id, axes in zip(ids, counted if given is None else given.T.tolist(), strict=True)]

    def _check(self, batch):
        chunks = batch.chunks
        assert [chunk.source is None for chunk in chunks] == sorted(chunk.source is None for chunk in chunks)
        written = [_slot(chunk.request.pages, at) for chunk in chunks for at in range(chunk.start, chunk.end)]
        assert len(set(written)) == len(written) and all(page < batch.num_pages for page, _ in written)
        slots = [slot for chunk in chunks for slot in chunk.write_slots]
        assert len(set(slots)) == len(slots) and all(slot < batch.num_slots for slot in slots)
        for chunk in chunks:
            request = chunk.request
            assert len(chunk.write_slots) == chunk.num_logits * bool(self.needs.slot_cost)
            assert chunk.read_slot in chunk.write_slots[:1] or chunk.read_slot not in slots
            assert all(page < batch.num_window_pages for page in request.window_pages)
            held = sum(page >= 0 for page in request.window_pages)
            assert held <= (self.window + chunk.count + MAX_DRAFTS) // PAGE_SIZE + 3
            if batch.decoding:  # the decode kernel writes and reads at once
                assert not {_slot(request.pages, at) for at in range(chunk.start)} & set(written)
                assert chunk.count == chunk.num_logits and chunk.embeds is None and chunk.rope_positions is None


def _slot(pages, at):
    assert pages[at // PAGE_SIZE] >= 0
    return pages[at // PAGE_SIZE], at % PAGE_SIZE


class Simulation:
    """The engine's loop, which queues each step before it reads the tokens of the last, unless it has drafts."""

    def __init__(self, pages=10**6, max_num_seqs=8, budget=64, retain=10**6, needs=Needs(), **more):  # noqa: B008
        more.setdefault("kept_sequences", min(retain, 2))
        self.scheduler = Scheduler(PagePool(pages, retain), max_num_seqs, budget, needs=needs, **more)
        self.runner, self.queued, self.batches = ToyRunner(needs), [], []
        self.rng, self.accepted = random.Random(0), 0

    def step(self, drafting=False):
        scheduler, allocator = self.scheduler, self.scheduler.allocator
        if drafting:
            self._commit(self.queued)
        last, self.queued = [] if drafting else self.queued, []
        batch = scheduler.schedule({chunk.request: row for row, (chunk, _) in enumerate(last)})
        if allocator.was_emptied:
            self.runner, allocator.was_emptied = ToyRunner(self.runner.needs), False
        if batch:
            assert len(batch.chunks) <= scheduler.max_num_seqs
            assert sum(chunk.count for chunk in batch.chunks) <= scheduler.max_batch_tokens
            batch = self._with_drafts(batch) if drafting and batch.decoding else batch
            self.queued = self.runner.forward(batch, [tokens[0] for _, tokens in last])
            self.batches.append(batch)
        self._commit(last)
        if drafting:
            self._commit(self.queued)
            self.queued = []
        self._check_memory()

    def finish(self, *requests):
        self.scheduler.waiting.extend(requests)
        for _ in range(10_000):
            self.step()
            if not (self.scheduler.running or self.scheduler.waiting):
                return requests
        pytest.fail("the requests never finish")

    def tokens_read(self, request):
        return sum(chunk.count for batch in self.batches for chunk in batch.chunks if chunk.request is request)

    def _with_drafts(self, batch):
        """Most drafts are right, since a copy of the runner finds them one by one."""
        for chunk in batch.chunks:
            count = min(self.rng.randint(0, MAX_DRAFTS), self.scheduler.most_drafts(chunk.request))
            if count and chunk.wants_logits and self.scheduler.widen(chunk, count):
                chunk.drafts = [0] * count
                for index in range(self.rng.randint(0, count)):
                    states = dict(self.runner.states)
                    ((_, tokens),) = self.runner.forward(self.scheduler.batch([chunk], True), None)
                    chunk.drafts[index], self.runner.states = tokens[index], states
        return self.scheduler.batch(batch.chunks, True)

    def _commit(self, queued):
        for chunk, tokens in queued:
            if chunk.drafts:
                count = next((at for at, draft in enumerate(chunk.drafts) if draft != tokens[at]), len(chunk.drafts))
                self.scheduler.commit_drafts(chunk, tokens[: count + 1])
                self.accepted += count
            elif not chunk.request.finish_reason:
                self.scheduler.commit(chunk.request, tokens[0])

    def _check_memory(self):
        allocator, running, needs = self.scheduler.allocator, self.scheduler.running, self.runner.needs
        allocator.release_read_slots()
        pages, window_pages, slots = allocator.sizes
        assert pages + window_pages * needs.window_cost + slots * needs.slot_cost <= allocator.pages.capacity
        assert [pool.used for pool in allocator.pools] == [
            len({page for request in running for page in request.pages}),
            len({page for request in running for page in request.window_pages} - {-1}),
            len({request.slot for request in running} - {None}),
        ]
