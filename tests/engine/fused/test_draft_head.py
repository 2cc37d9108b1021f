import torch
from torch import nn

from aoquant.engine.fused.draft_head import DraftHead
from aoquant.engine.request import Request
from aoquant.engine.spec import ModelSpec
from aoquant.kernels.cuda.norm.rms_norm import Norm
from tests.engine.fused.test_screened_head import HIDDEN, VOCABULARY, assert_same_top, exact, grid


def test_the_best_tokens_have_the_float_heads_logits(marlin_device):
    layer, x = nn.Linear(1, 1, bias=False), grid(4, HIDDEN, device=marlin_device)
    weight = layer.weight = nn.Parameter(grid(VOCABULARY, HIDDEN, device=marlin_device), requires_grad=False)
    with torch.no_grad():
        found = DraftHead(ModelSpec(None, [], Norm(weight[0], 0.0), layer, False))(x, [Request([1], 1)] * 3)
    assert_same_top(found, wanted := exact(x[:3], weight), 4)
    assert (found != wanted).float().mean() > 0.9  # the others are the copy's
