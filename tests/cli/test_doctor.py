import re
import subprocess
import sys

import pytest
import torch

import aoquant
from aoquant import kernels
from aoquant.core.scheme import parse
from aoquant.kernels.reference import Reference
from aoquant.quantize.sizes import bytes_after
from tests.engine.families import tiny
from tests.engine.hybrid_models import hybrid
from tests.tiny_models import tiny as other


def test_versions_and_every_kernel_with_nothing_on_stderr():
    done = subprocess.run([sys.executable, "-m", "aoquant", "doctor"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(rf"^torch +{torch.__version__.partition('+')[0]}", done.stdout, re.M)
    assert re.search(r"^GPU +(none: \w|\d+ found)", done.stdout, re.M)
    assert re.search(r"^  reference +runs every string", done.stdout, re.M)
    for name, kernel in kernels.KERNELS.items():
        if kernel.device_types == ("cuda",):
            assert re.search(rf"^  {name} +cannot run: it runs on cuda", done.stdout, re.M)


def test_a_kernel_that_gives_wrong_numbers_fails(command, monkeypatch):
    linear = Reference.linear
    monkeypatch.setattr(Reference, "linear", lambda *arguments: linear(*arguments) * 1.05)
    status, out, err = command("doctor")
    assert status == 1 and "reference on cpu" in err
    assert re.search(r"reference +FAILED at int4wo-32: the result is off by [45]\.\d%", out)


def saved_config(model, folder, **changes):
    vars(model.config).update(changes, architectures=[type(model).__name__], dtype=model.dtype)
    model.config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("build", "on_gpu"),
    [
        (lambda: tiny.build("qwen3", torch.bfloat16), "fused, because the model is a qwen3 on cuda"),
        (lambda: tiny.build("qwen3"), r"compiled\+captured, because .*not float32"),
        (lambda: hybrid("falcon_h1", torch.bfloat16), "captured, because .*no layers for falcon_h1.*cannot compile"),
        (lambda: hybrid("rwkv", torch.bfloat16), "plain, because .*outside transformers' common cache"),
    ],
)
def test_a_config_alone_tells_the_paths(build, on_gpu, command, tmp_path, monkeypatch):
    monkeypatch.setattr("aoquant.cli.doctor._SCHEMES", [])
    status, out, err = command("doctor", "--model", saved_config(model := build(), tmp_path))
    decoder = aoquant.Decoder(model)
    assert status == 0 and re.search(rf"^on a GPU +{on_gpu}", out, re.M), err
    assert f"on a CPU      {decoder.path}, because {decoder.reason}\n" in out
    assert ("on the fused step" in out) == on_gpu.startswith("fused")


def test_a_built_in_shape_has_a_size_for_each_string(command, monkeypatch):
    monkeypatch.setattr("aoquant.cli.doctor._SCHEMES", [parse("int4wo-32"), parse("int8wo")])
    status, out, _ = command("doctor", "--model", "qwen2.5-0.5b", "--dtype", "fp16")
    assert status == 0 and "Qwen2ForCausalLM, 494,032,768 parameters, float16" in out  # as Qwen publishes it
    assert re.search(r"^none +0\.988 +0\.988\nint4wo-32 .*^int8wo +0\.631 +0\.631$", out, re.M | re.S)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "string"), [("gemma4_edge_vl", "int4wo-128"), ("gpt_oss", "int4wo-32"), ("qwen3_5_moe", "fp8dq")]
)
def test_the_sizes_are_those_of_the_quantized_model(name, string, device):
    model = tiny.build(name, torch.bfloat16).to(device)
    expected = bytes_after(model, parse(string), on_gpu=device == "cuda")
    assert aoquant.report(aoquant.apply_quant(model, string)).bytes_after == expected


def test_an_encoder_and_a_quantized_checkpoint_are_told_apart(command, tmp_path, monkeypatch):
    monkeypatch.setattr("aoquant.cli.doctor._SCHEMES", [])
    assert (
        "none: a BertModel does not generate" in command("doctor", "--model", saved_config(other("bert"), tmp_path)).out
    )
    saved_config(other("llama"), tmp_path, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    assert "quantized already" in command("doctor", "--model", tmp_path).out


def test_a_model_that_is_not_there_is_refused(refusal, tmp_path):
    assert "config.json" in refusal("doctor", "--model", tmp_path)
    assert "Name it with --model" in refusal("doctor", "--dtype", "fp16")


@pytest.mark.gpu
def test_the_gpu_is_named_and_marlin_runs(command):
    status, out, _ = command("doctor")
    assert status == 0
    assert re.search(r"marlin +runs", out.partition(f"cuda:0: {torch.cuda.get_device_name(0)}")[2])
