import pytest

from tests.parallel import cases

pytestmark = pytest.mark.gpu


def test_two_ranks_on_one_card_give_the_whole_logits_through_marlin(world):
    for family, ep_size in [("llama", 1), ("qwen2_moe", 1), ("qwen2_moe", 2)]:
        world.run(2, cases.own_kernels, "int4wo-128", family, ep_size, "cuda")


def test_a_group_of_one_on_nccl_is_captured(world):
    world.run(1, cases.captured)
