from dataclasses import replace

import pytest
import torch

from aoquant import Decoder, apply_quant, report
from aoquant.checkpoint.load.dummy import find_config, random_model
from aoquant.checkpoint.load.empty import empty_model
from aoquant.engine.engine import Engine
from aoquant.engine.timing import Timing, bytes_per_step, cache_bytes_per_step, finish_batch, start_batch, time_batch
from aoquant.models import shapes
from tests.engine.batches import lively
from tests.engine.families.tiny import config as tiny_config
from tests.tiny_models import tiny, tokens


def test_the_figures_are_sglangs():
    assert Timing(2, 10, 0.5, [0.125, 1.125, 0.25]).to_dict() == {
        **{"batch_size": 2, "input_len": 10, "output_len": 4, "prefill_latency": 0.5, "prefill_throughput": 40},
        **{"median_decode_latency": 0.25, "median_decode_throughput": 8, "total_latency": 2, "overall_throughput": 14},
    }


def test_a_step_reads_the_head_and_the_chosen_experts_but_no_table():
    def size(*modules):
        return 4 * sum(parameter.numel() for module in modules for parameter in module.parameters())

    model = tiny("mixtral")
    whole, experts = size(model) - size(model.model.embed_tokens), size(*(x.mlp.experts for x in model.model.layers))
    assert [bytes_per_step(model, batch) for batch in (1, 2, 99)] == [whole - experts / 2, whole - experts / 4, whole]
    tied = tiny("gpt2")
    assert bytes_per_step(tied, 1) == size(tied) - size(tied.transformer.wpe)
    llava = tiny("llava")
    assert bytes_per_step(llava, 1) == pytest.approx(size(llava.model.language_model), rel=0.01)


# From each shape's sizes: billions of parameters and of those that a token uses, and its cache's bytes at 8,192 tokens
PUBLISHED = {
    "qwen3.5-9b": (8.95, 7.94, 8 * 8192 * 4096 + 24 * 2 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)),
    "qwen3.8-27b": (26.90, 25.62, 16 * 8192 * 4096 + 48 * 2 * (48 * 128 * 128 * 4 + 10240 * 3 * 2)),
    "qwen3.6-35b-a3b": (34.66, 2.95, 10 * 8192 * 2048 + 30 * 2 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)),
    "gemma-4-31b": (30.70, 30.70, 10 * 8192 * 4 * 2048 + 50 * 1024 * 16 * 1024),
    "gemma-4-26b-a4b": (25.23, 3.82, 5 * 8192 * 2 * 2048 + 25 * 1024 * 8 * 1024),
    "gpt-oss-20b": (20.91, 3.61, 12 * (8192 + 128) * 8 * 256),
    "glm-4.7-flash": (29.94, 3.58, 47 * 8192 * 576 * 2),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_bytes_of_a_built_in_shape(name):
    (model, _), (total, active, cache) = empty_model(name), PUBLISHED[name]
    assert model.num_parameters() / 1e9 == pytest.approx(total, abs=0.006)
    assert bytes_per_step(model, 1) / 2e9 == pytest.approx(active, abs=0.006)
    assert cache_bytes_per_step(model, 2, 8192) == 2 * cache


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_built_in_shape_is_built_and_timed(name, monkeypatch):
    narrow = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 256, "num_hidden_layers": 6}
    narrow |= {"moe_intermediate_size": 64} if "moe_intermediate_size" in shapes.SHAPES[name] else {}
    monkeypatch.setitem(shapes.SHAPES, name, shapes.SHAPES[name] | narrow)
    model = random_model(find_config(name, dummy=True), "int4wo-128", torch.device("cpu"))
    assert len(time_batch(engine := Engine(model, 16), 2, 5, 3).steps) == 2 and engine.runner.path == "paged"


def test_a_vision_language_config_gets_random_weights_too():
    model = random_model(tiny_config("ministral3_vl"), "int8wo", torch.device("cpu"))
    assert len(time_batch(engine := Engine(model, 16), 1, 5, 2).steps) == 1 and engine.runner.path == "paged"
    assert cache_bytes_per_step(model, 1, 5, fp8_kv=True) == 2 * 5 * 2 * 2 * 32
    assert cache_bytes_per_step(tiny("gpt2"), 1, 5) is None


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt2", "gpt_oss"])
def test_a_random_model_is_quantized_as_a_real_one(family):
    real = apply_quant(tiny(family, torch.bfloat16), "int4wo-32")
    dummy = random_model(real.config, "int4wo-32", torch.device("cpu"))
    ours, theirs = ([replace(weight, error=None) for weight in report(model).weights] for model in (dummy, real))
    assert ours == theirs and report(dummy).bytes_after == report(real).bytes_after
    assert Decoder(dummy).generate(tokens(), max_new_tokens=2, eos_token_id=None).shape == (2, 9)


@pytest.mark.parametrize("path", ["paged", "plain", "captured"])
def test_a_timed_batch_reads_every_prompt_afresh_and_then_decodes_as_one(path, request, monkeypatch):
    if path == "captured":
        request.getfixturevalue("recordings")
    model, steps = lively("llama" if path == "paged" else "gemma"), []
    engine = Engine(model, 150, False, max_batch_tokens=100, cached_tokens=4096)
    time_batch(engine, 3, 140, 5)
    forward = engine.runner.forward
    monkeypatch.setattr(engine.runner, "forward", lambda batch, last: steps.append(batch) or forward(batch, last))
    assert len(time_batch(engine, 3, 140, 5).steps) == 4 and engine.runner.path == path
    assert sum(chunk.count for batch in steps[:-4] for chunk in batch.chunks) == 3 * 140
    assert [[chunk.start for chunk in batch.chunks] for batch in steps[-4:]] == [[at] * 3 for at in range(140, 144)]
    with engine.running():
        finish_batch(engine, requests := start_batch(engine, tokens().tolist(), 4))
    assert [each.tokens for each in requests] == model.generate(tokens(), max_new_tokens=4).tolist()


def test_a_batch_that_cannot_run_as_one_or_is_broken_is_not_timed():
    model = lively("llama")
    with pytest.raises(ValueError, match="max_num_seqs, 2"):
        time_batch(Engine(model, 16, max_num_seqs=2), 3, 4, 2)
    with pytest.raises(torch.OutOfMemoryError, match="3 sequences of 6 tokens"):
        time_batch(Engine(model, 16, num_pages=2), 3, 4, 2)
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(RuntimeError, match="NaN or infinite"):
        time_batch(Engine(model, 16), 3, 4, 1)
