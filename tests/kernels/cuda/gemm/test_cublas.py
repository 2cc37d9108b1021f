"""The launches around cuBLAS's fp8 matmul, which the emulator cannot run, with a mock for each."""

import pytest
import torch

from aoquant.kernels.cuda.gemm import matmul, packing, plan
from tests.kernels.cuda.cases import own, problem


@pytest.mark.parametrize("k", [256, 203])
def test_our_gemm_takes_a_shape_that_cublas_refuses(monkeypatch, k):
    def refuse(*_):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")

    calls, x, kind = [], torch.randn(3, 100, k).bfloat16(), own("fp8dq")
    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    monkeypatch.setattr(matmul, "bind", lambda launch, _: lambda **args: calls.append((launch.program, args)))
    run = matmul.Matmul(problem(kind, "sm_90", 300, (64, k)), plan.Cublas(quantized=True), 0, (3, 100, 64))
    y = run(x, packing.pack(kind.weight(64, k)), None)

    assert [program.source.name for program, _ in calls] == ["quantize_activations"] * 2 + ["gemm"]
    assert [dict(program.config)["FOR_CUBLAS"] for program, _ in calls[:2]] == [True, False]
    quantize, gemm = calls[1][1], calls[2][1]
    assert torch.equal(quantize["x"].reshape(300, -1)[:, :k], x.view(300, k))
    assert quantize["x_stride"] == 2 * (k + -k % 8)
    assert gemm["x"] is quantize["y"] and gemm["x_scales"] is quantize["x_scales"] and gemm["y"] is y
    assert (y.shape, y.dtype) == ((3, 100, 64), torch.bfloat16)
