from dataclasses import replace

import pytest
import torch

from aoquant import Decoder, apply_quant, report
from aoquant.checkpoint.load.dummy import random_model
from aoquant.engine.timing import Timing, bytes_per_step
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
