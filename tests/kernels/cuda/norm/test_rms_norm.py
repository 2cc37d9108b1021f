"""The residual add and RMSNorm, against float64."""

import pytest
import torch

from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual, add_rms_norm
from tests.kernels.cuda.checks import assert_rounded, normal


@pytest.mark.parametrize(("width", "dtype"), [(72, torch.float16), (4104, torch.bfloat16)])
def test_terms_are_added_and_normed(marlin_device, width, dtype):
    randn = normal(marlin_device, dtype)
    base, first, second, shares, weight = *(300 * randn(3, 3, width)), randn(3).float(), randn(width)
    stream, y = add_rms_norm(Residual(base).plus(second).plus(first, shares), Norm(weight, 1e4))
    total = base.double() + second + first.double() * shares[:, None]
    assert not stream.pending
    assert ((stream.base - total).abs() <= torch.finfo(dtype).eps * total.abs() + 1e-3).all()
    total = stream.base.double()
    assert_rounded(y, total * (total.square().mean(1, True) + 1e4).rsqrt() * weight, 2)
