"""A step's masks, against llguidance's own for one matcher at a time with none of its shortcuts."""

import json
import random
from unittest import mock

import llguidance.hf
import numpy as np
import pytest
from llguidance import LLMatcher

from aoquant.serve import masks
from aoquant.serve.vocabulary import Vocabulary
from benchmarks.serving import SCHEMA
from benchmarks.serving_models import json_tokenizer

SIZE, END = 3001, 2
LARK = f"start: %json {json.dumps(SCHEMA)}"


@pytest.fixture(scope="module")
def tokenizer():
    return json_tokenizer(SIZE)


@pytest.fixture
def compiled(tokenizer):
    exact = Vocabulary(tokenizer, SIZE, [END]).exact
    threads = masks.MaskThreads(exact)
    return lambda: masks.Grammar(LARK, threads)


def test_masks_side_by_side_and_timed_are_those_of_one_matcher_alone(tokenizer, compiled):
    plain, rng = llguidance.hf.from_tokenizer(tokenizer, SIZE, END, slices=[]), random.Random(0)
    choices = compiled().for_request(3)
    ours, alone = [choices.start() for _ in range(5)], [LLMatcher(plain, LARK) for _ in range(5)]
    ours[2]._to_time, tokens = 100, [[]] * 5
    for _ in range(150):
        found = ours[0].advance_all(ours, tokens)
        assert found == [each.compute_bitmask() for each in alone]
        bits = [np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little") for mask in found]
        tokens = [[int(rng.choice(own.nonzero()[0]))] for own in bits]
        assert all(each.consume_tokens(own) for each, own in zip(alone, tokens, strict=True))


def test_a_matcher_that_fails_leaves_the_others_their_masks(compiled):
    matchers = [compiled().for_request(1).start() for _ in range(3)]
    first, failure, last = matchers[0].advance_all(matchers, [[], [END], []])
    assert isinstance(failure, ValueError) and any(first) and first == last


def test_only_the_slow_grammar_of_a_slow_step_is_blamed(compiled, monkeypatch):
    quick, slow = compiled(), compiled()
    matchers = [quick.for_request(1).start(), slow.for_request(1).start()]
    with monkeypatch.context() as patch:
        patch.setattr(masks, "_MASK_SECONDS_PER_TOKEN", 0)
        assert not any(isinstance(each, ValueError) for each in matchers[0].advance_all(matchers, [[], []]))
    monkeypatch.setattr(masks.time, "thread_time", iter([0, 0, 0, 1]).__next__)
    mask, failure = matchers[0].advance_all(matchers, [[], []])
    assert any(mask) and "takes too long" in str(failure) and (quick.is_too_slow, slow.is_too_slow) == (False, True)


@pytest.mark.parametrize(("seconds", "choices", "more"), [(0, 3, 3), (0, 128, 16), (0.009, 3, 2), (0.5, 3, 0)])
def test_choices_have_their_own_matchers_as_far_as_that_is_quick(compiled, seconds, choices, more, monkeypatch):
    monkeypatch.setattr(masks.time, "thread_time", iter([0, seconds]).__next__)
    grammar = compiled()
    monkeypatch.setattr(masks, "LLMatcher", spy := mock.Mock(wraps=LLMatcher))
    own = grammar.for_request(choices)
    matchers = [own.start() for _ in range(choices)]
    (mask,) = set(map(bytes, matchers[0].advance_all(matchers, [[]] * choices)))
    assert any(mask) and spy.call_count == more


def test_a_quick_matcher_goes_back_to_the_thread_pool(compiled, monkeypatch):
    matchers = [compiled().for_request(1).start()]
    with monkeypatch.context() as patch:
        patch.setattr(masks, "_MASK_SECONDS_PER_TOKEN", 0)
        matchers[0].advance_all(matchers, [[]])
    monkeypatch.setattr(masks.MaskThreads, "__call__", pool := mock.Mock(return_value=[b"\1"]))
    for _ in range(masks._TIMED_MASKS + 1):
        matchers[0].advance_all(matchers, [[]])
    assert pool.call_count == 1
