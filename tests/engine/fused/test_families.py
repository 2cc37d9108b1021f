"""The fused runner's kernels against transformers, for every family and variant."""

import pytest
import torch

from aoquant import apply_quant
from aoquant.engine import families
from aoquant.engine.fused import model as fused_model
from aoquant.engine.fused.runner import FusedRunner
from aoquant.engine.torch_runner import TorchRunner
from aoquant.kernels.cuda.runtime import precompiling
from tests.engine.families import check, tiny

# The emulator compiles each kernel variant with g++, so only these run in every test run on a CPU.
QUICK = ["llama", "qwen3_5_moe", "gemma4_edge"]
TOLERANCE = 16 * torch.finfo(torch.float16).eps  # each of a few dozen roundings costs at most half of eps


def errors(name, device, budget=16, **options):
    model = apply_quant(tiny.build(name, torch.float16, steady=True).to(device), "int4wo-128")
    spec = families.read(model)
    assert fused_model.why_not_layers(spec) is None
    runner = FusedRunner(spec, 3, budget)
    runner._build()
    if device.type == "cuda":
        with precompiling():
            runner._ask_for_kernels([*runner._decode_shapes, *runner._prefill_shapes])
    return check.errors(model, runner, budget=budget, **options)


@pytest.mark.parametrize("name", QUICK)
def test_logits_match_for_a_few_steps(marlin_device, name):
    assert errors(name, marlin_device, prompts=(3, 19), steps=2).max() < TOLERANCE


@pytest.mark.parametrize("name", ["ministral3", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_long_chunks(marlin_device, name):
    assert errors(name, marlin_device, 48, prompts=(3, 85), steps=1).max() < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.NAMES)
def test_logits_match_at_each_of_64_steps(marlin_device, name):
    assert errors(name, marlin_device).max() < TOLERANCE


@pytest.mark.parametrize("name", ["gemma4_edge", "gemma4", "qwen3_5"])
@pytest.mark.parametrize(
    "marlin_device",
    [pytest.param("emulated", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
def test_an_fp8_cache_loses_what_the_plain_torch_one_does(marlin_device, name):
    """Last bits tip some codes. Even so the two are nearer to each other than to a cache that is not rounded."""
    spec = families.read(model := tiny.build(name, torch.float16, steady=True).to(marlin_device))
    fused, rows = FusedRunner(spec, 3, 16, fp8_kv=True), check.sequences((3, 37, 18), 4)
    fused._build()
    found, wanted = (check.runner_logits(each, rows, 4, 16) for each in (fused, TorchRunner(spec, fp8_kv=True)))
    assert (found - wanted).norm() < 0.8 * (check.own_logits(model, rows, 4) - wanted).norm()
