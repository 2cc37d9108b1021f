"""Where `load` puts a model, and the memory that it takes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import aoquant
from tests.checkpoint.checkpoints import (
    TOOL_FREE,
    assert_close,
    float_checkpoint,
    mxfp4_checkpoint,
    quantized,
    quantized_checkpoint,
)
from tests.tiny_models import outputs


def test_auto_plans_with_the_quantized_size(tmp_path):
    floats = float_checkpoint(tmp_path, "mixtral", num_hidden_layers=4)
    room = {"device_map": "auto", "max_memory": {"cpu": floats.get_memory_footprint() // 3}}
    assert quantized(aoquant.load(tmp_path, torchao_config="int4wo-128", **room))
    with pytest.raises(ValueError, match="on disk"):
        aoquant.load(tmp_path, **room)
    with pytest.raises(ValueError, match=r"puts model\.layers\.1 on disk"):
        aoquant.load(tmp_path, torchao_config="int8wo", device_map={"": "cpu", "model.layers.1": "disk"})


DEVICES = [("cpu", None), pytest.param("cuda", "marlin", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("device", "kernel"), DEVICES)
@pytest.mark.parametrize(
    ("layout", "family", "dtype"),
    [
        ("awq-gemm", "llama", torch.float16),
        ("awq-gemm", "qwen2_moe", torch.bfloat16),
        ("gptq-act_order", "llama", torch.bfloat16),
        ("gptq-act_order", "mixtral", torch.float16),
        ("fp8-block", "qwen3_moe", torch.bfloat16),
        ("mxfp4", "gpt_oss", torch.bfloat16),
    ],
)
def test_the_fast_kernel_gives_the_references_logits(tmp_path, device, kernel, layout, family, dtype):
    # Every token takes every expert, so that rounding cannot change the routing.
    sizes = {"num_experts_per_tok": 4} if family != "llama" else {}
    if layout == "mxfp4":
        mxfp4_checkpoint(tmp_path, dtype, **sizes)
    else:
        quantized_checkpoint(tmp_path, TOOL_FREE[layout], family, dtype, **sizes)
    model = aoquant.load(tmp_path, device_map="auto" if device == "cuda" else device)
    reference = aoquant.load(tmp_path, device_map=device, kernel="reference")
    for name, tensor in quantized(reference).items():
        fast = model.get_parameter(name)
        assert fast.device.type == device and kernel in (None, fast.kernel), (name, fast.notes)
        assert fast.unpack().same_as(tensor.unpack()), name
    for shape in ((1, 1), (3, 23)):
        ids = torch.randint(3, 150, shape)
        assert_close(outputs(model, ids), outputs(reference, ids))


@pytest.mark.parametrize(("device", "kernel"), DEVICES)
def test_loading_and_saving_on_a_device_changes_no_code(tmp_path, device, kernel):
    expected = aoquant.apply_quant(float_checkpoint(tmp_path, "mixtral", torch.bfloat16), "int4wo-128")
    model = aoquant.load(tmp_path, torchao_config="int4wo-128", device_map=device, kernel=kernel)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    aoquant.save(model, tmp_path / "out")
    again = quantized(aoquant.load(tmp_path / "out"))
    assert all(again[name].unpack().same_as(tensor.unpack()) for name, tensor in quantized(expected).items())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
@pytest.mark.parametrize("experts", [0, 8])
def test_memory_peaks_near_the_quantized_size_plus_one_layer(tmp_path, experts):
    flags = ["--experts", str(experts), "--output", tmp_path / "out.json"]
    subprocess.run([sys.executable, "-m", "benchmarks.loading", *flags], cwd=Path(__file__).parents[3], check=True)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert len(rows) == 6 and [row for row in rows if row["host"] > row["limit"]] == []
