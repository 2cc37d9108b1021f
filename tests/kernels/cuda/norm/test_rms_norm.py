"""The launches between products, against float64."""

import pytest
import torch

from aoquant import kernels
from aoquant.kernels.marlin.stream import Norm, Router, Stream, StreamKernels


def setup(device, dtype):
    def randn(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    return StreamKernels(kernels.named("marlin").describe(0), randn(1)), randn


def assert_rounded(found, wanted, times=1):
    info = torch.finfo(found.dtype)
    torch.testing.assert_close(found.double(), wanted, rtol=times * info.eps, atol=info.tiny + 1e-6)


@pytest.mark.parametrize(("width", "dtype"), [(72, torch.float16), (4104, torch.bfloat16)])
def test_terms_are_added_and_normed(marlin_device, width, dtype):
    own, randn = setup(marlin_device, dtype)
    base, first, second, shares, weight = *(300 * randn(3, 3, width)), randn(3).float(), randn(width)
    stream, y = own.norm(Stream(base).plus(second).plus(first, shares), Norm(weight, 1e4))
    total = base.double() + second + first.double() * shares[:, None]
    assert not stream.terms
    assert ((stream.base - total).abs() <= torch.finfo(dtype).eps * total.abs() + 1e-3).all()
    total = stream.base.double()
    assert_rounded(y, total * (total.square().mean(1, True) + 1e4).rsqrt() * weight, 2)


@pytest.mark.parametrize(
    ("experts", "top_k", "width", "normalize", "shared"),
    [(8, 2, 4096, True, False), (60, 4, 2048, False, True), (128, 8, 6144, True, False), (32, 32, 8, False, True)],
)
def test_routing(marlin_device, experts, top_k, width, normalize, shared):
    own, randn = setup(marlin_device, torch.bfloat16)
    router = Router(
        randn(experts, width) / width**0.5, top_k, normalize, randn(1, width) / width**0.5 if shared else None
    )
    for _ in range(2):  # the second needs the first to have reset its counts
        _, x, routed = own.route(Stream(randn(5, width)), Norm(randn(width), 1e-6), router)
        logits = x.double() @ router.weight.double().T
        chosen = logits.gather(1, routed.ids)
        assert all(len(set(ids)) == top_k for ids in routed.ids.tolist())
        assert_rounded(chosen.bfloat16(), logits.topk(top_k).values, 2)  # equal in bfloat16 may go either way
        shares = chosen.softmax(1) if normalize else logits.softmax(1).gather(1, routed.ids)
        torch.testing.assert_close(routed.shares.double(), shares, rtol=0.03, atol=0)
        if shared:
            gate = (x.double() @ router.gate.double().T).sigmoid()[:, 0]
            torch.testing.assert_close(routed.gate_shares.double(), gate, rtol=0.02, atol=0)


def test_a_row_of_nan_still_names_experts(marlin_device):
    own, randn = setup(marlin_device, torch.bfloat16)
    router = Router(randn(8, 4096), 2, True, None)
    *_, routed = own.route(Stream(randn(1, 4096) * torch.nan), Norm(randn(4096), 1e-6), router)
    assert routed.shares.isnan().all() and set(routed.ids[0].tolist()) <= set(range(8))


@pytest.mark.parametrize("width", [2056, 12])
def test_the_gate(marlin_device, width):
    own, randn = setup(marlin_device, torch.bfloat16)
    gate, up = (5 * randn(3, 2 * width)).chunk(2, 1)
    assert_rounded(own.gate(gate, up), gate.double() * gate.double().sigmoid() * up, 2)
