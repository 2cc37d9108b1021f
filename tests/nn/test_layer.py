import copy
import weakref

import accelerate
import pytest
import torch
from accelerate.utils import set_module_tensor_to_device
from torch import nn
from transformers.pytorch_utils import Conv1D

import aoquant
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from tests.nn.test_moe import build
from tests.spy import DEVICES, captured, quantized, quantized_linear
from tests.tiny_models import outputs, tiny, tokens
from tests.weights import assert_product


def test_the_repr_shows_the_scheme():
    assert repr(quantized_linear()[0]) == "Linear(in_features=64, out_features=24, bias=True, weight=int4wo-32)"
    conv = Conv1D(24, 64)
    layer.install(conv, "weight", quantized(transposed=True)[0])
    assert repr(conv) == "Conv1D(nf=24, nx=64, weight=int4wo-32)"
    assert repr(build()[0]) == "Experts(\n  (act_fn): SiLU()\n  gate_up_proj=int4wo-32, down_proj=int4wo-32\n)"


def test_restore_undoes_install():
    module = nn.Linear(64, 24)
    before, old = set(vars(module)), weakref.ref(module.weight)
    weight, matrix = quantized()
    layer.install(module, "weight", weight)
    layer.install(module, "weight", parameter := module.weight)
    assert old() is None and module.weight is parameter and isinstance(module, nn.Linear)
    layer.restore(module, "weight")
    assert type(module) is nn.Linear and set(vars(module)) == before
    assert type(module.weight) is nn.Parameter and torch.equal(module.weight, matrix.float())


def test_a_subclass_of_linear_keeps_its_forward():
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    module, (weight, matrix), x = Negated(64, 24, bias=False), quantized(), torch.randn(3, 64)
    layer.install(module, "weight", weight)
    assert_product(module(x), x, -matrix)


@pytest.mark.parametrize("device", DEVICES)
def test_converting_a_shared_weight_that_a_view_and_a_weak_reference_hold(device):
    (first, matrix), (second, _) = quantized_linear(kernel=None), quantized_linear()
    second.weight = first.weight
    view, held = first.weight.t(), weakref.ref(first.weight)  # the compiler keeps such references
    nn.Sequential(first, second).to(device, torch.bfloat16)
    assert second.weight is first.weight is held() and view.dtype == torch.float32
    assert first.weight.device.type == device and list(first.state_dict()) == ["weight", "bias"]
    x = torch.randn(3, 64, dtype=torch.bfloat16, device=device)
    assert_product(second(x), x, matrix.to(device), second.bias)


def test_a_parametrized_bias():
    module, matrix = quantized_linear()
    nn.utils.parametrize.register_parametrization(module, "bias", nn.Tanh())
    x = torch.randn(3, 64)
    assert_product(module(x), x, matrix, module.bias)


def test_accelerate_sets_and_moves_the_parameter():
    module, _ = quantized_linear()
    weight, matrix = quantized(dtype=torch.bfloat16)
    set_module_tensor_to_device(module, "weight", "meta")
    assert module.weight.is_meta and isinstance(module.weight, QuantTensor)
    set_module_tensor_to_device(module, "weight", "cpu", weight)
    x = torch.randn(3, 64)
    assert_product(module(x), x, matrix, module.bias)
    assert isinstance(module.weight, nn.Parameter) and not module.weight.requires_grad


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_cpu_offload(family, device):
    model = aoquant.apply_quant(tiny(family, torch.bfloat16), "int4wo-32")
    expected = outputs(copy.deepcopy(model).to(device))
    accelerate.cpu_offload(model, torch.device(device))
    assert all(parameter.is_meta for parameter in model.parameters())
    for _ in range(2):
        with torch.no_grad():
            assert torch.equal(model(tokens().to(device)).logits, expected)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(outputs(model.to(device)), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_dispatch_model_does_not_take_all_weights_for_the_one_that_is_tied(device):
    model = nn.Sequential(*(quantized_linear(64, 64, dtype=torch.bfloat16, kernel=None)[0] for _ in range(4)))
    model[2].weight = model[0].weight
    x = torch.randn(3, 64, dtype=torch.bfloat16, device=device)
    expected = copy.deepcopy(model).to(device)(x)
    main = 0 if device == "cuda" else "cpu"
    accelerate.dispatch_model(model, {"0": main, "1": main, "2": main, "3": "cpu"}, force_hooks=True)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_offload_to_disk_is_refused_and_the_model_still_runs(tmp_path, dtype):
    model = aoquant.apply_quant(tiny("llama", dtype), "int4wo-32")
    expected = outputs(model)
    with pytest.raises(NotImplementedError, match=r"aoquant\.dequantize"):
        accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    assert torch.equal(outputs(model), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_captured_layer_follows_new_inputs_and_loaded_weights(device, rows):
    module, matrix = quantized_linear(dtype=torch.bfloat16, kernel=None, device=device)
    x = torch.zeros(rows, 64, dtype=torch.bfloat16, device=device)
    replay = captured(lambda: module(x), device)
    for _ in range(2):
        x.normal_()
        assert_product(replay(), x, matrix, module.bias)
        other, matrix = quantized_linear(dtype=torch.bfloat16)
        module.load_state_dict(other.state_dict())
        matrix = matrix.to(device)
