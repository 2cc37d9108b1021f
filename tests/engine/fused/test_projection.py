"""Merged and fused products against float64."""

from dataclasses import replace

import pytest
import torch

from aoquant.engine.fused.projection import Projection
from aoquant.kernels.cuda.gemm import matmul
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual, add_rms_norm
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from tests.kernels.cuda.cases import ACT_ORDER, own
from tests.weights import assert_product, exact

WIDTH = 328
INT4 = own("int4wo-128")
SLOW = [
    pytest.param(kind, id=str(kind), marks=pytest.mark.slow)
    for kind in (own("fp8wo"), own("int4wo-32"), own("nvfp4wo"), own("nf4wo-64"), ACT_ORDER)
]
KINDS = pytest.mark.parametrize("kind", [pytest.param(INT4, id="int4"), *SLOW])


class Bench:
    """Makes layers, and counts the products that are launched."""

    def __init__(self, device, monkeypatch):
        self.device, self.products = device, 0
        self.order = torch.randperm(WIDTH, device=device).int()
        call = matmul.Matmul.__call__

        def counted(*args):
            self.products += 1
            return call(*args)

        monkeypatch.setattr(matmul.Matmul, "__call__", counted)

    def randn(self, *shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def linear(self, kind, rows, bias=False, own_order=False):
        weight = kind.weight(rows, WIDTH, device=self.device)
        weight = replace(weight, order=self.order) if kind.reordered and not own_order else weight
        linear = torch.nn.Linear(WIDTH, rows, bias, self.device, torch.bfloat16).requires_grad_(False)
        layer.install(linear, "weight", QuantTensor.from_weight(weight, torch.bfloat16, kernel="marlin"))
        linear.exact = exact(weight)
        return linear


@pytest.fixture
def bench(marlin_device, monkeypatch):
    return Bench(marlin_device, monkeypatch)


def assert_near(found, wanted):
    assert ((found - wanted).norm(dim=1) <= 1.5 * torch.finfo(found.dtype).eps * wanted.norm(dim=1)).all()


@KINDS
@pytest.mark.parametrize("rows", [1, 3, 13, 40])
def test_all_that_can_be_fused(bench, kind, rows):
    x, norm = 3 * bench.randn(rows, WIDTH), Norm(bench.randn(WIDTH), 0.5)
    normed = (x.double() * (x.double().square().mean(1, True) + 0.5).rsqrt()).bfloat16() * norm.weight

    layers = [bench.linear(kind, 96, True), bench.linear(kind, 16), bench.linear(kind, 40, True)]
    _, outs = Projection(layers).after_norm(Residual(x), norm)
    for out, linear in zip(outs, layers, strict=True):
        assert_product(out, normed, linear.exact, linear.bias)

    gate, up = bench.linear(kind, 112), bench.linear(kind, 112)
    _, out = Projection([gate, up]).gated_after_norm(Residual(x), norm)
    assert_near(out, torch.nn.functional.silu(normed.double() @ gate.exact.T) * (normed.double() @ up.exact.T))

    down, base, shares = bench.linear(kind, 72), bench.randn(rows, 72), bench.randn(rows).float()
    stream = Projection([down]).onto(Residual(base), x, shares)
    assert bool(stream.pending) == (rows > 16)
    stream, _ = add_rms_norm(stream, Norm(bench.randn(72), 0.5))
    assert_near(stream.base, base + x.double() @ down.exact.T * shares[:, None])
    assert bench.products == 3


@pytest.mark.slow
@pytest.mark.parametrize("case", ["schemes", "tile", "orders"])
def test_weights_that_cannot_be_merged_are_multiplied_apart(bench, case):
    layers = {
        "schemes": lambda: [bench.linear(INT4, 32), bench.linear(own("int8wo"), 32)],
        "tile": lambda: [bench.linear(INT4, 24), bench.linear(INT4, 32)],
        "orders": lambda: [bench.linear(ACT_ORDER, 32, own_order=True) for _ in range(2)],
    }[case]()
    x = bench.randn(1, WIDTH)
    for out, linear in zip(Projection(layers)(x), layers, strict=True):
        assert_product(out, x, linear.exact)
    assert bench.products == 2


@pytest.mark.slow
def test_a_gate_with_biases(bench):
    gate, up, x = bench.linear(INT4, 32, True), bench.linear(INT4, 32, True), bench.randn(1, WIDTH) / 20
    first, second = (x.double() @ each.exact.T + each.bias for each in (gate, up))
    assert_near(Projection([gate, up]).gated(x), torch.nn.functional.silu(first) * second)
