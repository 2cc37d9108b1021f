"""Top-k routing, against float64."""

import pytest
import torch

from aoquant.kernels.cuda.moe import route
from aoquant.kernels.cuda.moe.route import MoeRoute
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual
from aoquant.kernels.cuda.router import Router
from tests.kernels.cuda.checks import assert_rounded, normal

SLOW = pytest.mark.slow


@pytest.fixture(params=["one kernel", "matmul"])
def router_of(request, marlin_device, monkeypatch):
    monkeypatch.setattr(route, "_MAX_ROUTER_READS", 2**40 if request.param == "one kernel" else 0)
    return MoeRoute(marlin_device)


@pytest.mark.parametrize(
    ("experts", "top_k", "width", "normalize", "shared"),
    [
        (60, 4, 2048, False, True),
        pytest.param(8, 2, 4096, True, False, marks=SLOW),
        pytest.param(128, 8, 6144, True, False, marks=SLOW),
        pytest.param(32, 32, 8, False, True, marks=SLOW),
        pytest.param(512, 10, 64, True, True, marks=SLOW),
        (48, 40, 8, True, True),  # plain torch
    ],
)
def test_routing(marlin_device, router_of, experts, top_k, width, normalize, shared):
    randn = normal(marlin_device, torch.bfloat16)
    gate = randn(1, width) / width**0.5 if shared else None
    router = Router(randn(experts, width) / width**0.5, top_k, normalize, shared_gate=gate)
    for _ in range(2):  # the second needs the first to have reset its counts
        _, x, routed = router_of(Residual(randn(5, width)), Norm(randn(width), 1e-6), router)
        logits = x.double() @ router.weight.double().T
        chosen = logits.gather(1, routed.topk_ids)
        assert all(len(set(ids)) == top_k for ids in routed.topk_ids.tolist())
        assert_rounded(chosen.bfloat16(), logits.topk(top_k).values, 2)  # equal in bfloat16 may go either way
        shares = chosen.softmax(1) if normalize else logits.softmax(1).gather(1, routed.topk_ids)
        torch.testing.assert_close(routed.topk_weights.double(), shares, rtol=0.03, atol=0)
        if shared:
            gate = (x.double() @ router.shared_gate.double().T).sigmoid()[:, 0]
            torch.testing.assert_close(routed.shared_weights.double(), gate, rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "sigmoid"),
    [
        (72, 6, 2, True),
        pytest.param(256, 8, 4, True, marks=SLOW),
        pytest.param(64, 1, 1, False, marks=SLOW),
        (128, 64, 5, True),  # plain torch
    ],
)
def test_groups_biases_and_scales(marlin_device, router_of, experts, groups, top_groups, sigmoid):
    randn = normal(marlin_device, torch.bfloat16)
    weight, bias, choice_bias, scales = (
        randn(experts, 64) / 8,
        randn(experts),
        randn(experts).float() / 9,
        randn(experts),
    )
    weight = weight.float() * 1.001 if sigmoid else weight  # off the 16-bit values
    router = Router(weight, 6, True, bias, sigmoid, True, choice_bias, groups, top_groups, 2.5, scales)
    _, x, routed = router_of(Residual(randn(7, 64)), Norm(randn(64), 1e-6), router)
    logits = x.double() @ weight.double().T + bias
    all_scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    for scores, ids, weights in zip(all_scores, routed.topk_ids, routed.topk_weights, strict=True):
        choice, size = (scores + choice_bias).tolist(), experts // groups
        sums = [sum(sorted(choice[first : first + size])[-2:]) for first in range(0, experts, size)]
        allowed = [expert for expert in range(experts) if sums[expert // size] >= sorted(sums)[-top_groups]]
        assert ids.tolist() == sorted(allowed, key=choice.__getitem__, reverse=True)[:6]
        wanted = 2.5 * scales[ids].double() * scores[ids] / scores[ids].sum()
        torch.testing.assert_close(weights.double(), wanted, rtol=1e-4, atol=0)


@pytest.mark.parametrize("options", [{}, pytest.param({"sigmoid": True, "num_groups": 4}, marks=SLOW)], ids=str)
def test_a_row_of_nan_still_names_experts(marlin_device, options):
    route, randn = MoeRoute(marlin_device), normal(marlin_device, torch.bfloat16)
    router = Router(randn(8, 4096), 2, **options)
    *_, routed = route(Residual(randn(1, 4096) * torch.nan), Norm(randn(4096), 1e-6), router)
    assert routed.topk_weights.isnan().all() and set(routed.topk_ids[0].tolist()) <= set(range(8))
