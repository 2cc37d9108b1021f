"""Every change of a model is noticed, and no cached prefix outlives one."""

import gc
import weakref

import pytest
import torch
from torch import nn

from aoquant import apply_quant, dequantize
from aoquant.engine.engine import Engine
from aoquant.engine.request import Request
from aoquant.engine.snapshot import Snapshot
from tests.engine.batches import lively
from tests.engine.test_torch_runner import alone

pytestmark = pytest.mark.filterwarnings("error:the .* step failed")
PROMPT = list(range(3, 43))


def quantized():
    return apply_quant(lively("llama"), "int8wo", kernel="reference", exclude=["o_proj"])


def attention(model):
    return model.model.layers[0].self_attn


def load_in_place(model, part):
    model.load_state_dict({key: value for key, value in quantized().state_dict().items() if part in key}, strict=False)


def add_adapter(model):
    peft = pytest.importorskip("peft")
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.eval()


CHANGES = {
    "replaced weight": lambda m: setattr(attention(m).v_proj, "weight", attention(quantized()).v_proj.weight),
    "replaced module": lambda m: setattr(attention(m), "v_proj", attention(quantized()).v_proj),
    "moved": lambda m: m.double(),
    "float data swapped": lambda m: setattr(attention(m).o_proj.weight, "data", attention(m).o_proj.weight.flip(0)),
    "codes loaded": lambda m: load_in_place(m, "v_proj"),
    "codes loaded in inference mode": torch.inference_mode()(lambda m: load_in_place(m, "v_proj")),
    "floats loaded": lambda m: load_in_place(m, "o_proj"),
    "codes written through data": lambda m: attention(m).v_proj.weight.data.copy_(attention(m).k_proj.weight),
    "norm written through data": lambda m: m.model.layers[0].input_layernorm.weight.data.neg_(),
    "row written through data": lambda m: m.model.embed_tokens.weight.data[5].neg_(),
    "dequantized": dequantize,
    "setting": lambda m: setattr(attention(m), "scaling", 0.01),
    "hook": lambda m: attention(m).v_proj.register_forward_hook(lambda _, x, y: -y),
    "global hook": lambda m: nn.modules.module.register_module_forward_hook(
        lambda module, x, y: -y if module is attention(m).v_proj else y
    ),
    "adapter": add_adapter,
}


def answer(engine, prompt):
    with engine.running():
        engine.add(request := Request(list(prompt), 6))
        while engine.busy:
            engine.step()
    return request


@pytest.mark.parametrize("change", CHANGES)
def test_a_cached_prefix_does_not_outlive_a_change(change, monkeypatch):
    monkeypatch.setattr("aoquant.engine.snapshot._SMALL", 1024)  # so that the embedding table counts as large
    model = quantized()
    engine = Engine(model, 64, cached_tokens=64)
    assert [answer(engine, PROMPT).cached_tokens for _ in range(2)] == [0, 32]
    result = CHANGES[change](model)
    try:
        request = answer(engine, PROMPT)
        assert request.cached_tokens == 0 and request.tokens == alone(model, request)
    finally:
        if isinstance(result, torch.utils.hooks.RemovableHandle):
            result.remove()


def test_using_a_model_is_no_change():
    model = quantized()
    snapshot = Snapshot(model)
    model.eval().generate(torch.tensor([PROMPT]), max_new_tokens=2)
    model.generation_config = type(model.generation_config)()
    model.state_dict()
    assert snapshot.same_structure() and snapshot.same_versions()


def test_a_snapshot_does_not_keep_the_model_alive():
    model = quantized()
    snapshot, alive = Snapshot(model), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None and snapshot.same_versions()
