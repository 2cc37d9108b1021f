"""A real model, saved in each format and run by vLLM.

AOQUANT_TEST_VLLM=/path/to/venv/bin/python pytest -m slow -s tests/integrations/vllm
"""

import pytest
import torch
import transformers

import aoquant
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from tests.integrations.vllm.asking import LENGTH, PROMPTS, ask, needs_vllm, score

pytestmark = [pytest.mark.slow, pytest.mark.real, needs_vllm]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXED = {"*": "int4wo-128", "self_attn": "int8wo", "down_proj": "fp8wo", "layers.0": "none"}
# The largest mean difference in log-probability. Float32 sums agree closely and float16 ones less so. A last-bit
# difference can flip an activation's 8-bit code, which then spreads. A misread weight costs whole units.
SUMS, HALVES, ACTIVATIONS = 1e-3, 2e-2, 0.3
CASES = {
    "int4": ("int4wo-128", "compressed-tensors", "float32", SUMS),
    "int8wo": ("int8wo", "compressed-tensors", "float32", SUMS),
    "fp8wo": ("fp8wo", "compressed-tensors", "float32", SUMS),
    "mixed": (MIXED, "compressed-tensors", "float32", SUMS),
    "int8dq": ("int8dq", "compressed-tensors", "float32", ACTIVATIONS),
    "fp8dq": ("fp8dq", "compressed-tensors", "float32", ACTIVATIONS),
    "awq": ("int4wo-128", "awq", "float16", HALVES),
    "symmetric_gptq": (None, "gptq", "float16", HALVES),
}


def quantized(config):
    model = aoquant.load(NAME, torchao_config=config, dtype="float32", kernel="reference")
    if config is None:  # as most GPTQ checkpoints are, which no config string makes
        for module in model.model.layers.modules():
            if isinstance(module, torch.nn.Linear):
                groups = module.weight.detach().unflatten(1, (-1, 64))
                scales = (groups.abs().amax(2) / 7).bfloat16().half()
                codes = (groups / scales.unsqueeze(2)).round().add(8).flatten(1).to(torch.uint8)
                weight = Weight(Scheme("int4", 64), codes, scales)
                layer.install(module, "weight", QuantTensor.from_weight(weight, torch.float32, kernel="reference"))
    return model


@pytest.mark.parametrize("case", CASES)
def test_vllm_gives_our_tokens_and_log_probabilities(case, tmp_path):
    config, format, dtype, allowed = CASES[case]
    model = quantized(config)
    aoquant.save(model, tmp_path, format=format)
    result = ask(tmp_path, tmp_path, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    assert [answer["prompt"] for answer in result["answers"]] == tokenizer(PROMPTS).input_ids

    same, difference, regret = score(model, result["answers"])
    print(
        f"\n{case}: {same} of {LENGTH * len(PROMPTS)} tokens, {difference:.1e} apart; stand-ins {result['stand_ins']}"
    )
    assert difference < allowed
    assert regret < 4 * allowed, "vLLM chose another token where there is no near tie"


def test_vllm_refuses_gptq_with_zero_points(tmp_path):
    """If this fails, the note in the GPTQ writer and the table in docs/formats.md are out of date."""
    aoquant.save(quantized("int4wo-128"), tmp_path, format="gptq")
    with pytest.raises(RuntimeError, match="Unsupported quantization config: bits=4, sym=False"):
        ask(tmp_path, tmp_path, dtype="float16")
