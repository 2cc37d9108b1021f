"""The engine on the plain-torch runner, in float32, against transformers' own loop."""

import math
import random

import pytest
import torch

from aoquant import apply_quant
from aoquant.engine import families
from aoquant.engine.engine import Engine
from aoquant.engine.request import Request
from tests.engine.batches import lively
from tests.engine.families import tiny
from tests.tiny_models import VOCABULARY

pytestmark = pytest.mark.filterwarnings("error:the .* step failed")


def alone(model, request):
    ids = torch.tensor([request.tokens[: request.prompt_length]])
    options = {"max_new_tokens": request.max_new_tokens, "eos_token_id": list(request.eos_token_ids) or None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()


@pytest.mark.parametrize("seed", range(len(tiny.TEXT_MODELS)))
def test_greedy_tokens_under_random_arrivals_chunks_cancellations_prefixes_and_few_pages(seed):
    rng, model = random.Random(seed), tiny.build(list(tiny.TEXT_MODELS)[seed])
    model = apply_quant(model, "int4wo-32", kernel="reference") if seed % 3 == 0 else model
    limits = {"max_num_seqs": rng.randint(2, 6), "max_batch_tokens": rng.choice([3, 16, 37, 200])}
    needs, pages = families.read(model).needs, rng.choice([5, 7, None])  # five hold the longest request
    num_pages = pages and math.ceil(pages * (1 + needs.window_cost) + needs.slot_cost)
    engine = Engine(model, 128, **limits, num_pages=num_pages, cached_tokens=rng.choice([0, 64]))
    stem, requests = [rng.randrange(3, VOCABULARY) for _ in range(50)], []
    with engine.running():
        while len(requests) < 7 or engine.busy:
            if len(requests) < 7 and rng.random() < 0.4:
                prompt = stem[: rng.choice([0, 16, 32, 50])] + rng.sample(range(3, VOCABULARY), rng.randint(1, 9))
                requests.append(Request(prompt, rng.randint(1, 20), eos_token_ids=frozenset(range(3, 7))))
                engine.add(requests[-1])
            if requests and rng.random() < 0.03:
                engine.cancel(rng.choice(requests))
            engine.step()
        assert engine.runner.path == "paged" and engine.scheduler.pool.used == 0
    for request in requests:
        wanted = alone(model, request)
        assert request.tokens == (wanted[: len(request.tokens)] if request.finish_reason == "cancelled" else wanted)


@pytest.mark.parametrize("num_pages", [3, None])
def test_lockstep_logits_with_more_rows_than_a_step_or_the_pool_holds(num_pages):
    model = lively("llama")
    engine = Engine(model, 64, max_num_seqs=2, max_batch_tokens=16, num_pages=num_pages)
    requests = [Request(torch.randint(3, VOCABULARY, [length]).tolist(), 4, None) for length in (30, 2, 15, 20, 1)]
    with engine.running():
        for request in requests:
            engine.add(request)
        for _ in range(4):
            for request, token in zip(requests, engine.next_logits(requests).argmax(1).tolist(), strict=True):
                request.tokens.append(token)
    assert [request.tokens for request in requests] == [alone(model, request) for request in requests]
