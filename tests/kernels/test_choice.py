from types import SimpleNamespace

import pytest
import torch

from aoquant import kernels
from aoquant.core.scheme import Scheme, parse
from aoquant.core.spec import Spec
from aoquant.kernels.aten import tinygemm
from tests.kernels import fake_cuda
from tests.weights import assert_product, exact, random_weight

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def spec_of(text, scale_dtype=torch.bfloat16, size=1024):
    return Spec(parse(text), size, size, scale_dtype)


@pytest.fixture
def without_marlin(monkeypatch):
    monkeypatch.setattr(kernels, "_PREFERENCE", [k for k in kernels._PREFERENCE if k.name != "marlin"])


def test_order_of_preference():
    assert [name for name in kernels.KERNELS if name != "marlin"] == ["tinygemm", "scaled_mm", "cpu", "reference"]


@pytest.mark.usefixtures("without_marlin")
@pytest.mark.parametrize(
    ("capability", "text", "chosen", "note"),
    [
        ((7, 5), "int4wo-128", "reference", "not tinygemm: it needs sm_80 or later, and this GPU is sm_75"),
        ((7, 5), "int8dq", "scaled_mm", "int8dq runs weight-only"),
        ((7, 5), "fp8wo", "reference", "not scaled_mm"),
        ((8, 0), "int4wo-128", "tinygemm", ""),
        ((8, 0), "int8dq", "scaled_mm", "not tinygemm"),
        ((8, 0), "fp8dq", "scaled_mm", "fp8dq-per_row runs weight-only"),
        ((8, 9), "fp8dq", "scaled_mm", "not tinygemm"),
    ],
)
def test_choice_by_capability(monkeypatch, capability, text, chosen, note):
    fake_cuda.pretend(monkeypatch, capability)
    kernel, notes = kernels.choose(spec_of(text), CUDA, torch.bfloat16)
    said = " ".join(notes)
    assert kernel.name == chosen and note in said and bool(notes) == bool(note)
    assert ("weight-only" in said) == ("weight-only" in note)


@pytest.mark.parametrize(("capability", "text"), [((8, 0), "fp8dq"), ((7, 5), "int8dq")])
def test_a_gpu_without_the_arithmetic_really_runs_weight_only(monkeypatch, capability, text):
    fake_cuda.pretend(monkeypatch, capability)
    monkeypatch.delattr(torch, "_scaled_mm")
    monkeypatch.delattr(torch, "_int_mm")
    kernel, weight, x = kernels.named("scaled_mm"), random_weight(parse(text), 72, 200), torch.randn(40, 200)
    assert_product(kernel.linear(x, kernel.pack(weight), Spec.of(weight), None), x, exact(weight))


def test_tinygemm_is_not_trusted_with_a_layout_that_it_cannot_read_back(monkeypatch):
    fake_cuda.pretend(monkeypatch)
    packer = fake_cuda.convert_weight_to_int4pack
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda *args: packer(*args).roll(1, 2))
    with pytest.raises(ValueError, match="layout that aoquant does not know"):
        kernels.choose(spec_of("int4wo"), CUDA, torch.bfloat16, "tinygemm")


def test_tinygemm_says_when_torch_lacks_it():
    assert tinygemm._why_not_this_build(CPU).startswith("this build of torch cannot run it")


def test_scaled_mm_refuses_sums_that_could_overflow(monkeypatch):
    fake_cuda.pretend(monkeypatch)
    with pytest.raises(ValueError, match="overflow"):
        kernels.choose(spec_of("int8dq", size=140_000), CUDA, torch.bfloat16, "scaled_mm")


def test_a_forced_kernel_says_why_it_cannot_run():
    with pytest.raises(ValueError, match="it runs on cuda, and the weight is on cpu"):
        kernels.choose(spec_of("int4wo"), CPU, torch.bfloat16, "tinygemm")


@pytest.mark.parametrize(
    ("spec", "dtype", "chosen", "note"),
    [
        (spec_of("int4wo"), torch.bfloat16, "cpu", ""),
        (spec_of("int4wo"), torch.float32, "cpu", "rounds activations to bfloat16"),
        (spec_of("int4wo", size=256), torch.float32, "cpu", ""),
        (spec_of("int4wo", torch.float16), torch.bfloat16, "cpu", "rounds scales to bfloat16"),
        (spec_of("int4wo-per_row", torch.float16), torch.bfloat16, "cpu", ""),
        (spec_of("int8wo", torch.float32), torch.bfloat16, "cpu", ""),
        (spec_of("fp8wo", torch.float32), torch.float32, "cpu", ""),
        (spec_of("int8dq", torch.float32), torch.float16, "cpu", "runs weight-only and rounds activations"),
        (spec_of("int8wo"), torch.float64, "reference", "not torch.float64"),
        (Spec(Scheme("int4", 16), 64, 64, torch.float16), torch.float16, "reference", "multiple of 32"),
        (Spec(Scheme("fp4", 7), 64, 63, torch.float16), torch.float16, "reference", "even size"),
    ],
)
def test_choice_on_the_cpu(spec, dtype, chosen, note):
    kernel, notes = kernels.choose(spec, CPU, dtype)
    assert kernel.name == chosen and note in " ".join(notes) and bool(notes) == bool(note)


@pytest.mark.parametrize("name", ["marlin", "tinygemm", "scaled_mm", "cpu"])
def test_an_element_that_a_kernel_does_not_list_is_refused(monkeypatch, name):
    fake_cuda.pretend(monkeypatch)
    scheme = SimpleNamespace(element="int3", activation="int3", bits=4, group_size=128, symmetric=True)
    spec = type("Unlisted", (), {"scheme": scheme, "in_features": 256, "out_features": 256})()
    assert kernels.named(name).why_not(spec, CUDA, torch.bfloat16).startswith("it takes int")
