"""Biases, penalties, masks and log-probabilities on every path, against the model's own logits in float64."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from aoquant.engine import logprobs, masker, paths
from aoquant.engine.drafters.session import speculating
from aoquant.engine.engine import Engine
from aoquant.engine.fused import screened_head
from aoquant.engine.request import Request, Sampling
from aoquant.engine.speculation import options
from tests.engine.arguments import AheadRunner
from tests.engine.batches import drain, lively
from tests.engine.fused.models import build
from tests.engine.speculation.models import ALWAYS, FEW, terse
from tests.tiny_models import VOCABULARY

END = 2
PROMPT = [*range(10, 47)]


@dataclass
class Sevens:
    """A grammar in which the tokens so far always add up to a multiple of 7, plus their number."""

    length: int = 6
    fails_at: int | None = None

    def allowed(self, tokens):
        if self.fails_at is not None and len(tokens) >= self.fails_at:
            raise ValueError("it is too complex")
        found = (np.arange(VOCABULARY) + sum(tokens) - len(tokens)) % 7 == 1
        return (found & (np.arange(VOCABULARY) != END)) if len(tokens) < self.length else np.arange(VOCABULARY) == END

    def start(self):
        return SevensMatcher(self, [])


@dataclass
class SevensMatcher:
    grammar: Sevens
    tokens: list

    @staticmethod
    def advance_all(matchers, tokens):
        return [each.advance(own) for each, own in zip(matchers, tokens, strict=True)]

    def advance(self, tokens):
        self.tokens += tokens
        try:
            return np.packbits(self.grammar.allowed(self.tokens), bitorder="little").tobytes()
        except ValueError as error:
            return error


def mixed(count=10):
    few = tuple((token, 30.0) for token in FEW)  # so that tokens come again
    samplings = [
        Sampling(),
        Sampling(logprobs=3, scores_prompt=True),
        Sampling(grammar=Sevens(count - 3), logprobs=0),
        Sampling(logit_bias=few, frequency_penalty=2.0, logprobs=1),
        Sampling(logit_bias=few, presence_penalty=50.0),
        Sampling(grammar=Sevens(99), frequency_penalty=-1.5, presence_penalty=0.5),
    ]
    ends = [frozenset({END} if each.grammar else ()) for each in samplings]
    return [Request(PROMPT[: 37 - 3 * row], count, *own) for row, own in enumerate(zip(samplings, ends, strict=True))]


@torch.no_grad()
def check(model, request, tolerance=1e-3):
    """Each token is the best after the adjustments, and each log-probability is the model's."""
    sampling, start = request.sampling, request.prompt_length
    raw = model(torch.tensor([request.tokens], device=model.device)).logits[0].double().cpu()
    assert request.finish_reason == ("stop" if END in request.eos_token_ids & {request.tokens[-1]} else "length")
    for position in range(start, len(request.tokens)):
        before, scores = request.tokens[start:position], raw[position - 1].clone()
        for token, bias in sampling.logit_bias:
            scores[token] += bias
        for token, times in Counter(before).items():
            scores[token] -= times * sampling.frequency_penalty + sampling.presence_penalty
        if sampling.grammar:
            scores[~torch.from_numpy(sampling.grammar.allowed(before))] = -torch.inf
        assert scores[request.tokens[position]] >= scores.max() - tolerance
    if sampling.logprobs is None:
        assert not request.logprobs
        return
    first = 1 if sampling.scores_prompt else start
    assert min(request.logprobs) == first
    for position in range(first, len(request.tokens)):
        wanted, (own, top) = raw[position - 1].log_softmax(0), request.logprobs[position]
        assert own == pytest.approx(wanted[request.tokens[position]].item(), abs=tolerance)
        values = pytest.approx([value for _, value in top], abs=tolerance)
        assert wanted.topk(sampling.logprobs).values.tolist() == values == [wanted[token].item() for token, _ in top]


@pytest.fixture
def ahead(monkeypatch):
    monkeypatch.setattr(paths, "TorchRunner", AheadRunner)


@pytest.mark.parametrize("path", ["paged", "ahead", "captured", "plain"])
def test_every_setting_beside_the_others(path, request, monkeypatch):
    monkeypatch.setattr(logprobs, "_BLOCK_VALUES", 5 * VOCABULARY)
    model = lively("llama")
    if path in ("ahead", "captured"):
        request.getfixturevalue("ahead" if path == "ahead" else "recordings")
    if path == "plain":
        model.model.layers[0].register_forward_hook(lambda *_: None)
    engine = Engine(model, 64, False, max_batch_tokens=16, cached_tokens=256)
    drain(engine, [Request(list(PROMPT), 1)])  # its prefix is held, and has no logits
    for each in drain(engine, mixed(), staggered=True):
        check(model, each)
    assert engine.runner.path == path.replace("ahead", "paged")


@pytest.mark.slow
@pytest.mark.parametrize("marlin_device", ["emulated"], indirect=True)
def test_the_emulated_fused_path(fused_device, monkeypatch):
    check_kernels("fused", fused_device, monkeypatch, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["fused", "captured", "plain"])
def test_every_setting_on_a_gpu(path, monkeypatch):
    check_kernels(path, "cuda", monkeypatch, 12)


def check_kernels(path, device, monkeypatch, count):
    monkeypatch.setattr(screened_head, "_LEAST_BYTES", 0)
    model = build("llama", device)
    if path == "captured":
        monkeypatch.setattr(paths, "why_not_fused", lambda model: "the general path is under test")
    if path == "plain":
        model.model.layers[0].register_forward_hook(lambda *_: None)
    engine = Engine(model, 64, False, max_num_seqs=8, max_batch_tokens=32)
    for each in drain(engine, mixed(count), staggered=True):
        check(model, each, tolerance=64 * torch.finfo(model.dtype).eps)  # logits of up to 8, a few roundings each
    assert engine.runner.path == path


@pytest.mark.parametrize(("top_k", "screened"), [(1, True), (3, False)])
def test_greedy_grammars_keep_the_heads_int8_copy(fused_device, top_k, screened, monkeypatch):
    """The tokens that a grammar allows are far from the best, whose logits alone are exact without its mask."""
    monkeypatch.setattr(screened_head, "_LEAST_BYTES", 0)
    monkeypatch.setattr(masker, "_MARGIN", -60)  # no row is held
    model, screen, steps = build("llama", fused_device), screened_head.ScreenedHead._screened, []

    def checked(head, copy, hidden, count, top_k, mask=None):
        before, logits = int(head._rescored), screen(head, copy, hidden, count, top_k, mask)
        if mask:
            mask(masked := torch.zeros_like(logits), -torch.inf)
            best, wanted = logits.max(1), (hidden[:count].double() @ model.lm_head.weight.double().T + masked).max(1)
            torch.testing.assert_close(best.values.double(), wanted.values, rtol=torch.finfo(logits.dtype).eps, atol=0)
            steps.append(int(head._rescored) - before)
        return logits

    monkeypatch.setattr(screened_head.ScreenedHead, "_screened", checked)
    requests = [Request([5, 6], 4, Sampling(grammar=Sevens(length)), frozenset({END})) for length in (2, 9)]
    engine = Engine(model, 64, False, max_num_seqs=4, max_batch_tokens=16)
    drain(engine, [Request([5, 7], 4, Sampling(temperature=top_k - 1.0, top_k=top_k)), *requests])
    for each in requests:
        check(model, each, tolerance=64 * torch.finfo(model.dtype).eps)
    assert engine.runner.path == "fused" and bool(steps) == screened and all(count < 30 for count in steps)


def test_a_step_is_queued_before_the_host_reads_the_tokens_that_its_masks_need(ahead):
    engine, sources = Engine(lively("llama"), 64), []
    forward = engine.runner.forward

    def spy(batch, previous):
        sources.append([chunk.source for chunk in batch.chunks])
        return forward(batch, previous)

    engine.runner.forward = spy
    drain(engine, [Request([5, 6], 4), Request([5, 7], 4, Sampling(grammar=Sevens()), frozenset({END}))])
    assert sources == [[None, None], [0, 1], [0, 1], [0, 1]]


def test_preempted_requests_and_chunks_of_one_token(ahead):
    model = lively("llama")
    for limits in {"num_pages": 7}, {"max_batch_tokens": 2}:
        for each in drain(Engine(model, 64, **limits), mixed(20)[:4]):
            check(model, each)


def test_a_pending_token_that_a_failure_drops_is_not_counted(ahead, monkeypatch):
    model, calls, score = lively("llama"), iter(range(99)), logprobs.of_sampled
    engine, requests = Engine(model, 64), mixed()
    monkeypatch.setattr(logprobs, "of_sampled", lambda *args: score(*args) if next(calls) != 3 else 1 / 0)
    with pytest.warns(UserWarning, match="goes on with the plain step"):
        drain(engine, requests)
    for each in requests:
        check(model, each)


def test_only_plain_requests_get_drafts(ahead):
    model = terse("llama")
    engine, requests = Engine(model, 64), mixed(16)
    with engine.running(), speculating(engine, options.read({"assistant_model": model, **ALWAYS}, model)):
        for each in requests:
            engine.add(each)
        while engine.busy:
            engine.step()
    assert [each.drafted > 0 for each in requests] == [True] + [False] * 5
    for each in requests:
        check(model, each)


def test_a_seeded_neighbour_draws_what_it_draws_alone():
    engine = Engine(lively("llama"), 64)
    alone, beside = (Request([5, 6], 10, Sampling(1.5, top_p=0.9, seed=3)) for _ in range(2))
    assert drain(engine, [alone])[0].tokens == drain(engine, [beside, *mixed()])[0].tokens


def test_a_grammar_that_fails_ends_its_own_request_and_says_why():
    model, failing = lively("llama"), Request([5, 6], 9, Sampling(grammar=Sevens(fails_at=2)), frozenset({END}))
    _, other = drain(Engine(model, 64), [failing, mixed()[2]])
    assert (failing.new_tokens[2:], failing.grammar_error) == ([END], "it is too complex")
    check(model, other)


def test_a_mask_does_not_hide_a_nan():
    model = lively("llama", tie_word_embeddings=False)
    model.lm_head.weight.data[0] = torch.nan
    (found,) = drain(Engine(model, 64), [Request([5, 6], 3, Sampling(grammar=Sevens()), frozenset({END}))])
    assert found.finish_reason == "not_finite"
