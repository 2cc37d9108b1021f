from types import SimpleNamespace

import pytest
import torch
from transformers import Gemma3Config, LlamaConfig, MambaConfig, XLNetConfig

from aoquant.models.running import check_token_ids, context_limit


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"rope_type": "default"}, 64),
        ({"rope_type": "linear", "factor": 2.0}, 128),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
    ],
)
def test_the_context_limit_knows_rope_scaling(rope, limit):
    config = LlamaConfig(max_position_embeddings=64, rope_parameters=rope | {"rope_theta": 1e4})
    assert context_limit(config) == context_limit(SimpleNamespace(config=config)) == limit


def test_the_context_limit_is_the_text_models_and_may_be_absent():
    assert context_limit(Gemma3Config(text_config={"max_position_embeddings": 77})) == 77
    assert [context_limit(each) for each in (MambaConfig(), XLNetConfig(), torch.nn.Linear(1, 1))] == [None] * 3


@pytest.mark.parametrize("form", [list, torch.tensor, lambda ids: torch.tensor([ids])])
def test_the_first_id_outside_the_table_is_named(form):
    check_token_ids(form([0, 9]), 10)
    for bad in (-1, 10):
        with pytest.raises(ValueError, match=f"token {bad} is not among the model's 10"):
            check_token_ids(form([3, bad, 50]), 10)
