"""The sampler, in plain torch and as a kernel, against transformers' processors in float64."""

import gc
import math
import random
import weakref
from dataclasses import replace

import pytest
import torch
import transformers

from aoquant.engine import sampler as module
from aoquant.engine.request import NOT_FINITE, Request, Sampling
from aoquant.engine.sampler import Sampler
from aoquant.engine.torch_sampling import gumbel
from tests.kernels.cuda.emulator import emulate

ON_GPU = [pytest.param(path, marks=pytest.mark.gpu) for path in ("cuda-torch", "cuda-kernel")]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHARES = [0.1, 0.4, 0.05, 0.3, 0.15]


@pytest.fixture(params=["cpu-torch", "cpu-kernel", *ON_GPU])
def device(request, monkeypatch):
    """A device, with the other path taken away."""
    kind, path = request.param.split("-")
    if path == "torch":
        monkeypatch.setattr(module, "_kernel_for", lambda logits: None)
    else:
        monkeypatch.delattr(module.torch_sampling, "sample")
    if request.param == "cpu-kernel":
        emulate(monkeypatch)
    return torch.device(kind)


def ask(sampling, prompt=(0,), **options):
    return Request(list(prompt), 100, sampling, **options)


def step(sampler, logits, requests):
    for request in requests:
        request.pending += 1
    return sampler(logits, requests)


def commit(requests, sampled):
    for request, token in zip(requests, sampled.tolist(), strict=True):
        request.tokens.append(token)
        request.pending -= 1


def processed(logits, request):
    """The scores that transformers would draw the request's next token from, with the ties that it splits kept."""
    own, scores = request.sampling, logits.cpu().float()[None]
    ids = torch.tensor([[token for token in request.tokens if token < len(logits)]], dtype=torch.long)
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(own.repetition_penalty))(ids, scores).double()
    if len(request.new_tokens) < request.min_new_tokens:
        scores[0, [end for end in request.eos_token_ids if end < len(logits)]] = -math.inf
    scores = left = scores / (own.temperature or 1)
    if own.top_k:
        left = transformers.TopKLogitsWarper(own.top_k)(ids, left)
    if own.top_p < 1:
        left = transformers.TopPLogitsWarper(own.top_p)(ids, left)
    left = transformers.MinPLogitsWarper(own.min_p)(ids, left)
    return scores[0].where(scores[0] >= left[left.isfinite()].min(), -math.inf)


def expected(logits, request):
    scores, own = processed(logits, request), request.sampling
    if own.temperature:
        scores = scores - scores.max() + gumbel([own.seed], [len(request.tokens)], torch.arange(len(scores)))[0]
    return int(scores.argmax())


def random_request(rng, vocabulary):
    sampling = Sampling(
        temperature=rng.choice([0, 1e-20, 0.6, 1, 3, 1e20]),
        top_k=rng.choice([0, 0, 1, 5, 50, 700, 10**12]),
        top_p=rng.choice([1, 1, 0.93, 0.31]),
        min_p=rng.choice([0, 0, 0.07]),
        repetition_penalty=rng.choice([1, 1, 1.7, 0.5]),
        seed=rng.randrange(-(2**70), 2**70),
    )
    if sampling.temperature == 1e20:  # only float64 could tell such tokens' probabilities apart
        sampling = replace(sampling, top_p=1)
    prompt = [rng.randrange(vocabulary + 9) for _ in range(vocabulary // 3)] + [0]
    ends = frozenset(range(1, vocabulary + 9, 2))
    return ask(sampling, prompt, eos_token_ids=ends, min_new_tokens=rng.choice([0, 1, 9]))


@pytest.mark.parametrize(("vocabulary", "dtype"), list(zip([9001, 2048, 259], DTYPES, strict=True)), ids=str)
def test_each_row_gets_the_winner_among_the_tokens_that_transformers_keeps(device, vocabulary, dtype, request):
    rng, generator, sampler = random.Random(vocabulary), torch.Generator().manual_seed(0), Sampler()
    count = 8 if request.node.callspec.params["device"] == "cpu-kernel" else 100 if device.type == "cuda" else 30
    requests = [random_request(rng, vocabulary) for _ in range(count)]
    for batch in requests, requests, requests[:1], requests[2::-1]:
        spread = torch.tensor([[rng.choice([0.3, 4])] for _ in batch])
        logits = (torch.randn(len(batch), vocabulary, generator=generator) * spread + rng.choice([-20, 0])).to(dtype)
        wanted = [expected(*pair) for pair in zip(logits, batch, strict=True)]
        sampled = step(sampler, logits.to(device), batch)
        assert sampled.tolist() == sampled.tokens.tolist() == wanted
        commit(batch, sampled)


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "options"),
    [
        (128256, torch.bfloat16, {"top_k": 50}),
        (128256, torch.float16, {"top_k": 50, "top_p": 0.8}),
        (270001, torch.float32, {"top_k": 20}),
        (3001, torch.float32, {"top_k": 100}),
        (3001, torch.bfloat16, {"top_k": 9, "repetition_penalty": 1.01}),
        (3001, torch.float16, {"top_p": 0.4}),
        (3001, torch.bfloat16, {"min_p": 0.1}),
    ],
    ids=str,
)
def test_the_last_kept_token_can_win_and_the_next_cannot(device, vocabulary, dtype, options):
    logits = (2 * torch.randn(vocabulary, generator=torch.Generator().manual_seed(1))).to(dtype)
    sampling, prompt = Sampling(1.0, **options), range(0, vocabulary, 2) if "repetition_penalty" in options else [0]
    count = int(processed(logits, ask(sampling, prompt)).isfinite().sum())
    uncut = processed(logits, ask(Sampling(repetition_penalty=sampling.repetition_penalty), prompt))
    scores, ids = uncut.topk(count + 1)
    winners = (scores + gumbel(range(5000), [len(prompt)] * 5000, ids)).argmax(1).tolist()
    requests = [ask(replace(sampling, seed=winners.index(rank)), prompt) for rank in (count - 1, count)]
    wanted = [expected(logits, request) for request in requests]
    assert step(Sampler(), logits.to(device).expand(2, -1), requests).tolist() == wanted
    assert wanted[0] == ids[-2] and wanted[1] != ids[-1]


def assert_frequencies(outcomes, weights):
    shares = torch.as_tensor(weights).double() / sum(weights)
    found = outcomes.cpu().bincount(minlength=len(shares)) / len(outcomes)
    assert ((found - shares).abs() <= 4.5 * (shares * (1 - shares) / len(outcomes)).sqrt()).all()


@pytest.mark.parametrize("device", ["cpu-torch", *ON_GPU], indirect=True)
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, [share**2 for share in SHARES]),
        ({"temperature": 1e-50}, [0, 1, 0, 0, 0]),
        ({"temperature": math.inf, "top_k": 4}, [1, 1, 0, 1, 1]),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0.75, "top_k": 3}, [0, 0.4, 0, 0.3, 0]),  # top-p counts what top-k left
        ({"top_p": 0.75, "min_p": 0.3}, [0, 0.4, 0, 0.3, 0.15]),  # and not what min-p will leave
        ({"top_p": 0.0}, [0, 1, 0, 0, 0]),
        ({"repetition_penalty": 2.0}, [0.1, 0.4**2, 0.05, 0.3, 0.15]),
    ],
    ids=str,
)
def test_tokens_come_as_often_as_they_should(device, options, weights):
    requests = [ask(Sampling(**{"temperature": 1.0, "seed": seed} | options), [1]) for seed in range(4000)]
    logits = torch.tensor(SHARES, device=device).log().expand(len(requests), -1)
    assert_frequencies(step(Sampler(), logits, requests).tokens, weights)


def test_the_noise_is_independent_between_tokens_positions_and_seeds():
    shares, count = torch.tensor(SHARES), 20000
    for ids in torch.arange(5), torch.arange(5) << 15:
        for seeds, positions in (range(count), [7] * count), ([7] * count, range(count)):
            tokens = (shares.log() + gumbel(seeds, positions, ids)).argmax(1)
            assert_frequencies(5 * tokens[::2] + tokens[1::2], shares.outer(shares).flatten().tolist())


def test_a_long_tail_of_rare_tokens_gets_its_share():
    logits = torch.zeros(8192)
    logits[0] = math.log(len(logits) - 1)
    tokens = (logits + gumbel(range(1000), [0] * 1000, torch.arange(len(logits)))).argmax(1)
    assert_frequencies((tokens + 2047) // 2048, [4, 1, 1, 1, 1])


def test_greedy_takes_the_first_of_a_tie_and_sampling_takes_any(device):
    logits = torch.full((600,), -1.0, dtype=torch.bfloat16)
    logits[[300, 301, 599]] = torch.tensor([-0.0, 0, 0]).bfloat16()
    cuts = {"temperature": 1e-50}, {"top_k": 1}, {"top_p": 0.0}, {"top_p": 1e-9}, {"min_p": 1.0}
    samplings = [Sampling(**{"temperature": 1.0, "seed": seed} | cut) for seed, cut in enumerate(cuts)]
    tied = torch.tensor([300, 301, 599])
    wanted = tied[gumbel(range(5), [1] * 5, tied).argmax(1)].tolist()
    requests = [ask(sampling) for sampling in (Sampling(), *samplings)]
    assert step(Sampler(), logits.to(device).expand(6, -1), requests).tolist() == [300, *wanted]
    assert len(set(wanted)) > 1


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, 3, 0.9, 0.1, 1.5, 0)], ids=["greedy", "sampled"])
def test_broken_logits_are_reported_and_leave_other_rows_alone(device, sampling):
    logits = torch.zeros(6, 301, dtype=torch.float16)
    logits[0, 0], logits[1, 300], logits[2, 7], logits[3:] = math.nan, math.inf, math.nan, -math.inf
    logits[4, 7] = logits[5, 280] = -65504  # token 7 is banned
    requests = [ask(sampling, eos_token_ids=frozenset([7]), min_new_tokens=1) for _ in logits]
    sampled = step(Sampler(), logits.to(device), requests)
    assert sampled.tolist() == [NOT_FINITE] * 5 + [280]
    assert all(0 <= token < 301 for token in sampled.tokens.tolist())


def test_the_penalty_and_the_ban_count_tokens_that_the_host_has_not_read(device):
    logits = torch.tensor([[4.0, 5, 9, 4.5, 1, 1, 1]], dtype=torch.bfloat16, device=device)
    sampler = Sampler()
    requests = [ask(Sampling(repetition_penalty=2.0), [6, 99], eos_token_ids=frozenset([2, 50]), min_new_tokens=3)]
    queued = [step(sampler, logits, requests) for _ in range(5)]
    assert [sampled.tolist() for sampled in queued] == [[1], [3], [0], [2], [2]]


def test_logits_may_be_a_view(device):
    wide = torch.randn(2, 48, generator=torch.Generator().manual_seed(0)).half().to(device)
    for logits in wide[:, 1:24], wide[:, 8:31], wide[:, :46:2]:
        assert step(Sampler(), logits, [ask(Sampling()), ask(Sampling())]).tolist() == logits.argmax(1).tolist()


def test_a_requests_mask_goes_with_it(device):
    sampler, requests = Sampler(), [ask(Sampling(repetition_penalty=2.0)), ask(Sampling())]
    step(sampler, torch.zeros(2, 8, device=device), requests).tolist()
    assert sampler._rows[requests[1]].flags is None
    mask = weakref.ref(sampler._rows[requests[0]].flags)
    requests.clear()
    gc.collect()
    assert mask() is None


@pytest.mark.parametrize("device", ON_GPU, indirect=True)
def test_nothing_waits_for_the_gpu(device):
    rng, sampler = random.Random(0), Sampler()
    logits, requests = torch.randn(16, 50257, device=device).half(), [random_request(rng, 50257) for _ in range(32)]
    step(sampler, logits, requests[:16]).tolist()
    torch.cuda.set_sync_debug_mode("error")
    try:
        queued = [step(sampler, logits, requests[first : first + 16]) for first in (0, 16, 16, 8)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(sampled.tolist() == sampled.tokens.tolist() for sampled in queued)
