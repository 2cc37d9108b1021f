"""The real vLLM with `quantization="aoquant"`, against aoquant's own model. aoquant must be installed beside it.

AOQUANT_TEST_VLLM=/path/to/venv/bin/python pytest -m slow -s tests/integrations/vllm/test_plugin.py
"""

import pytest
import torch
import transformers

import aoquant
from tests.integrations.vllm.asking import LENGTH, PROMPTS, ask, needs_vllm, score

pytestmark = [pytest.mark.slow, needs_vllm]

CONFIG = "int4wo-128"
REAL = {"smollm": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
# 128 divides no rank's half of the widths of 640 and 384, so the ranks cut groups.
_SIZES = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 640, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "initializer_range": 0.05}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 384}  # so no near tie tips a router
RANDOM = {"llama": _SIZES, "qwen2_moe": _SIZES | _EXPERTS | {"shared_expert_intermediate_size": 640}}
IDS = [{"prompt_token_ids": [(7 * i * count + 3) % 512 for i in range(count)]} for count in (1, 5, 23, 70)]


def check(name, format, scratch, dtype, allowed, device="cpu", **options):
    """`allowed` is the mean difference in log-probability, which the float model is shown to exceed."""
    source = REAL.get(name, scratch / "float")
    if name in RANDOM:
        config = transformers.AutoConfig.for_model(name, **RANDOM[name])
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
        options |= {"prompts": IDS, "skip_tokenizer_init": True}
    model, served = aoquant.load(source, torchao_config=CONFIG, dtype=dtype, device_map=device), source
    if format:
        aoquant.save(model, served := scratch / format, format=format)
    else:
        options["additional_config"] = {"torchao_config": CONFIG}
    result = ask(served, scratch, quantization="aoquant", dtype=dtype, **options)
    same, difference, regret = score(model, result["answers"])
    _, from_float, _ = score(aoquant.load(source, dtype=dtype, device_map=device), result["answers"])
    print(f"\n{same} of {LENGTH * len(PROMPTS)} tokens, {difference:.1e} apart, and {from_float:.1e} from float")
    assert difference < allowed < from_float / 2
    assert regret < 4 * allowed, "vLLM chose another token where there is no near tie"
    kernel = "marlin" if device == "cuda" else "cpu"
    for layer in "qkv_proj", "o_proj", "experts" if name in ("granite", "qwen2_moe") else "gate_up_proj":
        assert any(
            f"{layer} is int4wo" in line and f"the {kernel} kernel" in line for line in result["log"].split("\n")
        )
    return result["log"]


@pytest.mark.parametrize("format", [None, "awq"], ids=["float", "awq"])
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *(pytest.param(*case, marks=pytest.mark.real) for case in [("smollm", 1), ("granite", 1), ("granite", 2)]),
        ("llama", 2),
    ],
)
def test_on_the_cpu(name, ranks, format, tmp_path):
    check(name, format, tmp_path, "float32", 2e-2, tensor_parallel_size=ranks)


def test_compiled_with_experts_on_separate_ranks(tmp_path):
    options = {"enforce_eager": False, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    check("qwen2_moe", "compressed-tensors", tmp_path, "float32", 2e-2, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "format"), [("llama", "awq"), ("qwen2_moe", None)])
def test_compiled_and_captured_on_the_gpu(name, format, tmp_path):
    log = check(name, format, tmp_path, "bfloat16", 3e-2, "cuda", enforce_eager=False, gpu_memory_utilization=0.02)
    assert "Graph capturing finished" in log
