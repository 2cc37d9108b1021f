import copy
import pickle

import pytest
import torch
from torch import nn
from torchao.quantization import FqnToConfig, quantize_

import aoquant
from tests.tiny_models import outputs, tiny


def by_name(model):
    return {weight.name: weight for weight in aoquant.report(model).weights}


def test_quantize_gives_what_apply_quant_gives():
    model = tiny("llama")
    expected = aoquant.apply_quant(copy.deepcopy(model), aoquant.config("int4wo"), include="lm_head")
    for _ in range(2):
        quantize_(model, aoquant.config("INT4WO-128"))
        assert torch.equal(outputs(model), outputs(expected))
    with pytest.raises(ValueError, match="already int4wo-128"):
        quantize_(model, aoquant.config("int8wo"))


@pytest.mark.parametrize(
    ("family", "pattern"),
    [
        ("mixtral", r"re:.*\.experts\.(gate_up|down)_proj"),
        ("mixtral", r"re:.*\.experts"),
        ("gpt_oss", r"re:.*\.experts\..*"),  # takes in the biases too
        ("gpt2", r"re:.*\.mlp\.c_.*"),
    ],
)
def test_fqn_to_config_reaches_experts_and_conv1d(family, pattern):
    model = tiny(family)
    expected = aoquant.apply_quant(copy.deepcopy(model), {"mlp": "int4wo-64"})
    quantize_(model, FqnToConfig({pattern: aoquant.config("int4wo-64")}), filter_fn=None)
    assert sum(weight.scheme == "int4wo-64" for weight in by_name(model).values()) == 4
    assert torch.equal(outputs(model), outputs(expected))


def test_the_report_shows_what_torchaos_filter_took_and_missed():
    model = tiny("qwen2_moe", tie_word_embeddings=True)
    size = aoquant.report(model).bytes_before
    quantize_(model, aoquant.config("int8wo"))
    weights = by_name(model)
    assert "router" in " ".join(weights["model.layers.0.mlp.shared_expert_gate.weight"].notes)
    assert "adds memory" in " ".join(weights["lm_head.weight"].notes)
    assert "not among the weights chosen" in weights["model.layers.0.mlp.experts.down_proj"].reason
    assert aoquant.report(model).bytes_before == size
    assert outputs(model).isfinite().all()


def test_a_module_that_cannot_be_quantized_is_left_with_a_warning():
    model = nn.Sequential(nn.Conv1d(8, 8, 1), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="stays float") as caught:
        quantize_(model, aoquant.config("int8wo"), filter_fn=lambda module, name: name in ("0", "1", "2"))
    assert len(caught) == 2
    assert [name for name, weight in by_name(model).items() if weight.scheme] == ["2.weight"]


def test_a_weight_that_is_not_finite_is_refused():
    layer = nn.Linear(8, 8)
    layer.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"Linear\.weight is not finite"):
        quantize_(layer, aoquant.config("int8wo"))


def test_configs_are_checked_when_made_and_are_plain_values():
    with pytest.raises(ValueError, match="Did you mean"):
        aoquant.config("int4wo-12")
    assert pickle.loads(pickle.dumps(aoquant.config("fp8dq"))) == aoquant.config("fp8dq-per_row")
    layer = nn.Linear(8, 8)
    quantize_(layer, aoquant.config(None))
    assert type(layer.weight) is nn.Parameter
