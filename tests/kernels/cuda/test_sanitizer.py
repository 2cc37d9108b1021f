"""The small GPU tests again, under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.cuda.wide_matmuls import WideMatmuls

# Which tests to run, as expressions for -k. Together they launch every kernel.
GROUPS = {
    "matmuls": "small_products or test_the_gemv_the_gemm or test_experts_keep",
    "attention": "(test_attention or test_latent) and not (long_prompts or long_contexts)",
    "blocks": "test_rms_norm or test_act_and_mul or test_route or test_sort or test_projection"
    " or (test_mlp and (one_token or more_tokens or a_prompt))",
    # Under the sanitizer a launch's tensors were seen to stay referenced, so the test of freeing one is left out.
    "others": "(test_recurrent and not real_sizes) or (test_screened_head and (few_tokens or checksums))"
    " or ((test_sampler or test_bitmasks) and cuda-kernel and not mask_goes)",
}
# Warps that share a head meet at a barrier of their own, and may do so unequally often. CUDA 13.0's racecheck then
# overlooks the next __syncthreads, also in a kernel of ten lines. The emulator checks these heads for races.
WIDE_HEADS = "gated-256 or gemma-512 or fp8-192 or fp8-512"


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool, group):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    sanitizer = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=aoquant_", "--error-exitcode", "1"]
    sanitizer += ["--report-api-errors", "no"]  # cuda-bindings asks the driver for functions that it may not have
    folders = Path(__file__).parent, Path(__file__).parents[2] / "engine" / "fused"
    folders += tuple(Path(__file__).parents[2] / "engine" / name for name in ("test_sampler.py", "test_bitmasks.py"))
    tests = [sys.executable, "-m", "pytest", "-q", *folders, "-m", "gpu", "-k", GROUPS[group]]
    if tool == "racecheck":
        tests[-1:] = [f"({GROUPS[group]}) and not ({WIDE_HEADS})", "-p", WideMatmuls.__module__]
    # Without torch's allocator, each tensor is an allocation of its own, whose ends the sanitizer knows.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    subprocess.run(sanitizer + tests, env=environment, cwd=Path(__file__).parents[3], check=True)


@pytest.mark.parametrize("grad", [torch.no_grad, torch.inference_mode])
def test_matmuls_are_widened(grad):
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((2, 3, 8), (5, 8), (5,)))
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket.__name__.endswith(("mm", "matmul", "linear")):
                seen.append(args[0].dtype)
            return function(*args, **(kwargs or {}))

    with grad(), Recording(), WideMatmuls():
        out, _ = torch.nn.functional.linear(x, weight, bias), x @ x.mT
    assert seen == [torch.float64] * 2
    assert torch.equal(out, (x.double() @ weight.double().T + bias).bfloat16())


def test_matmuls_that_name_their_output_are_widened():
    x, weight, out = torch.randn(2, 3, 8).bfloat16(), torch.randn(2, 8, 5).bfloat16(), torch.empty(2, 3, 5).bfloat16()
    with WideMatmuls():
        torch.bmm(x, weight, out=out)
        wide = torch.mm(x[0], weight[0], out_dtype=torch.float32)
    exact = x.double() @ weight.double()
    assert torch.equal(out, exact.bfloat16()) and torch.equal(wide, exact[0].float())
