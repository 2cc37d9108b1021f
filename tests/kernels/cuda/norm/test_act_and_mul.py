"""The gated activations, against float64."""

import pytest
import torch

from aoquant.kernels.cuda.norm.act_and_mul import act_and_mul
from aoquant.kernels.cuda.norm.activation import Activation
from tests.kernels.cuda.checks import assert_rounded, normal


@pytest.mark.parametrize(("width", "activation"), [*((2056, each) for each in Activation), (12, Activation.SILU)])
def test_the_gate(marlin_device, width, activation):
    randn = normal(marlin_device, torch.bfloat16)
    gate, up = (5 * randn(3, 2 * width)).chunk(2, 1)
    assert_rounded(act_and_mul(activation, gate, up), activation(gate.double(), up.double()), 2)
