import torch

from aoquant.models.hooks import has_other_hook, is_shard_hook, is_split
from aoquant.parallel import rank_plan
from aoquant.utils.compat.transformers import is_idle_hook
from tests.tiny_models import tiny


def test_the_hooks_that_capture_outputs_are_idle_and_a_users_are_not():
    model = tiny("llama")
    model(torch.tensor([[1, 2]]), output_hidden_states=True)
    block = model.model.layers[0]
    assert has_other_hook(block) and not has_other_hook(block, is_idle_hook)
    block.register_forward_pre_hook(lambda *_: None)
    assert has_other_hook(block, is_idle_hook, is_shard_hook) and not is_split(model)


def test_every_hook_of_sharding_marks_its_module_and_those_around_it():
    for hook in (
        rank_plan._AllReduce(None),
        rank_plan._Pad(),
        rank_plan._AllGather(None, []),
        rank_plan._LocalExperts(0, 1),
    ):
        model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
        model[0].register_forward_hook(hook)
        assert is_split(model) and is_split(model[0]) and not is_split(model[1])
        assert has_other_hook(model[0], is_idle_hook) and not has_other_hook(model[0], is_shard_hook)
