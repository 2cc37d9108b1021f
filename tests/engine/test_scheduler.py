"""The scheduler and the allocator, on a model whose next token is a hash of all that it finds in its cache."""

import random

import pytest
import torch

from aoquant.engine.batch import Needs
from aoquant.engine.pages import pages_for
from aoquant.engine.request import NOT_FINITE, Media, Request
from tests.engine.toy import Simulation, expected

RECURRENT, WINDOWED = Needs(slot_cost=2.5), Needs(window=40, window_cost=3)


def with_images(prompt, first, second, grid=3, both_ways=True, **more):
    """A request with two images side by side, at 10 to 16 and 17 to 21, whose tokens all see each other."""
    places, embeds = list(range(10, 22)), [-first] * 7 + [-second] * 5
    positions = torch.arange(len(prompt)).repeat(2, 1)
    positions[1, places] = 10 + torch.arange(12) % grid
    positions[:, 22:] -= 12 - grid
    digests, spans = {10: bytes([first]), 17: bytes([second])}, (range(10, 22),) * both_ways
    return Request(prompt, media=Media(places, embeds, digests, 0, positions, grid - 12, spans), **more)


def assert_right(request, needs):
    assert request.new_tokens == expected(request, needs)
    assert not request.eos_token_ids & set(request.new_tokens[:-1])
    ends = {"stop": request.tokens[-1] == 0, "length": len(request.new_tokens) == request.max_new_tokens}
    assert request.finish_reason == "cancelled" or ends[request.finish_reason]


@pytest.mark.parametrize("seed", range(150))
def test_every_request_gets_its_own_answer_and_nothing_leaks(seed):
    rng = random.Random(seed)
    window = rng.choice([0, 0, 1, 17, 40])
    needs = Needs(rng.choice([0, 0.5, 3]), window, rng.choice([0.5, 2]) * bool(window), rng.choice([0, 0, 32, 90]))
    pages = rng.choice([1, 1.2, 2, 10**6]) * (10 + 10 * needs.window_cost + needs.slot_cost)  # of the longest alone
    budget, retain = rng.choice([1, 5, 16, 33, 200]), rng.choice([0, 5, 99, 99])
    own = Simulation(pages, rng.randint(1, 9), budget, retain, needs, repeatable=seed % 2)
    stems, requests, drafting = [[rng.randrange(50) for _ in range(110)] for _ in range(2)], [], rng.choice([0, 0.6])
    while len(requests) < 12:
        if rng.random() < 0.3:
            stem = rng.choice([*stems, *(each.tokens for each in requests[-2:])])
            prompt = stem[: rng.choice([1, 16, 17, 32, 33, 80, 110])] + [7] * rng.randrange(3)
            more = {"max_new_tokens": rng.randint(1, 40), "eos_token_ids": frozenset([0])}
            if budget >= 12 and len(prompt) > 22 and rng.random() < 0.4:
                requests.append(with_images(prompt, *(rng.choice([1, 1, 1, 2]) for _ in range(3)), **more))
            else:
                requests.append(Request(prompt, **more))
            own.scheduler.waiting.append(requests[-1])
        if requests and rng.random() < 0.03:
            own.scheduler.finish(rng.choice(requests), "cancelled")
        if rng.random() < 0.01:
            own.queued = []
            own.scheduler.restart()
        for _ in range(rng.choice([0, 1, 1, 5])):
            own.step(rng.random() < drafting)
    own.finish()
    for request in requests:
        assert_right(request, needs)


@pytest.mark.parametrize("needs", [Needs(), RECURRENT, WINDOWED])
def test_accepted_drafts_save_steps_and_leave_a_prefix_for_the_next_turn(needs):
    own, first = Simulation(needs=needs), Request([1, 2, 3], 100)
    own.scheduler.waiting.append(first)
    while not first.finish_reason:
        own.step(drafting=True)
    assert own.accepted > 40 and len(own.batches) == 100 - own.accepted
    (second,) = own.finish(Request([*first.tokens, 1], 3))
    assert second.cached_tokens == 96
    for request in first, second:
        assert_right(request, needs)


@pytest.mark.parametrize("needs", [RECURRENT, WINDOWED])
def test_a_next_turn_that_drops_the_answer_goes_on_from_the_prompts_end(needs):
    own, prompt = Simulation(retain=40, needs=needs, kept_sequences=1), [at % 47 for at in range(210)]
    own.finish(Request(list(prompt), 300))
    (second,) = own.finish(Request([*prompt[:-4], *[9] * 30], 3))
    assert second.cached_tokens == 192
    assert own.scheduler.allocator.window_pages.size <= 16 and own.scheduler.allocator.slots.size <= 4
    assert_right(second, needs)


def test_a_common_start_gets_a_saved_state_when_it_comes_again():
    own, start = Simulation(budget=999, needs=RECURRENT), list(range(100))
    requests = [own.finish(Request(start + [index] * 50, 2))[0] for index in range(3)]
    assert [request.cached_tokens for request in requests] == [0, 0, 96]


def test_a_repeatable_scheduler_cuts_a_recurrent_prompt_as_it_did_the_first_time():
    own, cuts = Simulation(budget=999, needs=RECURRENT, repeatable=True), []
    own.finish(Request([5] * 100 + [6] * 100, 2))
    for _ in range(2):
        own.batches = []
        own.finish(Request([5] * 200, 1))
        cuts.append([batch.chunks[0].end for batch in own.batches])
    assert cuts == [[96, 192, 200]] * 2


def test_a_long_request_fits_since_its_window_moves_on():
    own = Simulation(pages=40 + 9 * 3, retain=0, needs=WINDOWED)
    assert_right(own.finish(Request([3] * 500, 100))[0], WINDOWED)


def test_memory_that_many_slots_took_goes_to_the_pages_of_a_later_request():
    own = Simulation(pages=40, needs=RECURRENT)
    own.finish(*(Request([index], 2) for index in range(8)))
    assert own.scheduler.allocator.slots.size == 8
    assert_right(own.finish(Request([1] * 500, 2))[0], RECURRENT)


def test_a_request_is_read_again_when_it_passes_the_threshold_of_long_rope():
    own, needs = Simulation(needs=Needs(long_from=40)), Needs(long_from=40)
    (request,) = own.finish(Request([4] * 35, 10))
    assert [(c.start, c.end) for batch in own.batches[5:8] for c in batch.chunks] == [(39, 40), (0, 41), (41, 42)]
    assert_right(request, needs)


@pytest.mark.parametrize(
    ("change", "cached"),
    [({}, 48), ({"second": 2}, 0), ({"second": 2, "both_ways": False}, 16), ({"grid": 4}, 0), ({"first": 2}, 0)],
)
def test_a_prefix_with_images_is_reused_as_far_as_they_are_the_same(change, cached):
    own, usual = Simulation(), {"first": 1, "second": 1, "both_ways": change.get("both_ways", True)}
    (first,) = own.finish(with_images([8] * 30, **usual, max_new_tokens=25))
    (second,) = own.finish(with_images(list(first.tokens), **usual | change, max_new_tokens=3))
    assert second.cached_tokens == cached
    assert_right(second, Needs())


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
    own.queued = [(own.queued[0][0], [NOT_FINITE])]
    own.finish()
    assert broken.finish_reason == "not_finite" and own.finish(Request(list(range(40)), 1))[0].cached_tokens == 0
