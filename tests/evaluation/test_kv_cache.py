"""What an fp8 KV cache costs, against transformers' own attention over a cache that rounds."""

from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

import aoquant
from aoquant.kernels.cuda.attention.fp8_cache import round_trip
from tests.engine.families import tiny
from tests.tiny_models import tiny as other_tiny


class RoundingCache(DynamicCache):
    def update(self, keys, values, *rest, **options):
        return super().update(round_trip(keys), round_trip(values), *rest, **options)


def random_ids(model, count):
    return torch.randint(3, min(64, model.get_input_embeddings().num_embeddings), (count,))


@pytest.mark.parametrize(
    ("family", "device"),
    [
        ("llama", "cpu"),
        ("gemma3", "cpu"),
        ("qwen3_5", "cpu"),
        pytest.param("llama", "cuda", marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_the_cost_is_that_of_a_cache_that_rounds(family, device):
    model = tiny.build(family, torch.float32).to(device)
    ids = random_ids(model, 80)
    result = aoquant.evaluate(model, ids, reference=model, window=40, kv_cache_dtype="fp8")

    rows = ids.view(2, 40).to(device)
    exact = model(rows).logits[:, :-1].double().log_softmax(-1)
    rounded = model(rows, past_key_values=RoundingCache(config=model.config)).logits[:, :-1].double().log_softmax(-1)
    kl = (exact.exp() * (exact - rounded)).sum(-1).mean(1).tolist()
    assert min(kl) > 1e-5 and result.samples["kl"] == pytest.approx(kl, rel=0.05)  # a last bit may tip a few codes
    assert result.reference_perplexity == aoquant.evaluate(model, ids, window=40).perplexity and not result.layers


def test_compare_gives_the_cache_a_row_and_every_config_the_cache(monkeypatch):
    monkeypatch.setattr("aoquant.evaluation.speed._SECONDS", 0)
    model = tiny.build("llama", torch.float32)
    ids = random_ids(model, 40)
    found = aoquant.compare(model, ["none", "int8wo"], ids, kv_cache_dtype="fp8", kernel="reference")
    assert [row.config for row in found.rows] == ["float32", "none + fp8 KV", "int8wo + fp8 KV"]
    assert found.rows[1].quality.kl == aoquant.evaluate(model, ids, reference=model, kv_cache_dtype="fp8").kl
    assert found.rows[2].quality.kl > aoquant.compare(model, ["int8wo"], ids, kernel="reference").rows[1].quality.kl


def test_what_has_no_fp8_cache_is_refused():
    for model in other_tiny("gpt2"), tiny.build("deepseek_v3", torch.float32), torch.nn.Embedding(8, 8):
        with pytest.raises(ValueError, match=r"cannot be in fp8: .* Leave kv_cache_dtype out"):
            aoquant.evaluate(model, [3, 4, 5], kv_cache_dtype="fp8")
    with pytest.raises(ValueError, match='must be "auto" or "fp8"'):
        aoquant.evaluate(model, [3, 4, 5], kv_cache_dtype="int4")
    with pytest.raises(ValueError, match="a compiled step has no fp8"):
        aoquant.compare(model, ["int8wo"], [3, 4, 5], kv_cache_dtype="fp8", compile=True)


@pytest.mark.real
@pytest.mark.slow
def test_the_cache_adds_under_a_hundredth_of_kl_divergence_on_smollm2():
    model = aoquant.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    text = Path(__file__).parents[2].joinpath("docs", "engine.md")
    result = aoquant.evaluate(model, text, reference=model, window=1024, limit=2, kv_cache_dtype="fp8")
    assert result.tokens == 2046 and 0 < result.kl <= 0.01
