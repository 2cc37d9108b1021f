"""4-bit codes through a table, against float64, in the emulator and on a GPU."""

from dataclasses import replace

import pytest
import torch

from aoquant.kernels.cuda.runtime import Gpu
from tests.kernels.cuda import emulator
from tests.kernels.cuda.cases import own
from tests.kernels.cuda.checks import Watched, check_dense, check_experts, check_swiglu, pack
from tests.weights import exact

BF16, FP16 = torch.bfloat16, torch.float16


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def marlin(marlin_device):
    return Watched(Gpu.of) if marlin_device.type == "cuda" else Watched(lambda _: emulator.GPU, "cpu")


@pytest.mark.parametrize(
    ("string", "dtype"),
    [
        ("nvfp4wo", BF16),
        ("nvfp4wo", FP16),
        ("mxfp4wo", BF16),
        ("iq4wo-32", FP16),
        slow("mxfp4wo", FP16),
        slow("iq4wo-32", BF16),
    ],
    ids=str,
)
def test_every_code_and_scale_is_decoded_exactly(marlin, string, dtype):
    """Rows of the identity pick single weights, which are then rounded once."""
    weight = own(string).weight(64, 128, device=marlin.device)
    if weight.row_scales is not None:
        weight = replace(weight, scales=weight.scales.clamp(min=2**-9), row_scales=torch.ones_like(weight.row_scales))
    packed, spec = pack(marlin, weight)
    rows = torch.eye(128, dtype=dtype, device=marlin.device).split(4)
    assert torch.equal(torch.cat([marlin.linear(x, packed, spec, None) for x in rows]).T, exact(weight).to(dtype))


@pytest.mark.parametrize(
    ("string", "dtype"), [("nvfp4wo", BF16), ("nf4wo-64", BF16), slow("nvfp4wo", FP16), slow("nf4wo-64", FP16)], ids=str
)
def test_the_gemv_the_gemm_and_the_float_copy(marlin, string, dtype):
    check_dense(marlin, own(string).weight(40, 328, device=marlin.device), [1, 16, 260], dtype)


@pytest.mark.parametrize("string", ["nvfp4wo", slow("nf4wo-64")])
def test_experts_keep_their_own_scales(marlin, string):
    check_swiglu(marlin, own(string), (5, 2, 200, 48), [1, 20], BF16)


@pytest.mark.slow
@pytest.mark.parametrize("string", ["nvfp4wo", "nf4wo-64"])
def test_tall_blocks_and_experts_with_a_bias(marlin, string):
    check_dense(marlin, own(string).weight(40, 328, device=marlin.device), [70], BF16)
    check_experts(marlin, own(string).weight(41, 200, experts=[9], device=marlin.device), 2, [2, 20], BF16)
