import pytest
import torch
import transformers

from aoquant.models import shapes

# The hub name, and the billions of parameters in its text decoder.
PUBLISHED = {
    "llama-3-8b": ("meta-llama/Meta-Llama-3-8B-Instruct", 8.03),
    "qwen2.5-0.5b": ("Qwen/Qwen2.5-0.5B", 0.494),
    "llama-3-70b": ("meta-llama/Meta-Llama-3-70B", 70.6),
    "qwen1.5-moe": ("Qwen/Qwen1.5-MoE-A2.7B-Chat", 14.3),
    "mixtral-8x7b": ("mistralai/Mixtral-8x7B-Instruct-v0.1", 46.7),
    "qwen3-30b-a3b": ("Qwen/Qwen3-30B-A3B", 30.5),
    "llama-3.2-1b": ("meta-llama/Llama-3.2-1B-Instruct", 1.24),
    "qwen3.5-9b": ("Qwen/Qwen3.5-9B", 8.95),
    "qwen3.8-27b": ("Qwen/Qwen3.8-27B", 26.9),
    "qwen3.6-35b-a3b": ("Qwen/Qwen3.6-35B-A3B", 34.7),
    "gemma-4-31b": ("google/gemma-4-31B-it", 30.7),
    "gemma-4-26b-a4b": ("google/gemma-4-26B-A4B-it", 25.2),
    "gpt-oss-20b": ("openai/gpt-oss-20b", 20.9),
    "glm-4.7-flash": ("zai-org/GLM-4.7-Flash", 29.9),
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
