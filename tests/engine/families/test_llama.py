import pytest
import torch

from aoquant.engine.families import llama
from tests.tiny_models import outputs, tiny


@pytest.mark.parametrize(("dense", "depth"), [([], 2), ([0, 1, 2], 4)])
def test_a_shallow_model_has_each_kind_of_block_and_leaves_the_whole_as_it_was(dense, depth):
    model = tiny("qwen3_moe", num_hidden_layers=5, mlp_only_layers=dense)
    before, found = outputs(model), outputs(llama.shallow(model))
    assert len(model.model.layers) == 5 and torch.equal(outputs(model), before)
    del model.model.layers[depth:]
    assert torch.equal(found, outputs(model))
