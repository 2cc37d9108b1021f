"""The real vLLM with `quantization="aoquant"`, against aoquant's own model. aoquant must be installed beside it.

AOQUANT_TEST_VLLM=/path/to/venv/bin/python pytest -m slow -s tests/integrations/vllm/test_plugin.py
"""

import http.client
import json
import os
import socket
import subprocess
import time

import pytest
import torch
import transformers

import aoquant
from tests.integrations.vllm.asking import ENVIRONMENT, LENGTH, PROMPTS, PYTHON, ask, needs_vllm, score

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


@pytest.mark.real
def test_the_server_takes_the_flag(tmp_path):
    model = aoquant.load(REAL["smollm"], torchao_config="int4wo-64", dtype="float32")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--quantization aoquant --torchao-config int4wo-64 --host 127.0.0.1 --port {port} --dtype float32"
    flags += " --enforce-eager --max-model-len 128 --kv-cache-memory-bytes 134217728 --gpu-memory-utilization 0.15"
    command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", REAL["smollm"], *flags.split()]
    environment = os.environ | ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    body = {"prompt": PROMPTS, "max_tokens": LENGTH, "temperature": 0, "logprobs": 0}
    with (log := tmp_path / "log").open("w") as file:
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 600
        while "startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(1)
        body |= {"return_token_ids": True, "ignore_eos": True}
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    finally:
        server.terminate()
        server.wait(120)
    answers = [
        {
            "prompt": each["prompt_token_ids"],
            "tokens": each["token_ids"],
            "logprobs": each["logprobs"]["token_logprobs"],
        }
        for each in reply["choices"]
    ]
    assert "qkv_proj is int4wo-64" in log.read_text()
    assert score(model, answers)[1] < 2e-2


def test_an_engine_that_does_not_ask_for_it_imports_no_kernel_and_keeps_its_method():
    code = """import sys, time
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
began = time.process_time()
load_general_plugins()
print(f"the plug-ins took {time.process_time() - began:.3f} s")
args = AsyncEngineArgs.from_cli_args(AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args([]))
assert args.quantization is None and args.additional_config == {}
assert get_quantization_config("aoquant").override_quantization_method({"quant_method": "awq"}, None) is None
assert not {"aoquant.hosting", "aoquant.kernels"} & sys.modules.keys()"""
    subprocess.run([PYTHON, "-c", code], env=os.environ | ENVIRONMENT | {"HF_HUB_OFFLINE": "0"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "format", "seed"),
    [("llama", "awq", 0), ("qwen2_moe", "awq", 3), *(("qwen2_moe", None, seed) for seed in range(3))],
)
def test_compiled_and_captured_on_the_gpu(name, format, seed, tmp_path):
    torch.manual_seed(seed)
    log = check(name, format, tmp_path, "bfloat16", 3e-2, "cuda", enforce_eager=False, gpu_memory_utilization=0.02)
    assert "Graph capturing finished" in log
