"""Rounding to the 4-bit schemes that have no zero points, plainly and with each method."""

import pytest
import torch

from aoquant.core import lossless
from aoquant.core.rounding import round_to_e4m3, round_to_nearest
from aoquant.core.scheme import STRINGS
from aoquant.quantize.calibration.methods import InputStats, quantize_stack
from tests.packers import tool
from tests.weights import TABLE_STRINGS, TABLES, exact, minifloat

each_string = pytest.mark.parametrize("string", TABLE_STRINGS)
E4M3 = torch.tensor([minifloat(code, 4, 3) for code in range(127)])


def assert_storable(weight):
    scales = weight.scales.float()
    if weight.scheme.element == "nvfp4":
        assert torch.isin(scales, E4M3).all() and not weight.row_scales.log2().frac().any()
    elif weight.scheme.element == "fp4":
        assert (scales.frexp().mantissa == 0.5).all()
    else:
        assert torch.equal(scales.half().float(), scales)


@each_string
@pytest.mark.parametrize("size", [1e-4, 0.02, 300])
def test_each_weight_takes_the_nearest_value_of_a_storable_scale(string, size):
    matrix, scheme = torch.randn(40, 203) * size, STRINGS[string]
    weight = round_to_nearest(matrix, scheme)
    assert_storable(weight)
    table = torch.tensor(TABLES.get(scheme.element, range(-8, 8)), dtype=torch.float64)
    scales = weight.full_scales().double().repeat_interleave(scheme.group_size, 1)[:, :203]
    least = (matrix.unsqueeze(2) - scales.unsqueeze(2) * table).abs().amin(2)
    assert ((exact(weight) - matrix).abs() <= least + scales.abs() * 1e-5).all()
    # On normal weights each format's error is known: 0.085 for IQ4_NL and Q4_0, up to 0.113 for MXFP4.
    assert (exact(weight) - matrix).norm() / matrix.norm() < {"mxfp4wo": 0.118, "nvfp4wo": 0.099}.get(string, 0.096)


@each_string
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_zeros_stay_zeros_and_the_largest_numbers_stay_finite(string, dtype):
    assert not round_to_nearest(torch.zeros(3, 70, dtype=dtype), STRINGS[string]).dequantize().any()
    matrix = ((torch.rand(8, 70) * 2 - 1).sign() * torch.finfo(dtype).max).to(dtype)
    found = round_to_nearest(matrix, STRINGS[string]).dequantize(dtype)
    assert ((found / matrix - 1).abs() < 0.3).all()


def test_e4m3_scales_are_the_nearest_but_subnormal_ones_are_rounded_up():
    scales = torch.logspace(-12, 10, 3001, base=2)
    nearest = E4M3[(scales.unsqueeze(1) - E4M3).abs().argmin(1)]
    above = E4M3[torch.searchsorted(E4M3, scales).clamp(max=126)]
    assert torch.equal(round_to_e4m3(scales), nearest.where(scales >= 2**-6, above))


def test_ordinary_matrices_share_a_tensor_scale_and_joined_ones_keep_their_own():
    parts = [round_to_nearest(torch.randn(8, 64) * size, STRINGS["nvfp4wo"]) for size in (0.01, 1, 1e-5, 100)]
    scales = [part.row_scales[0].item() for part in parts]
    assert scales[0] == scales[1] and len(set(scales)) == 3
    assert torch.equal(exact(lossless.join(parts)), torch.cat([exact(part) for part in parts]))


@pytest.mark.parametrize(("string", "kind"), [("int4wo-32-sym", "Q4_0"), ("iq4wo-32", "IQ4_NL")])
def test_codes_and_scales_are_llama_cpps_as_they_are(string, kind):
    gguf, matrix = tool("gguf"), torch.randn(16, 96) * 0.02
    weight = round_to_nearest(matrix, STRINGS[string])
    assert (weight.scales < 0).any()
    low, high = weight.codes.view(16, 3, 2, 16).unbind(2)
    blocks = torch.cat([weight.scales.half().unsqueeze(2).view(torch.uint8), low | high << 4], 2).flatten(1)
    found = gguf.quants.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind])
    assert torch.equal(torch.from_numpy(found), weight.dequantize())


@each_string
@pytest.mark.parametrize("method", ["awq", "gptq", "best"])
def test_a_method_beats_rounding_on_new_inputs(string, method):
    x = torch.randn(1500, 150) @ (torch.eye(150) + torch.randn(150, 150) * 0.15) * torch.rand(150).mul(3).exp()
    matrices, scheme = torch.randn(2, 32, 150) * torch.tensor([0.02, 50]).view(2, 1, 1), STRINGS[string]
    stack = quantize_stack(method, matrices, scheme, [InputStats.of(x[:1000])] * 2)
    for weight, matrix in zip(map(stack.expert, range(2)), matrices, strict=True):
        assert_storable(weight)
        ours, plain = (x[1000:] @ (each.dequantize() - matrix).T for each in (weight, round_to_nearest(matrix, scheme)))
        assert ours.square().sum() < 0.95 * plain.square().sum()


@pytest.mark.gpu
@each_string
def test_a_gpu_rounds_as_the_cpu_does_and_calibrates_as_well(string):
    matrix, scheme, x = (
        torch.randn(64, 577) * torch.logspace(-4, 1, 64).unsqueeze(1),
        STRINGS[string],
        torch.randn(900, 577),
    )
    assert round_to_nearest(matrix.cuda(), scheme).same_as(round_to_nearest(matrix, scheme))
    errors = []
    for device in ("cpu", "cuda"):
        weight = quantize_stack("best", matrix[None].to(device), scheme, [InputStats.of(x.to(device))]).to("cpu")
        assert_storable(weight)
        errors.append((x @ (weight.dequantize()[0] - matrix).T).norm().item())
    assert errors[1] == pytest.approx(errors[0], rel=0.05)
