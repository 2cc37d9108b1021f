"""The residual add and RMSNorm, against float64."""

import pytest
import torch

from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual, add_rms_norm
from tests.kernels.cuda.checks import assert_rounded, normal


@pytest.mark.parametrize(("width", "dtype"), [(72, torch.float16), (4104, torch.bfloat16)])
def test_terms_are_added_and_normed(marlin_device, width, dtype):
    randn = normal(marlin_device, dtype)
    base, first, second, shares, weight = *(300 * randn(3, 5, width)), randn(5).float(), randn(width)
    stream, y = add_rms_norm(Residual(base).plus(second).plus(first, shares), Norm(weight, 1e4))
    total = base.double() + second + first.double() * shares[:, None]
    assert not stream.pending
    assert ((stream.base - total).abs() <= torch.finfo(dtype).eps * total.abs() + 1e-3).all()
    total = stream.base.double()
    assert_rounded(y, total * (total.square().mean(1, True) + 1e4).rsqrt() * weight, 2)


@pytest.mark.parametrize("kind", ["plus one", "weightless"])
def test_other_norms_of_a_range_of_columns(marlin_device, kind):
    randn = normal(marlin_device, torch.bfloat16)
    x, weight = randn(3, 200)[:, 64:136], randn(72) if kind == "plus one" else None
    _, y = add_rms_norm(Residual(x), Norm(weight, 0.5, weight is not None))
    factors = 1 if weight is None else 1 + weight.double()
    assert_rounded(y, x.double() * (x.double().square().mean(1, True) + 0.5).rsqrt() * factors)
