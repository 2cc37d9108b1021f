import pytest
import torch
import transformers

from aoquant.engine.batch_invariance import why_not_batched
from tests.tiny_models import tiny


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "mamba"])
def test_usual_models_can_be_batched_in_bfloat16(family):
    assert why_not_batched(tiny(family, torch.bfloat16), 512) is None


def test_a_model_that_counts_positions_from_the_padding_cannot():
    config = transformers.BartConfig(vocab_size=64, d_model=32, decoder_layers=1, decoder_ffn_dim=32)
    assert "padding" in why_not_batched(transformers.BartForCausalLM(config).eval(), 512)


def test_rotary_frequencies_that_follow_the_length_matter_only_once_they_change():
    model = tiny("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert why_not_batched(model, 512) is None and "past 512 tokens" in why_not_batched(model, 513)
