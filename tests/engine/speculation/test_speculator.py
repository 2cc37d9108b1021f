"""Speculation leaves the tokens as they are, whatever the drafter, and drafts only where that pays."""

import itertools
import random

import pytest
import torch

from aoquant import Decoder, apply_quant
from aoquant.engine.drafters.lookup import LookupDrafter
from aoquant.engine.drafters.session import speculating
from aoquant.engine.engine import Engine
from aoquant.engine.fused import draft_head
from aoquant.engine.request import Request, Sampling
from aoquant.engine.speculation import options as speculation
from aoquant.engine.speculation import policy, speculator
from aoquant.engine.torch_runner import TorchRunner
from tests.engine.arguments import AheadRunner, Streamer
from tests.engine.batches import drain, lively
from tests.engine.families import tiny
from tests.engine.speculation.models import ALWAYS, FEW, Mtp, prompts, similar, terse

pytestmark = pytest.mark.filterwarnings("error:.*(step failed|without drafts)")
LOOKUP = {"prompt_lookup_num_tokens": 7}
SAMPLED = {"temperature": 1.5, "top_k": 4, "seed": 1, "repetition_penalty": 1.4}


def drafter_options(drafter, model):
    return {"lookup": LOOKUP, "mtp": {"use_mtp": True}}.get(drafter) or {"assistant_model": similar(model)}


def model_for(name, drafter, with_mtp):
    return with_mtp(name).model if drafter == "mtp" else terse(name)


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        *itertools.product(["llama", "qwen3_moe", "qwen3_5", "gemma3", "phi3_longrope"], ["lookup", "assistant"]),
        *itertools.product(["qwen3_5", "qwen3_next", "glm4_moe"], ["mtp"]),
    ],
)
def test_the_tokens_are_those_of_plain_decoding(name, drafter, with_mtp):
    model = model_for(name, drafter, with_mtp)
    decoder, drafts = Decoder(model), drafter_options(drafter, model)
    for options in {}, SAMPLED:
        expected = decoder.generate(prompts(), max_new_tokens=20, **options)
        assert decoder.speculation is None
        assert torch.equal(decoder.generate(prompts(), max_new_tokens=20, **options, **drafts, **ALWAYS), expected)
        found = decoder.speculation
        assert 0 < found.accepted < found.drafted and found.tokens_per_step == 60 / (60 - found.accepted)


@pytest.mark.parametrize("seed", range(9))
def test_random_requests_on_few_pages_get_the_tokens_of_plain_decoding(seed, with_mtp, ahead, monkeypatch):
    rng, drafter = random.Random(seed), ["lookup", "assistant", "mtp"][seed % 3]
    model = model_for("qwen3_5" if drafter == "mtp" else ["qwen3_5", "gemma3", "llama"][seed // 3], drafter, with_mtp)
    settings = [
        (
            prompts([40])[0][: rng.choice([2, 17, 40])],
            rng.randint(1, 24),
            Sampling(rng.choice([0, 0.7]), 5, repetition_penalty=rng.choice([1, 1.5]), seed=row),
            frozenset(rng.sample(FEW, rng.randrange(2))),
            rng.choice([0, 9]),
        )
        for row in range(7)
    ]
    expected, requests = ([Request(list(prompt), *rest) for prompt, *rest in settings] for _ in range(2))
    drain(Engine(model, 99), expected)
    engine = Engine(model, 99, max_num_seqs=4, max_batch_tokens=24, num_pages=rng.choice([13, 25]), cached_tokens=99)
    wanted = speculation.read(drafter_options(drafter, model), model)
    monkeypatch.setattr(policy, "choose", lambda chances, _: [rng.randint(0, len(own)) for own in chances])
    monkeypatch.setattr(speculator.Speculator, "is_worth_waiting", lambda *_: rng.random() < 0.6)
    with engine.running(), speculating(engine, wanted):
        for request in requests:
            engine.add(request)
            for _ in range(rng.randrange(6)):
                engine.step()
        engine.cancel(requests[-2])
        while engine.busy:
            engine.step()
    for request, plain in zip(requests, expected, strict=True):
        length = len(request.tokens) if request.finish_reason == "cancelled" else None
        assert request.tokens == plain.tokens[:length]
    assert sum(request.accepted for request in requests)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_an_assistant_that_is_the_model_is_always_right_also_when_sampling(name, ahead):
    model, streamer = tiny.build(name), Streamer()
    decoder = Decoder(model)
    tokens = decoder.generate(
        prompts(), max_new_tokens=30, **SAMPLED, assistant_model=model, streamer=streamer, **ALWAYS
    )
    assert decoder.speculation.accepted == decoder.speculation.drafted > 60
    assert torch.equal(tokens, decoder.generate(prompts(), max_new_tokens=30, **SAMPLED))
    assert streamer.pieces[1:] == [*tokens[:, -30:].T.tolist(), "end"]


def chi_square(model, drafts):
    """Of 640 answers of three tokens, against their probabilities by transformers. It has 26 degrees of freedom."""
    prompt, answers, decoder = [*FEW, 5, 5, 7, 6, 6], [*itertools.product(FEW, repeat=3)], Decoder(model)
    banned = torch.ones(model.config.vocab_size, dtype=torch.bool).index_fill(0, torch.tensor(FEW), False)
    ids = torch.tensor([[*prompt, *answer] for answer in answers])
    logits = model(ids).logits[:, -4:-1].detach().masked_fill(banned, -torch.inf)
    expected = 640 * (logits / 15).softmax(2).gather(2, ids[:, -3:, None]).prod(1)[:, 0]
    options = {"temperature": 15.0, "top_k": 0, "eos_token_id": banned.nonzero()[:, 0], "min_new_tokens": 3}
    found = torch.zeros(len(answers))
    for seed in range(20):
        for row in decoder.generate([prompt] * 32, max_new_tokens=3, seed=seed, **options, **drafts, **ALWAYS):
            found[answers.index(tuple(row[-3:].tolist()))] += 1
        assert 0 < decoder.speculation.accepted < decoder.speculation.drafted == 32
    assert expected.min() > 5
    return ((found - expected) ** 2 / expected).sum()


def test_sampled_frequencies_are_the_models_and_a_biased_rule_shows(monkeypatch):
    model, limit = terse("llama", num_hidden_layers=1), 54.1  # which chance passes once in a thousand times
    assert chi_square(model, LOOKUP) < limit
    exact, rng = speculator.accepted, random.Random(0)

    def lenient(drafts, sampled):
        return [*drafts, sampled[-1]] if rng.random() < 0.3 else exact(drafts, sampled)

    monkeypatch.setattr(speculator, "accepted", lenient)
    assert chi_square(model, LOOKUP) > limit


@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
def test_drafts_that_fail_die_down_and_the_engine_runs_ahead_again(drafter, ahead, monkeypatch):
    model, steps, forward = lively("llama"), [], AheadRunner.forward
    drafts = (
        LOOKUP if drafter == "lookup" else {"assistant_model": lively("llama", num_hidden_layers=1, hidden_size=32)}
    )
    decoder = Decoder(model)

    def counting(self, batch, previous):
        steps.extend(batch.chunks * (self is decoder._engine.runner))
        return forward(self, batch, previous)

    monkeypatch.setattr(AheadRunner, "forward", counting)
    decoder.generate(list(range(160)), max_new_tokens=200, temperature=5.0 * (drafter == "lookup"), seed=0, **drafts)
    assert sum(chunk.source is None for chunk in steps) < 16


def test_the_drafts_follow_the_chances_and_the_batch():
    costs = policy.Costs(row=0.025, round=0.1)

    def counts(chance, batch, costs=costs):
        return policy.choose([[chance**depth for depth in range(1, 8)]] * batch, costs)

    assert [counts(chance, 1) for chance in (0.05, 0.4, 0.95)] == [[0], [3], [7]]
    assert [sum(counts(0.4, batch)) / batch for batch in (1, 16, 48)] == [3, 1, 0]
    assert counts(0.7, 1, costs._replace(draft=0.3)) == [2] and counts(0.4, 1, costs._replace(draft=0.3)) == [0]
    assert sum(counts(0.0, 30, None)) == 64 - 30


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prompt_lookup_num_tokens": 0}, ValueError, "prompt_lookup_num_tokens must be a whole number"),
        ({"use_mtp": "yes"}, ValueError, "True or False"),
        ({"use_mtp": True, **LOOKUP}, ValueError, "each name a drafter"),
        ({"assistant_model": "org/small"}, TypeError, "causal transformers model"),
        ({"num_assistant_tokens_schedule": "fast", **LOOKUP}, ValueError, "heuristic"),
        ({"assistant_model": lambda: lively("llama", vocab_size=99)}, ValueError, "vocabulary has 99"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        Decoder(lively("llama")).generate([5], **{k: v() if callable(v) else v for k, v in options.items()})


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("gpt2", LOOKUP, "the path is plain"),
        ("llama", {"no_repeat_ngram_size": 3, **LOOKUP}, "need the host"),
        ("llama", {"use_mtp": True}, "no MTP layer of llama"),
        ("llama", {"assistant_model": lambda: lively("gpt2")}, "the assistant cannot take the paged path"),
    ],
)
def test_drafts_that_cannot_be_had_are_reported_and_the_answer_is_the_same(family, options, reason):
    decoder, options = Decoder(lively(family)), {k: v() if callable(v) else v for k, v in options.items()}
    with pytest.warns(UserWarning, match=f"without drafts, since .*{reason}"):
        found = decoder.generate([5, 6, 5], max_new_tokens=4, **options)
    assert reason in decoder.speculation.reason and reason in str(decoder.speculation)
    plain = {"no_repeat_ngram_size": options.get("no_repeat_ngram_size")}
    assert torch.equal(found, decoder.generate([5, 6, 5], max_new_tokens=4, **plain))


@pytest.mark.parametrize(("owner", "name"), [(LookupDrafter, "draft"), (TorchRunner, "forward")])
def test_a_failure_with_drafts_costs_only_the_drafts(owner, name, monkeypatch):
    decoder, original, calls = Decoder(terse("qwen3_5")), getattr(owner, name), itertools.count()
    expected = decoder.generate(prompts(), max_new_tokens=20, **SAMPLED)

    def failing(self, first, second):
        if (name == "draft" or any(chunk.drafts for chunk in first.chunks)) and next(calls) == 2:
            raise RuntimeError("no luck")
        return original(self, first, second)

    monkeypatch.setattr(owner, name, failing)
    with pytest.warns(UserWarning, match=r"without drafts, since .* failed \(RuntimeError: no luck\)"):
        assert torch.equal(decoder.generate(prompts(), max_new_tokens=20, **SAMPLED, **LOOKUP, **ALWAYS), expected)
    assert decoder.path == "paged"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        *[("llama", "lookup"), ("llama", "assistant"), ("qwen3_moe", "lookup")],
        *[("qwen3_5", "lookup"), ("qwen3_5", "mtp"), ("qwen3_5_moe", "mtp")],
    ],
)
def test_on_the_fused_step_every_token_is_the_models_choice_up_to_rounding(name, drafter, tmp_path, monkeypatch):
    monkeypatch.setattr(draft_head, "_LEAST_BYTES", 0)
    steady = {"dtype": torch.float16, "steady": "moe" in name}
    model = Mtp(name, tmp_path, **steady).model if drafter == "mtp" else terse(name, **steady)
    drafts = drafter_options(drafter, model.cuda())
    decoder = Decoder(apply_quant(model, "int4wo-128"))
    for rows, penalty in (prompts()[1:2], 1.0), (prompts([tiny.WINDOW] * 3), 1.3):
        ids = decoder.generate(rows, max_new_tokens=48, repetition_penalty=penalty, **drafts, **ALWAYS)
        assert decoder.path == "fused" and 0 < decoder.speculation.accepted < decoder.speculation.drafted
        logits = model(ids[:, :-1], use_cache=False).logits.detach().float()
        seen = torch.nn.functional.one_hot(ids[:, :-1], logits.shape[2]).cumsum(1) > 0
        logits = torch.where(seen, torch.minimum(logits / penalty, logits * penalty), logits)[:, -48:]
        shortfall = logits.amax(2) - logits.gather(2, ids[:, -48:, None])[..., 0]
        assert shortfall.max() < 32 * torch.finfo(torch.float16).eps * logits.abs().max()


def test_drafts_that_succeed_grow_to_the_most(ahead):
    decoder = Decoder(model := lively("llama", num_hidden_layers=8))
    for layer in model.model.layers[1:]:  # so that its first layer alone is always right
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    assistant = lively("llama", num_hidden_layers=1)
    assistant.load_state_dict(model.state_dict(), strict=False)
    decoder.generate([5, 6], max_new_tokens=60, assistant_model=assistant)
    assert decoder.speculation.tokens_per_step > 5
