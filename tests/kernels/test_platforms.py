"""Platforms that lack something, each through a mock of what it lacks."""

import sys

import pytest
import torch
from torch.torch_version import TorchVersion

from aoquant import kernels
from aoquant.core import elements
from aoquant.core.scheme import parse
from aoquant.core.spec import Spec
from aoquant.kernels import reference
from aoquant.kernels.cuda import marlin
from aoquant.kernels.cuda.gemm import auxiliary, plan
from aoquant.kernels.cuda.runtime import Gpu, compiler
from aoquant.kernels.reference import quantize_activations
from tests.kernels import fake_cuda
from tests.kernels.cuda.cases import GPUS
from tests.nn.test_no_float64 import NoFloat64
from tests.weights import assert_product, exact, random_weight

CUDA, FP8 = torch.device("cuda", 0), parse("fp8dq")
NOT_BUILT = "Rowwise scaling is not currently supported on your device"
CUDA_12_8 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.mark.parametrize(("cuda", "wanted"), [("12.8", "cuda-bindings==12.*"), ("13.0", "cuda-bindings==13.*")])
def test_missing_cuda_bindings_are_reported_with_the_remedy(monkeypatch, cuda, wanted):
    fake_cuda.pretend(monkeypatch)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(Gpu, "of", lambda index: GPUS["sm_90"])
    monkeypatch.setattr(marlin, "_why_not_compiled", marlin._why_not_compiled.__wrapped__)
    kernel, notes = kernels.choose(Spec(parse("int4wo"), 256, 256, torch.bfloat16), CUDA, torch.bfloat16)
    assert kernel.name == "tinygemm"
    assert f'pip install "{wanted}"' in notes[0]


@pytest.fixture(
    params=[
        ("sm_90", "2.13.0", NOT_BUILT, "no row-wise torch._scaled_mm"),
        ("sm_89", "2.11.0+cu128", None, "ignores the current CUDA stream"),
        ("sm_89", "2.12.0+cu130", None, None),
        ("sm_90", "2.11.0+cu128", None, None),
    ],
    ids=str,
)
def platform(request, monkeypatch):
    """A GPU, what its report must say, and for each `_scaled_mm` that ran whether it was row-wise."""
    (name, version, error, note), calls = request.param, []

    def scaled_mm(a, b, scale_a, scale_b, out_dtype):
        if error and scale_a.numel() > 1:
            raise RuntimeError(error)
        calls.append(scale_a.numel() > 1)
        return fake_cuda.scaled_mm(a, b, scale_a, scale_b, out_dtype)

    fake_cuda.pretend(monkeypatch, GPUS[name].capability)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    return GPUS[name], note, calls


def test_scaled_mm_does_without_row_wise_scales_where_it_must(platform):
    (_, note, calls), weight, x = platform, random_weight(FP8, 72, 200), torch.randn(40, 200).bfloat16()
    kernel, notes = kernels.choose(Spec.of(weight), CUDA, x.dtype, "scaled_mm")
    values, scales = quantize_activations(x, FP8)
    out = kernel.linear(x, kernel.pack(weight), Spec.of(weight), None)
    assert_product(out, values.double() * scales, exact(weight))
    assert set(calls) == {not note}
    assert note in notes[0] if note else not notes


def test_marlin_keeps_to_its_own_gemm_there(platform, monkeypatch):
    (gpu, note, _), spec = platform, Spec(FP8, 4096, 4096, torch.float32)
    monkeypatch.setattr(marlin, "Matmul", lambda problem, tiling, *_: tiling)
    kernel = marlin.Marlin(lambda index: gpu)
    tiling = kernel._dense(spec.key, (2048, 4096), torch.bfloat16, 0)
    assert tiling.quantized and isinstance(tiling, plan.Gemm if note else plan.Cublas)
    caveat = kernel.caveat(spec, CUDA, torch.bfloat16)
    assert note in caveat if note else caveat is None


@pytest.fixture
def compile_with_cuda_12_8(monkeypatch):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, CUDA_12_8))
    return lambda capability: compiler.build(auxiliary.probe(Gpu(capability, 48, 102400, False)).program, "-Xptxas=-v")


@pytest.mark.parametrize(("capability", "arch"), [((12, 1), 120), ((10, 3), 100), ((8, 9), 89), ((8, 8), 86)])
def test_an_older_nvrtc_compiles_for_the_nearest_architecture(compile_with_cuda_12_8, capability, arch):
    assert f"for 'sm_{arch}'" in compile_with_cuda_12_8(capability)[1]


def test_an_unknown_major_is_refused_with_the_remedy(compile_with_cuda_12_8):
    with pytest.raises(RuntimeError, match="does not know sm_110; install a build of torch for a newer CUDA"):
        compile_with_cuda_12_8((11, 0))


@pytest.mark.parametrize("string", ["int4wo-32", "int8dq", "fp8wo", "fp8dq", "fp8dq-per_tensor"])
def test_the_reference_kernel_needs_no_float64_or_float8_on_the_device(monkeypatch, string):
    kernel, weight, layer = kernels.named("reference"), random_weight(parse(string), 24, 64), torch.nn.Linear(64, 5)
    arguments = layer.weight, kernel.pack(weight), Spec.of(weight), None
    expected = kernel.linear(*arguments)
    for module in elements, reference:
        monkeypatch.setattr(module, "has_fp8", lambda device: False)
    with NoFloat64(layer):
        assert torch.equal(kernel.linear(*arguments), expected)
    assert quantize_activations(layer.weight, FP8)[0].dtype == torch.float32
