"""Top-k routing, against float64."""

import pytest
import torch

from aoquant.kernels.cuda.moe.route import MoeRoute, Router
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual
from tests.kernels.cuda.checks import assert_rounded, normal


@pytest.mark.parametrize(
    ("experts", "top_k", "width", "normalize", "shared"),
    [(8, 2, 4096, True, False), (60, 4, 2048, False, True), (128, 8, 6144, True, False), (32, 32, 8, False, True)],
)
def test_routing(marlin_device, experts, top_k, width, normalize, shared):
    route, randn = MoeRoute(marlin_device), normal(marlin_device, torch.bfloat16)
    router = Router(
        randn(experts, width) / width**0.5, top_k, normalize, randn(1, width) / width**0.5 if shared else None
    )
    for _ in range(2):  # the second needs the first to have reset its counts
        _, x, routed = route(Residual(randn(5, width)), Norm(randn(width), 1e-6), router)
        logits = x.double() @ router.weight.double().T
        chosen = logits.gather(1, routed.topk_ids)
        assert all(len(set(ids)) == top_k for ids in routed.topk_ids.tolist())
        assert_rounded(chosen.bfloat16(), logits.topk(top_k).values, 2)  # equal in bfloat16 may go either way
        shares = chosen.softmax(1) if normalize else logits.softmax(1).gather(1, routed.topk_ids)
        torch.testing.assert_close(routed.topk_weights.double(), shares, rtol=0.03, atol=0)
        if shared:
            gate = (x.double() @ router.shared_gate.double().T).sigmoid()[:, 0]
            torch.testing.assert_close(routed.shared_weights.double(), gate, rtol=0.02, atol=0)


def test_a_row_of_nan_still_names_experts(marlin_device):
    route, randn = MoeRoute(marlin_device), normal(marlin_device, torch.bfloat16)
    router = Router(randn(8, 4096), 2, True, None)
    *_, routed = route(Residual(randn(1, 4096) * torch.nan), Norm(randn(4096), 1e-6), router)
    assert routed.topk_weights.isnan().all() and set(routed.topk_ids[0].tolist()) <= set(range(8))
