from collections import Counter

import pytest

from tests.parallel import cases, every_family


@pytest.mark.parametrize("fault", ["norm over all heads", "factor for each input", "reads a matrix"])
def test_attention_that_would_be_wrong_on_a_slice_stays_whole_aloud(world, fault):
    for warned, noted, sums in world.run(2, cases.patched, fault):
        assert "model.layers.*.self_attn must be replicated" in warned and "self_attn must be replicated" in noted
        assert "mlp" not in warned and sums == 1


def test_experts_are_summed_before_code_that_is_not_linear(world):
    for warned, _, sums in world.run(2, cases.patched, "norm after the experts"):
        assert "replicated" not in warned and sums == 3


@pytest.mark.slow
def test_no_family_is_split_wrongly(world):
    outcomes = Counter(world.run(3, every_family.outcome, name)[0][0] for name in every_family.names())
    print(outcomes)
    assert outcomes["split"] > outcomes.total() / 2
