import pytest
import torch
import transformers

from aoquant.models import shapes

# The hub name, and its published billions of parameters.
PUBLISHED = {
    "llama-3-8b": ("meta-llama/Meta-Llama-3-8B-Instruct", 8.03),
    "qwen2.5-0.5b": ("Qwen/Qwen2.5-0.5B", 0.494),
    "llama-3-70b": ("meta-llama/Meta-Llama-3-70B", 70.6),
    "qwen1.5-moe": ("Qwen/Qwen1.5-MoE-A2.7B-Chat", 14.3),
    "mixtral-8x7b": ("mistralai/Mixtral-8x7B-Instruct-v0.1", 46.7),
    "qwen3-30b-a3b": ("Qwen/Qwen3-30B-A3B", 30.5),
}


@pytest.mark.parametrize("name", shapes.SHAPES)
def test_a_shape_has_its_models_parameter_count(name):
    hub_name, billions = PUBLISHED[name]
    assert shapes.find(hub_name) is shapes.find(name.upper()) is shapes.SHAPES[name]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**shapes.find(name)))
    assert float(f"{model.num_parameters() / 1e9:.3g}") == billions


@pytest.mark.parametrize("name", ["", "someone/llama-3-8b", "Qwen/Qwen2.5-0.5B-AWQ", "llama-3-8"])
def test_other_names_are_not_guessed_at(name):
    assert shapes.find(name) is None
