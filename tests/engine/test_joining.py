"""Requests that join and leave the runners which call the model's own forward pass."""

import random

import pytest
import torch
import transformers

from aoquant.engine import batch_invariance, causal
from aoquant.engine.engine import Engine
from aoquant.engine.module import static
from aoquant.engine.request import Request
from tests.engine.batches import drain, lively, padded
from tests.tiny_models import VOCABULARY

pytestmark = pytest.mark.filterwarnings("error:the .* step failed")
LENGTH = 36
_SIZES = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
_SIZES |= {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.3, "eos_token_id": None}


def other(family, **config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **config)).eval()


def counts_from_the_padding():
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "init_std": 0.3}
    ends = {"eos_token_id": None, "forced_eos_token_id": None}
    return other("bart", vocab_size=VOCABULARY, max_position_embeddings=LENGTH, **sizes, **ends)


MODELS = {
    "keys and values": lambda: lively("gpt2", n_embd=32, n_positions=LENGTH),  # a position past the last would raise
    "sliding window": lambda: other(
        "gemma2", **_SIZES, head_dim=16, query_pre_attn_scalar=16, sliding_window=5, tie_word_embeddings=False
    ),
    "recurrent": lambda: lively("mamba", hidden_size=32),
    "hybrid": lambda: other("lfm2", **_SIZES, layer_types=["conv", "full_attention"], tie_word_embeddings=False),
}


def alone(model, request):
    prompt = torch.tensor([request.tokens[: request.prompt_length]])
    found = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=request.max_new_tokens)
    return found[0].tolist()


@pytest.fixture
def reads(monkeypatch):
    """Lists how many tokens, padding aside, the model reads each time that it starts without a cache."""
    counts, own, prefill = [], causal.OwnCacheForward.__call__, causal.StaticCacheForward.prefill

    def counted(method):
        def call(self, ids, starts, *cache):
            if not cache or cache[0] is None:
                counts.append(ids.numel() - int(starts.sum()))
            return method(self, ids, starts, *cache)

        return call

    monkeypatch.setattr(causal.OwnCacheForward, "__call__", counted(own))
    monkeypatch.setattr(causal.StaticCacheForward, "prefill", counted(prefill))
    return counts


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 2))])
@pytest.mark.parametrize(
    ("kind", "path"),
    [(kind, path) for kind in MODELS for path in ("plain", "captured")],
)
def test_each_request_gets_its_own_tokens_and_nothing_is_read_twice(kind, path, seed, reads, request, monkeypatch):
    monkeypatch.setattr("aoquant.engine.families.why_not", lambda model: "the general path is under test")
    if path == "captured":
        request.getfixturevalue("recordings")
    model, rng, requests, most_groups = MODELS[kind](), random.Random(seed), [], 0
    engine = Engine(model, LENGTH, False, max_num_seqs=6)
    with engine.running():
        if path == "plain":
            assert engine.runner._ignores_padding  # its trial is no request's reading
        if seed % 2:
            engine.warm_up()
        reads.clear()
        while len(requests) < 10 or engine.busy:
            for _ in range(rng.choice([0] * 10 + [1, 1, 3]) * (len(requests) < 10)):
                prompt = [rng.randrange(3, VOCABULARY) for _ in range(rng.choice([1, 2, 5, 9, 20, 30]))]
                requests.append(Request(prompt, rng.randint(1, min(20, LENGTH - len(prompt)))))
                engine.add(requests[-1])
            if engine.scheduler.running and rng.random() < 0.05:
                engine.cancel(rng.choice(engine.scheduler.running))
            engine.step()
            most_groups = max(most_groups, len(getattr(engine.runner, "_groups", [])))
    assert engine.runner.path == path and sum(reads) == sum(each.prompt_length for each in requests)
    assert most_groups <= 2 or kind in ("recurrent", "hybrid")  # those that run, and the newcomers
    for each in requests:
        expected = alone(model, each)
        assert each.tokens == (expected[: len(each.tokens)] if each.finish_reason == "cancelled" else expected)


@pytest.mark.parametrize("path", ["plain", "captured", "recounting"])
def test_a_short_prompt_outlasts_a_long_one_within_the_models_positions(path, request):
    if path == "captured":
        request.getfixturevalue("recordings")
    model = counts_from_the_padding() if path == "recounting" else MODELS["keys and values"]()
    _, short = drain(Engine(model, LENGTH, False), [Request([7] * (LENGTH - 2), 2), Request([5, 6], LENGTH - 2)])
    assert len(short.tokens) == LENGTH and (path == "recounting" or short.tokens == alone(model, short))


def test_a_model_that_padding_disturbs_runs_newcomers_apart():
    model = counts_from_the_padding()
    engine, requests = Engine(model, LENGTH), [Request(list(range(5, 5 + length)), 8) for length in (3, 12, 1)]
    drain(engine, requests, staggered=True)
    assert [request.tokens for request in requests] == [alone(model, request) for request in requests]


def test_padding_that_matters_only_in_long_rows_is_known():
    model = lively("llama4_text", no_rope_layers=[1, 0], floor_scale=64)
    assert batch_invariance.why_not_batched(model, 64) is None and "past 64" in batch_invariance.why_not_batched(
        model, 65
    )
    stretched = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ropes = {"full_attention": stretched, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    model = other("gemma3_text", **_SIZES, rope_parameters=ropes, max_position_embeddings=64)
    assert batch_invariance.why_rows_interact(model, 64) is None and "past 64" in batch_invariance.why_not_batched(
        model, 65
    )


@pytest.mark.parametrize("kind", ["padding", "rope", "captured padding"])
def test_rows_that_start_together_get_generates_tokens_after_the_longest_has_left(kind, request):
    if kind == "captured padding":
        request.getfixturevalue("recordings")
        model = lively(
            "llama4_text", no_rope_layers=[1, 0], floor_scale=18, attn_scale=-3.0
        )  # the scale turns negative
    elif kind == "rope":
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
        model = lively("llama", rope_parameters=rope, max_position_embeddings=12)
    else:
        model = counts_from_the_padding()
    ids, mask = padded().values()
    requests = [Request(row[seen == 1].tolist(), n) for row, seen, n in zip(ids, mask, (20, 1, 3), strict=True)]
    drain(engine := Engine(model, LENGTH, False), requests)
    model(ids[:, :1])  # resets a dynamic RoPE
    expected = model.generate(ids, attention_mask=mask, max_new_tokens=20)[:, ids.shape[1] :].tolist()
    assert [each.new_tokens for each in requests] == [expected[0], expected[1][:1], expected[2][:3]]
    assert engine.runner.path == ("captured" if "captured" in kind else "plain")


@pytest.mark.parametrize("serving", [False, True])
def test_rows_that_end_one_by_one_need_few_graphs(recordings, serving):
    model = lively("gpt2", n_layer=1)
    engine = Engine(model, 16, False, max_num_seqs=11)
    if serving:
        with engine.running():
            engine.warm_up()
        assert len(recordings) == 2
    requests = drain(engine, [Request([count], count) for count in range(3, 14)])
    assert sorted(size for size, _ in engine.runner._graphs) == ([1, 2, 4, 11] if serving else [11])
    assert len(recordings) == len(engine.runner._graphs) and requests[-1].tokens == alone(model, requests[-1])


@pytest.mark.slow
def test_a_cache_that_grows_and_rows_that_leave_need_few_compilations(traced):
    model, requests = lively("gpt2", n_layer=1), [Request([5 + row] * (1 + row), 24 - row) for row in range(10)]
    engine = Engine(model, LENGTH, True)
    drain(engine, requests, staggered=True)
    assert engine.runner.path == "compiled" and len(traced) == 2  # for one row, and for any other number
    assert [request.tokens for request in requests] == [alone(model, request) for request in requests]


def test_there_are_few_numbers_of_rows():
    sizes = {count: static._padded(count) for count in range(1, 257)}
    assert sorted({*sizes.values()}) == [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256]
    assert all(count <= size < 2 * count for count, size in sizes.items())


def test_a_newcomer_does_not_inherit_the_nans_of_its_row(recordings):
    model = lively("llama")
    model.model.embed_tokens.weight.data[159] = torch.nan
    engine, requests = Engine(model, LENGTH, False), [Request([9] * 8, 12), Request([159] * 8, 9), Request([5], 4)]
    with engine.running():
        engine.add(requests[0])
        engine.add(requests[1])
        while not requests[1].finish_reason:
            engine.step()
        engine.add(requests[2])
        while engine.busy:
            engine.step()
    assert [each.finish_reason for each in requests] == ["length", "not_finite", "length"]
    assert requests[2].tokens == alone(model, requests[2])
