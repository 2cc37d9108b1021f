"""Saved states, window pages and long RoPE on real runners, against transformers."""

import pytest
import torch

from aoquant import Decoder
from aoquant.engine.engine import Engine
from aoquant.engine.request import Request
from tests.engine.batches import drain
from tests.engine.families import tiny
from tests.tiny_models import tokens

pytestmark = pytest.mark.filterwarnings("error:the .* step failed")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_chats_next_turn_goes_on_from_the_answer_or_from_the_prompt(name, device):
    dtype = torch.float32 if device == "cpu" else torch.float16
    model, prompt = tiny.build(name, dtype).to(device), tokens(1, 90)[0].tolist()
    engine = Engine(model, 160, cached_tokens=160)
    (first,) = drain(engine, [Request(list(prompt), 30)])
    for start, cached in (first.tokens, 112), (prompt[:-3], 80):
        with engine.running():
            engine.add(request := Request([*start, 5, 6, 7], 1, None))
            found = engine.next_logits([request])[0].float()
            expected = model(torch.tensor([request.tokens], device=device)).logits[0, -1].float()
        assert request.cached_tokens == cached
        assert (found - expected).norm() / expected.norm() < torch.finfo(dtype).eps ** 0.5 / 2


def test_an_answer_that_passes_the_threshold_of_long_rope_is_transformers_own():
    model, prompt = tiny.build("phi3_longrope"), tokens(1, tiny.LONG_FROM - 4)
    options = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True}
    # With a cache, transformers 5.17 loses the earlier tokens at the threshold. Later versions give the same as this.
    found, expected = Decoder(model).generate(prompt, **options), model.generate(prompt, use_cache=False, **options)
    torch.testing.assert_close(torch.stack(found.logits), torch.stack(expected.logits), atol=1e-4, rtol=0)
    assert torch.equal(Decoder(model).generate(prompt, max_new_tokens=9), expected.sequences)
