"""The greedy launch against the sampler's torch operations."""

import pytest
import torch

from aoquant import kernels
from aoquant.engine.prompts import Prompts
from aoquant.engine.sampler import NOT_FINITE, Sampler
from aoquant.engine.settings import Sampling, Settings
from aoquant.kernels.cuda.sampling.greedy import Greedy


@pytest.mark.parametrize("vocabulary", [7, 5003])
def test_the_tokens_are_the_samplers(marlin_device, vocabulary):
    ids = torch.randint(vocabulary, (4, 3), device=marlin_device)
    sampling = tuple(Sampling(repetition_penalty=penalty) for penalty in (1, 1.7, 0.5, 1.1))
    ours, theirs = (Sampler(4, vocabulary, 12, marlin_device) for _ in range(2))
    for sampler in ours, theirs:
        sampler.start(Prompts(ids, ids.new_zeros(4)), Settings(9, min_new_tokens=3, ends=(2,), sampling=sampling))
    greedy = Greedy(kernels.named("marlin").describe(0), torch.bfloat16, ours.sequences())
    for step in range(9):
        logits = (3 * torch.randn(4, vocabulary, device=marlin_device)).round().bfloat16()  # with many ties
        logits[0, 2], logits[1] = 50, -logits[1].abs()
        if step == 8:
            logits[0, 1], logits[1, 5], logits[2], logits[3, 0] = torch.nan, torch.inf, -torch.inf, -torch.inf
        greedy(logits)
        theirs.pick(logits)
        assert torch.equal(ours.tokens, theirs.tokens) and ours.column == theirs.column
        assert step == 8 or torch.equal(ours.last, theirs.last)
    assert (ours.tokens[0, 3:11] == 2).tolist() == [False] * 3 + [True] * 5
    assert (ours.tokens[:, -1] == NOT_FINITE).tolist() == [True, True, True, False]
