import pytest
import torch

from aoquant import Decoder
from aoquant.decode.prompts import Prompts
from aoquant.decode.sampler import Sampler
from aoquant.decode.settings import Settings
from tests.decode.batches import lively
from tests.models import tokens

ROWS = 20000
SHARES = [0.1, 0.4, 0.05, 0.3, 0.15]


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
    sampler.start(prompts, Settings(1, **{"temperature": 1.0} | settings))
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
