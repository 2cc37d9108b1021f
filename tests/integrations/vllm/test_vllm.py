"""A real model, saved in each format and run by vLLM.

AOQUANT_TEST_VLLM=/path/to/venv/bin/python pytest -m slow -s tests/integrations/vllm
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

import aoquant
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor

PYTHON = os.environ.get("AOQUANT_TEST_VLLM")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.real,
    pytest.mark.skipif(not PYTHON, reason="AOQUANT_TEST_VLLM does not name a Python that has vLLM"),
]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Why is the sky blue? Because", "Once upon a time,"]
LENGTH = 12
# One process that talks to no other machine.
ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
ENVIRONMENT |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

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


def ask(folder, dtype):
    request, answers = folder / "request.json", folder / "answers.json"
    request.write_text(json.dumps({"folder": str(folder), "dtype": dtype, "prompts": PROMPTS, "length": LENGTH}))
    command = [PYTHON, Path(__file__).with_name("answer.py"), request, answers]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"vLLM failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    return json.loads(answers.read_text())


@pytest.mark.parametrize("case", CASES)
def test_vllm_gives_our_tokens_and_log_probabilities(case, tmp_path):
    config, format, dtype, allowed = CASES[case]
    model = quantized(config)
    aoquant.save(model, tmp_path, format=format)
    result = ask(tmp_path, dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    assert [answer["prompt"] for answer in result["answers"]] == tokenizer(PROMPTS).input_ids

    # Our model reads vLLM's text, so that one near tie does not send the two down different paths.
    with torch.no_grad():
        texts = [torch.tensor([answer["prompt"] + answer["tokens"][:-1]]) for answer in result["answers"]]
        ours = torch.cat([model(ids).logits[0, -LENGTH:].log_softmax(1) for ids in texts])
    tokens, theirs = (torch.tensor([a[key] for a in result["answers"]]).flatten() for key in ("tokens", "logprobs"))
    chosen = ours[torch.arange(len(tokens)), tokens]
    same, difference = (ours.argmax(1) == tokens).sum(), (chosen - theirs).abs().mean()
    print(f"\n{case}: {same} of {len(tokens)} tokens, {difference:.1e} apart; stand-ins: {result['stand_ins']}")
    assert difference < allowed
    assert (ours.amax(1) - chosen).max() < 4 * allowed, "vLLM chose another token where there is no near tie"


def test_vllm_refuses_gptq_with_zero_points(tmp_path):
    """If this fails, the note in the GPTQ writer and the table in docs/formats.md are out of date."""
    aoquant.save(quantized("int4wo-128"), tmp_path, format="gptq")
    with pytest.raises(RuntimeError, match="Unsupported quantization config: bits=4, sym=False"):
        ask(tmp_path, "float16")
