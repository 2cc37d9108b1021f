"""What `apply_quant` refuses, before it has changed anything."""

import copy

import pytest
import torch
from torch import nn

from aoquant import apply_quant, dequantize, kernels, report
from aoquant.kernels.reference import Reference
from tests.quantize.applying import assert_refused, distance, with_rounded_weights
from tests.spy import DEVICES
from tests.tiny_models import outputs, tiny


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (torch.inf, "infinity"), (-torch.inf, "infinity")])
def test_a_weight_that_is_not_finite_is_named(value, word, device):
    model = tiny("mixtral", torch.bfloat16).to(device)
    model.model.layers[1].mlp.experts.down_proj.data[3, 100, 17] = value
    assert_refused(model, ValueError, rf"layers\.1\.mlp\.experts\.down_proj is not finite.*{word}", "int4wo")


def test_a_meta_weight_is_named():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, device="meta"))
    assert_refused(model, ValueError, r"1\.weight is on the meta device", "int8wo")


def test_offloaded_layers_are_named_and_can_be_excluded(tmp_path):
    from accelerate import dispatch_model

    original = tiny("llama")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = dispatch_model(copy.deepcopy(original), places | {"model.layers.1": "disk"}, offload_dir=tmp_path)
    assert_refused(model, ValueError, r"model\.layers\.1\..* are offloaded", "int8wo")
    apply_quant(model, "int8wo", exclude="layers.1")
    assert distance(outputs(model), outputs(with_rounded_weights(original, model))) < 1e-5


def test_the_same_call_again_is_harmless_and_another_scheme_is_refused():
    model = apply_quant(tiny("mixtral"), "int4wo", exclude="layers.0")
    before, text = list(model.parameters()), str(report(model))
    apply_quant(model, " INT4WO-128", exclude="layers.0")
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert str(report(model)) == text
    assert_refused(
        model, ValueError, r"layers\.1\.self_attn\.q_proj\.weight is already int4wo-128.*dequantize", "fp8wo"
    )
    apply_quant(dequantize(model), "fp8wo")
    assert {weight.scheme for weight in report(model).weights} == {None, "fp8wo"}


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_another_tools_weights_are_named(dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = nn.Parameter(torch.ones(8, 8).to(dtype), requires_grad=False)
    assert_refused(model, ValueError, r"1\.weight is .* already quantized", "int8wo")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Sequential(nn.ReLU(), nn.LayerNorm(4)), {}, "no linear layer"),
        (nn.Conv2d(2, 2, 3), {}, "a convolution"),
        (nn.Linear(4, 4).double(), {}, "float64"),
        (nn.Sequential(nn.Linear(4, 4)), {"exclude": "*"}, "excluded by"),
    ],
)
def test_nothing_to_quantize_is_an_error(model, options, message):
    assert_refused(model, ValueError, f"nothing to quantize.*{message}", "int8wo", **options)


def test_bad_arguments():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    assert_refused(model, ValueError, "Did you mean 'int8wo'", {"0": "int8wo", "1": "int8w"})
    assert_refused(model, ValueError, "matches no parameter", "int8wo", exclude=["donw_proj"])
    assert_refused(model, ValueError, "unknown kernel", "int8wo", kernel="marlim")
    assert_refused(model, ValueError, "mapping is empty", {})
    assert_refused(model, TypeError, "config string", 4)
    with pytest.raises(TypeError, match=r"aoquant\.load"):
        apply_quant("some/model", "int8wo")


class Narrow(Reference):
    name = "narrow"

    def why_not(self, spec, device, dtype):
        return "it is too wide" if spec.in_features > 128 else None


def test_a_forced_kernel_is_checked_on_every_weight_first(monkeypatch):
    monkeypatch.setitem(kernels.KERNELS, "narrow", Narrow())
    assert_refused(tiny("gpt2"), ValueError, r"h\.0\.mlp\.c_proj\.weight: .*too wide", "int4wo", kernel="narrow")
