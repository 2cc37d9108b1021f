from dataclasses import replace

import pytest
import torch

from aoquant import Decoder, apply_quant, report
from aoquant.checkpoint.load.dummy import random_model
from aoquant.engine.engine import Engine
from aoquant.engine.timing import Timing, bytes_per_step, finish_batch, start_batch, time_batch
from tests.engine.batches import lively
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
