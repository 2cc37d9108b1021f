"""The scheduler and the page pool, on a model whose next token is a hash of all that it finds in its pages."""

import random

import pytest

from aoquant.engine.pages import PAGE_SIZE, PagePool, pages_for
from aoquant.engine.request import NOT_FINITE, Request
from aoquant.engine.scheduler import Scheduler


def following(tokens):
    return hash(tuple(tokens)) % 50


def alone(request):
    tokens = request.tokens[: request.prompt_length]
    while len(tokens) < request.prompt_length + request.max_new_tokens:
        tokens.append(following(tokens))
        if tokens[-1] in request.eos_token_ids:
            break
    return tokens


class Simulation:
    """The engine's loop, which queues each step before it reads the tokens of the last."""

    def __init__(self, pages=10**6, max_num_seqs=8, budget=64, retain=10**6, **more):
        self.scheduler = Scheduler(PagePool(pages, retain), max_num_seqs, budget, **more)
        self.memory, self.queued, self.batches = {}, [], []

    def step(self):
        scheduler, last = self.scheduler, self.queued
        batch, self.queued = scheduler.schedule({request: row for row, (request, _) in enumerate(last)}), []
        chunks = batch.chunks if batch else []
        assert len(chunks) <= scheduler.max_num_seqs
        assert sum(chunk.count for chunk in chunks) <= scheduler.max_batch_tokens
        assert [chunk.source is None for chunk in chunks] == sorted(chunk.source is None for chunk in chunks)
        written = set()
        for chunk in chunks:
            for at, token in enumerate(chunk.ids if chunk.source is None else [last[chunk.source][1]], chunk.start):
                assert self.slot(chunk, at) not in written and self.slot(chunk, at)[0] < batch.num_pages
                written.add(self.slot(chunk, at))
                self.memory[self.slot(chunk, at)] = token
        for chunk in chunks:
            seen = [self.slot(chunk, at) for at in range(chunk.end)]
            assert not (batch.decoding and written & set(seen[:-1]))  # the decode kernel writes and reads at once
            if chunk.wants_logits:
                self.queued.append((chunk.request, following(map(self.memory.get, seen))))
        self.batches += [batch] if batch else []
        for request, token in last:
            if not request.finish_reason:
                scheduler.commit(request, token)
        assert scheduler.pool.size <= scheduler.pool.capacity
        assert scheduler.pool.used == len({page for request in scheduler.running for page in request.pages})

    @staticmethod
    def slot(chunk, at):
        return chunk.request.pages[at // PAGE_SIZE], at % PAGE_SIZE

    def finish(self, *requests):
        self.scheduler.waiting.extend(requests)
        for _ in range(10_000):
            self.step()
            if not (self.scheduler.running or self.scheduler.waiting):
                return requests
        pytest.fail("the requests never finish")

    def tokens_read(self, request):
        return sum(chunk.count for batch in self.batches for chunk in batch.chunks if chunk.request is request)


@pytest.mark.parametrize("seed", range(150))
def test_every_request_gets_its_own_answer_and_no_page_leaks(seed):
    rng = random.Random(seed)
    pages = rng.choice([8, 9, 14, 10**6])
    own = Simulation(
        pages, rng.randint(1, 9), rng.choice([1, 5, 16, 33, 200]), rng.choice([0, 5, 99]), repeatable=seed % 2
    )
    stems, requests = [[rng.randrange(50) for _ in range(80)] for _ in range(2)], []
    while len(requests) < 14:
        if rng.random() < 0.4:
            prompt = rng.choice(stems)[: rng.choice([1, 16, 17, 32, 33, 80])] + [7] * rng.randrange(3)
            requests.append(Request(prompt, rng.randint(1, 40), eos_token_ids=frozenset([0])))
            own.scheduler.waiting.append(requests[-1])
        if requests and rng.random() < 0.05:
            own.scheduler.finish(rng.choice(requests), "cancelled")
        if rng.random() < 0.01:
            own.queued = []
            own.scheduler.restart()
        if rng.random() < 0.7:
            own.step()
    own.finish()
    for request in requests:
        wanted = alone(request)
        assert request.tokens == (wanted[: len(request.tokens)] if request.finish_reason == "cancelled" else wanted)
    assert own.scheduler.pool.used == 0


def test_a_newcomer_is_read_in_chunks_beside_the_running_request_and_nothing_is_read_twice():
    own, first, second = Simulation(budget=32), Request([1, 2, 3], 30), Request(list(range(100)), 2)
    own.scheduler.waiting.append(first)
    own.step()
    own.finish(second)
    assert [[chunk.count for chunk in batch.chunks] for batch in own.batches[1:6]] == [[1, 31]] * 3 + [[1, 7], [1, 1]]
    assert (own.tokens_read(first), own.tokens_read(second)) == (3 + 29, 100 + 1)


def test_the_next_turn_of_a_chat_reads_only_what_is_new():
    own = Simulation()
    (first,) = own.finish(Request(list(range(40)), 30))
    (second,) = own.finish(Request([*first.tokens, 1, 2, 3], 1))
    assert (first.cached_tokens, second.cached_tokens, own.tokens_read(second)) == (0, 64, 9)


@pytest.mark.parametrize(("repeatable", "cached"), [(False, [0, 32, 32, 32]), (True, [0, 32, 0, 32])])
def test_a_repeatable_scheduler_reads_a_prompt_as_it_did_the_first_time(repeatable, cached):
    own = Simulation(repeatable=repeatable)
    calls = [own.finish(*(Request(list(range(40)), 2, row=row) for row in range(2))) for _ in range(2)]
    assert [request.cached_tokens for call in calls for request in call] == cached


def test_the_least_recently_used_prefix_gives_way_before_the_pool_grows():
    own, prompts = Simulation(retain=5), [[index] * 33 for index in range(3)]
    cached = [own.finish(Request(list(prompts[index]), 1))[0].cached_tokens for index in (0, 1, 0, 2, 0, 1)]
    assert cached == [0, 0, 32, 0, 32, 0] and own.scheduler.pool.size == 5


def test_a_request_that_outgrows_the_pool_ends_and_the_others_go_on():
    own = Simulation(pages=3)
    requests = own.finish(Request([1] * 49, 1), Request([2] * 40, 30), Request([3] * 5, 4))
    assert [request.finish_reason for request in requests] == ["out_of_memory", "out_of_memory", "length"]
    assert own.scheduler.refused == list(requests[:2]) and pages_for(len(requests[1].tokens)) == 4


def test_prefixes_are_forgotten_after_broken_logits():
    own, broken = Simulation(), Request(list(range(40)), 5)
    own.scheduler.waiting.append(broken)
    own.step()
    own.queued = [(broken, NOT_FINITE)]
    own.finish()
    assert broken.finish_reason == "not_finite" and own.finish(Request(list(range(40)), 1))[0].cached_tokens == 0
