import pytest
import torch

from aoquant import Decoder
from aoquant.engine.decoder import RowDecoder
from aoquant.engine.prompts import Prompts
from aoquant.engine.sampler import Sampler
from aoquant.engine.settings import Sampling, Settings
from tests.engine.batches import lively
from tests.tiny_models import tokens

ROWS = 20000
SHARES = [0.1, 0.4, 0.05, 0.3, 0.15]


def shared(sampling):
    return Settings(1, sampling=Sampling(**{"temperature": 1.0} | sampling))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, [share**2 for share in SHARES]),
        ({"temperature": 1e-50}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 99}, SHARES),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0.75, "top_k": 3}, [0, 0.4, 0, 0.3, 0]),  # top-p counts what top-k left
        ({"top_p": 0.0}, [0, 1, 0, 0, 0]),
        ({"repetition_penalty": 2.0}, [0.1, 0.4**2, 0.05, 0.3, 0.15]),  # token 3 is only padding
        ({"ends": (1, 7), "min_new_tokens": 1}, [0.1, 0, 0.05, 0.3, 0.15]),
    ],
    ids=str,
)
def test_tokens_come_as_often_as_they_should(settings, expected):
    sampler = Sampler(ROWS, len(SHARES), 3, torch.device("cpu"))
    prompts = Prompts(torch.tensor([[3, 1]]).expand(ROWS, 2), torch.ones(ROWS, dtype=torch.long))
    sampler.start(prompts, Settings(1, **settings, sampling=Sampling(1.0)) if "ends" in settings else shared(settings))
    sampler.draw()
    sampler.pick(torch.tensor(SHARES).log().expand(ROWS, -1))
    found, expected = sampler.tokens[:, 2].bincount(minlength=5) / ROWS, torch.tensor(expected) / sum(expected)
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / ROWS).sqrt()).all()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 3.0, "top_k": 0},
        {"temperature": 3.0, "top_k": 140, "top_p": 0.9},
        {"top_k": 7, "top_p": 0.8, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_a_seed_gives_what_transformers_draws_from_it(options, recordings):
    model = lively("llama")
    torch.manual_seed(5)
    expected = model.generate(tokens(), max_new_tokens=8, do_sample=True, **options)
    decoder, state = Decoder(model, compile=False), torch.get_rng_state()
    assert torch.equal(decoder.generate(tokens(), max_new_tokens=8, seed=5, **options), expected)
    assert not torch.equal(decoder.generate(tokens(), max_new_tokens=8, seed=6, **options), expected)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert torch.equal(decoder.generate(tokens(), max_new_tokens=8, **options), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_row_with_its_own_sampling_is_the_same_in_any_batch(device, request):
    if device == "cpu":
        request.getfixturevalue("recordings")
    model = lively("llama").to(device)
    decoder = RowDecoder(model, 32, compile=False)

    def new(rows, samplings, count=8):
        return torch.tensor(list(decoder.columns(rows, Settings(count, sampling=tuple(samplings))))).T.tolist()

    rows = [tokens(1, length)[0].tolist() for length in (3, 9, 5, 5)]
    samplings = [
        Sampling(repetition_penalty=1.5),
        Sampling(2.0, 9, seed=1),
        *(Sampling(3, 0, 0.9, 1, n) for n in (2, 3)),
    ]
    together = new(rows, samplings)
    assert together == [new([row], [own])[0] for row, own in zip(rows, samplings, strict=True)]
    greedy = model.generate(torch.tensor(rows[:1], device=device), max_new_tokens=8, repetition_penalty=1.5)
    assert together[0] == greedy[0, 3:].tolist() and together[2] != together[3]
    resumed = new([row + own[:3] for row, own in zip(rows, together, strict=True)], samplings, 5)
    assert resumed == [own[3:] for own in together] and decoder.path != "plain"


def test_rows_own_seeds_draw_fairly_and_a_greedy_row_takes_the_first_of_a_tie():
    count, shares = 2000, torch.tensor([0.1, 0.45, 0.45])
    sampler = Sampler(2 * count, 3, 3, torch.device("cpu"))
    rows = [Sampling()] * count + [Sampling(1.0, seed=seed) for seed in range(count)]
    zeros = torch.zeros(2 * count, dtype=torch.long)
    sampler.start(Prompts(zeros[:, None], zeros), Settings(2, sampling=tuple(rows)))
    for _ in range(2):
        sampler.draw()
        sampler.pick(shares.log().expand(2 * count, -1))
        sampler.length += 1
    greedy, sampled = sampler.tokens[:, 1:].split(count)
    assert (greedy == 1).all()
    found, expected = (3 * sampled[:, 0] + sampled[:, 1]).bincount(minlength=9) / count, shares.outer(shares).flatten()
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()
