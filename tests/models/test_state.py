import copy
import pickle

import pytest
import torch
from torch import nn

import aoquant
from aoquant.models.state import Method, State, forget, loaded_state, record_skip, state_of, update_state
from aoquant.quantize.report import uncalibrated
from tests.tiny_models import tiny


def attributes(module):
    return [name for name in vars(module) if "aoquant" in name]


def test_every_attribute_of_an_old_pickle_is_read_and_the_first_change_moves_them_all():
    layer = aoquant.apply_quant(nn.Sequential(nn.Linear(32, 32)), "int8wo")[0]
    outcome = "calibrated on 8 tokens, but expert 1 saw none and got plain rounding"
    vars(layer).update(
        _aoquant_skips={"other": "excluded: by name"},
        _aoquant_stock={"third": "Int8WeightOnlyConfig()"},
        _aoquant_methods={"weight": f"gptq: {outcome}", "fourth": "awq: calibrated on 8 tokens"},
        _aoquant_notes=["a note"],
        _aoquant_source="/models/one",
        _aoquant_sharded=True,
        _aoquant_unmerged=(layer.weight,),
    )
    layer = pickle.loads(pickle.dumps(layer))
    for count in (7, 1):
        state = state_of(layer)
        assert len(attributes(layer)) == count
        assert (state.skips, state.torchao_configs) == (
            {"other": "excluded: by name"},
            {"third": "Int8WeightOnlyConfig()"},
        )
        assert state.methods == {
            "weight": Method(name="gptq", outcome=outcome, fell_back=True),
            "fourth": Method(name="awq", outcome="calibrated on 8 tokens", fell_back=False),
        }
        assert (state.notes, state.source, state.sharded) == (("a note",), "/models/one", True)
        assert state.unmerged is layer.weight
        assert uncalibrated(nn.Sequential(layer)) == [f"0.weight: method gptq: {outcome}"]
        update_state(layer, stamps={"config.json": None})


def test_what_is_taken_back_from_an_old_pickle_stays_gone():
    layer = nn.Linear(2, 2)
    vars(layer).update(_aoquant_skips={"weight": "a reason"}, _aoquant_notes=["a note"])
    forget(layer)
    assert state_of(layer) == State() and not attributes(layer)


def test_a_float_model_with_a_record_pickles_without_our_classes():
    layer = nn.Linear(2, 2)
    record_skip(layer, "weight", "a reason")
    update_state(layer, source="/models/one")
    data = pickle.dumps(layer)
    assert b"aoquant." not in data and state_of(pickle.loads(data)) == state_of(layer) != State()


def test_a_shallow_copy_has_its_own_record_and_an_unknown_field_is_refused():
    layer = nn.Linear(2, 2)
    record_skip(layer, "weight", "a reason")
    record_skip(copy.copy(layer), "weight", "another")
    with pytest.raises(TypeError, match="sorce"):
        update_state(layer, sorce="here")
    assert state_of(layer) == State(skips={"weight": "a reason"})


def test_the_source_is_found_through_a_wrapper_but_not_in_a_part_of_another_model():
    model, other = tiny("llama"), tiny("llama")
    update_state(model, source="/models/one")
    other.part = model
    assert loaded_state(torch.compile(model, backend="eager")).source == "/models/one"
    assert loaded_state(other).source is None
