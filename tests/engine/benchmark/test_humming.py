import pytest
import torch

from benchmarks.decoding import humming
from tests.engine.benchmark import fake_humming
from tests.tiny_models import outputs, tiny, tokens


@pytest.mark.parametrize(("rows", "block"), [(1, 8), (16, 8), (128, 16), (7, 1)])
def test_routing_is_what_a_plain_loop_gives(rows, block):
    ids = torch.rand(rows, 60).topk(4).indices
    slots, owners = [], []
    for expert in range(60):
        own = [slot for slot, owner in enumerate(ids.flatten().tolist()) if owner == expert]
        slots += own + [ids.numel()] * (-len(own) % block)
        owners += [expert] * -(-len(own) // block)
    torch.compiler.reset()
    found, found_owners, length = torch.compile(humming.route, backend="eager", fullgraph=True)(ids, 60, block)
    assert found[:length].tolist() == slots and found_owners[: length // block].tolist() == owners
    assert (found[length:] == ids.numel()).all() and found_owners.max() < 60


@pytest.mark.parametrize("shape", [(1, 1), (2, 40)])
def test_a_converted_model_computes_the_same(shape, monkeypatch):
    fake_humming.install(monkeypatch)
    model = tiny("qwen2_moe")
    expected = outputs(model, tokens(*shape))
    humming.convert(model, "int4", experts=True)
    torch.testing.assert_close(outputs(model, tokens(*shape)), expected)
    assert not [name for name, weight in model.named_parameters() if "proj" in name and weight.ndim > 1]
