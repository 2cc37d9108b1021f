"""The gated activation, against float64."""

import pytest
import torch

from aoquant.kernels.cuda.norm.silu_and_mul import silu_and_mul
from tests.kernels.cuda.checks import assert_rounded, normal


@pytest.mark.parametrize("width", [2056, 12])
def test_the_gate(marlin_device, width):
    randn = normal(marlin_device, torch.bfloat16)
    gate, up = (5 * randn(3, 2 * width)).chunk(2, 1)
    assert_rounded(silu_and_mul(gate, up), gate.double() * gate.double().sigmoid() * up, 2)
