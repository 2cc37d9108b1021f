import copy
from dataclasses import dataclass

import pytest
import torch
import torch._inductor.config
from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, quantize_
from torchao.quantization.transform_module import register_quantize_module_handler

import aoquant
from aoquant import apply_quant, dequantize, report
from tests.quantize.applying import assert_refused, distance, reasons
from tests.tiny_models import outputs, tiny


@dataclass
class Picky(AOBaseConfig):
    """Treats odd widths as torchao's handlers treat shapes that they dislike."""

    reaction: str


@register_quantize_module_handler(Picky)
def _picky(module, config):
    if module.in_features % 2 == 0:
        quantize_(module, Int8WeightOnlyConfig(set_inductor_config=False))
    elif config.reaction == "fail":
        raise ImportError("needs another package")
    return nn.Identity() if module.in_features % 2 and config.reaction == "swap" else module


def test_torchaos_tensors_run_on_our_choice_of_layers():
    model = tiny("llama")
    expected = copy.deepcopy(model)
    quantize_(expected.model, Int8WeightOnlyConfig(set_inductor_config=False))
    for _ in range(2):
        apply_quant(model, Int8WeightOnlyConfig())
        assert torch.equal(outputs(model), outputs(expected))
    weight = report(model).weights[1]
    assert (weight.scheme, weight.kernel) == ("Int8Tensor", "torchao")
    assert 128 * 128 < weight.bytes_after < 128 * 140
    assert "Int8WeightOnlyConfig" in weight.notes[0]
    assert_refused(model, ValueError, r"q_proj\.weight is .*Int8Tensor.*already quantized", "int8wo")
    assert distance(outputs(dequantize(model)), outputs(expected)) < 1e-5
    assert report(model).coverage == 0


def test_global_settings_and_the_config_are_left_alone():
    def settings():
        return torch._inductor.config.get_config_copy(), torch.get_float32_matmul_precision()

    config, before = Int8WeightOnlyConfig(), settings()
    apply_quant(nn.Linear(8, 8), config)
    assert settings() == before
    assert config.set_inductor_config


def test_experts_stay_float_with_a_warning():
    model = tiny("mixtral")
    with pytest.warns(UserWarning, match="cannot be quantized"):
        apply_quant(model, Int8WeightOnlyConfig())
    assert "a config string covers this one" in reasons(model)["model.layers.0.mlp.experts.down_proj"]
    assert outputs(model).isfinite().all()


@pytest.mark.filterwarnings("ignore:Config Deprecation")
def test_fqn_to_config_is_a_mapping():
    plan = {"_default": Int8WeightOnlyConfig(), r"re:.*experts\..*": aoquant.config("int4wo"), "re:.*o_proj": None}
    model = apply_quant(tiny("mixtral"), FqnToConfig(plan))
    schemes = [weight.scheme for weight in report(model.model.layers[0]).weights]
    assert schemes == ["Int8Tensor"] * 3 + [None, None] + ["int4wo-128"] * 2


def test_a_layer_that_torchao_dislikes_is_never_passed_over_quietly():
    model = nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 8))
    assert_refused(model, ValueError, r"Picky cannot run 1\.weight .*needs another package", Picky("fail"))
    assert_refused(model, ValueError, "replaces modules", Picky("swap"))
    assert_refused(model[1], ValueError, "nothing to quantize.*skips", Picky("skip"))
    with pytest.warns(UserWarning, match="cannot be quantized"):
        apply_quant(model, Picky("skip"))
    assert reasons(model) == {"1.weight": "torchao's Picky skips this shape"}


def test_a_tensor_that_torchao_cannot_dequantize_is_named_before_anything_changes(monkeypatch):
    model = apply_quant(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), {"0": "int8wo", "1": Int8WeightOnlyConfig()})
    monkeypatch.delattr(type(model[1].weight), "dequantize")
    with pytest.raises(ValueError, match=r"1\.weight is of type Int8Tensor, which torchao cannot dequantize"):
        dequantize(model)
    assert not reasons(model)


def test_bad_arguments():
    assert_refused(nn.Linear(8, 8), TypeError, r"Int8WeightOnlyConfig\(\)", Int8WeightOnlyConfig)
    assert_refused(nn.Linear(8, 8), ValueError, "kernel= is for config", Int8WeightOnlyConfig(), kernel="reference")
