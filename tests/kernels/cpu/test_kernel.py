"""What is peculiar to the `cpu` kernel, above all the parts that depend on the processor."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import aoquant
from aoquant.core.scheme import Scheme, parse
from aoquant.core.spec import Spec
from aoquant.kernels import KERNELS
from aoquant.kernels.cpu import kernel as cpu
from aoquant.kernels.cpu import layouts
from aoquant.kernels.reference import quantize_activations
from tests.weights import assert_product, exact, minifloat, random_weight

KERNEL = KERNELS["cpu"]


def check(text, rows, dtype, shape=(200, 577)):
    weight, x = random_weight(parse(text), *shape), torch.randn(rows, shape[1]).to(dtype)
    packed, spec = KERNEL.pack(weight), Spec.of(weight)
    assert KERNEL.unpack(packed, spec).same_as(weight)
    bias = torch.randn(shape[0]).to(dtype)
    out = KERNEL.linear(x, packed, spec, bias)
    if weight.scheme.activation and rows > 16:
        values, scales = quantize_activations(x, weight.scheme)
        x = values.double() * scales
    assert_product(out, x, exact(weight), bias)


@pytest.fixture
def replace_packer(monkeypatch):
    def forget():
        layouts.int4_blocks.cache_clear()
        layouts.layout_of.cache_clear()

    forget()
    yield lambda packer: monkeypatch.setattr(torch, "_convert_weight_to_int4pack_for_cpu", packer)
    forget()


def test_without_vector_instructions():
    script = (
        "import torch; from tests.kernels.cpu.test_kernel import check\n"
        "assert torch.backends.cpu.get_cpu_capability() == 'DEFAULT'\n"
        "for text in ('int4wo-128', 'int4wo-per_row', 'int8wo', 'fp8wo'):\n"
        "    check(text, 3, torch.bfloat16), check(text, 60, torch.float32)"
    )
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[3], check=True)


@pytest.mark.parametrize(
    ("block", "low", "high"),
    [
        pytest.param(64, slice(32), slice(32, 64), id="avx512"),
        pytest.param(32, slice(16), slice(16, 32), id="avx2"),
        pytest.param(32, slice(0, 32, 2), slice(1, 32, 2), id="sve256"),
        pytest.param(16, slice(0, 16, 2), slice(1, 16, 2), id="neon"),
    ],
)
def test_the_int4_layout_of_each_instruction_set_is_found(replace_packer, block, low, high):
    def packer(codes, _):
        blocks = [(rows[low] + 16 * rows[high]).T for rows in codes.split(block)]
        return torch.cat(blocks).to(torch.uint8).view(len(codes), -1)

    replace_packer(packer)
    check("int4wo-128", 60, torch.float32)


def test_an_unknown_int4_layout_is_refused(replace_packer):
    replace_packer(lambda codes, _: (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8))
    spec = Spec(parse("int4wo"), 64, 256, torch.bfloat16)
    assert "does not know" in KERNEL.why_not(spec, torch.device("cpu"), torch.float32)


@pytest.fixture(params=[False, True], ids=["plain", "fast"])
def hardware(request, monkeypatch):
    """A processor with and one without bfloat16 and int8 arithmetic. A matrix takes several tiles, the last short."""
    monkeypatch.setattr(cpu, "_fast_bf16", lambda: request.param)
    monkeypatch.setattr(cpu, "_fast_int8", lambda: request.param)
    monkeypatch.setattr(cpu, "_TILE_BYTES", 1)


@pytest.mark.parametrize("text", ["int4wo-32", "int8wo", "fp8wo", "int8dq", "fp8dq"])
def test_every_way_to_multiply(hardware, text):
    for rows in 8, 12, 100:
        check(text, rows, torch.bfloat16, (600, 577))
    check(text, 50, torch.float32, (600, 577))


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("element", ["int4", "int8"])
@pytest.mark.parametrize("group_size", [None, 32])
def test_tiles_round_a_weight_once(hardware, element, group_size, scale_dtype):
    weight = random_weight(Scheme(element, group_size, symmetric=False), 300, 128, scale_dtype=scale_dtype)
    out = KERNEL.linear(torch.eye(128).bfloat16(), KERNEL.pack(weight), Spec.of(weight), None)
    assert torch.equal(out.T, exact(weight).float().bfloat16())


@pytest.mark.parametrize(("element", "bits"), [("fp8", (4, 3)), ("fp4", (2, 1))])
def test_every_float_code_is_decoded(element, bits):
    codes = [code for code in range(2 << sum(bits)) if code & 0x7F != 0x7F]
    weight = random_weight(Scheme(element), len(codes), 1)
    weight.codes[:, 0], weight.scales[:] = torch.tensor(codes), 1
    out = KERNEL.linear(torch.ones(1), KERNEL.pack(weight), Spec.of(weight), None)
    assert out.tolist() == [minifloat(code, *bits) for code in codes]


@pytest.mark.parametrize(
    ("text", "columns", "bytes_a_row"),
    [
        ("int4wo-128", 1024, 512 + 8 * 4),
        ("int4wo-128", 576, 288 + 9 * 4),  # groups of 64 are smaller than padding to 640
        ("int4wo-per_row", 1024, 512 + 4 * 4 + 2),
        ("int8wo", 577, 592 + 4),
    ],
)
def test_packed_size(text, columns, bytes_a_row):
    packed = KERNEL.pack(random_weight(parse(text), 128, columns))
    assert sum(tensor.untyped_storage().nbytes() for tensor in packed if tensor is not None) == 128 * bytes_a_row


@pytest.mark.parametrize("zero_point", [0, 8])
def test_rows_that_a_checkpoint_padded_with_zero_scales_give_exact_zeros(zero_point):
    weight = random_weight(parse("int4wo-128"), 64, 256, scale_dtype=torch.float16)
    weight.scales[40:], weight.zeros[40:] = 0, zero_point
    out = KERNEL.linear(torch.rand(2, 256).bfloat16(), KERNEL.pack(weight), Spec.of(weight), None)
    assert out[:, :40].all() and not out[:, 40:].any()


def test_autocast_does_not_reach_inside():
    with torch.autocast("cpu", torch.bfloat16):
        check("int4wo-128", 60, torch.float32)


@pytest.mark.parametrize("string", ["int4wo-32", "int8wo"])
@pytest.mark.parametrize("shape", [(128, 96), (70, 96), (128, 80)])
@pytest.mark.parametrize("biased", [False, True])
def test_a_bound_linear_gives_what_linear_gives(string, shape, biased):
    layer = aoquant.apply_quant(torch.nn.Linear(*shape[::-1], biased, dtype=torch.bfloat16), string, kernel="cpu")
    kernel, packed, spec, *_ = layer.weight.plan
    bound, wide = kernel.bind_linear(packed, spec, layer.bias), torch.randn(200, shape[1] + 1).bfloat16()
    with torch.no_grad():
        for x in wide[:1, 1:], wide[:3, 1:].clone(), wide[:3, 1:], wide[:0, 1:], wide[:, 1:].clone():
            assert torch.equal(bound(x), layer(x))
