import copy
import json
import pickle

import pytest
import torch
from torch import nn

from aoquant import apply_quant, dequantize, kernels, report
from aoquant.kernels.reference import Reference
from aoquant.models.state import record_notes
from tests.tiny_models import tiny


def by_name(model):
    return {weight["name"]: weight for weight in report(model).to_dict()["weights"]}


def test_true_bytes():
    model = nn.Sequential(nn.Linear(256, 64), nn.Linear(64, 32, bias=False)).bfloat16()
    result = report(apply_quant(model, "int4wo-128", exclude="1", kernel="reference"))
    packed = 64 * (256 // 2 + 2 * 2 + 2)  # two codes a byte, and two groups with a scale and a zero point each
    assert [(w.scheme, w.kernel, w.bytes_before, w.bytes_after, w.reason) for w in result.weights] == [
        ("int4wo-128", "reference", 64 * 256 * 2, packed, None),
        (None, None, 4096, 4096, "excluded by '1'"),
    ]
    assert (result.bytes_before, result.bytes_after) == (32768 + 4096 + 128, packed + 4096 + 128)
    assert result.coverage == 32768 / result.bytes_before


@pytest.mark.parametrize("family", ["gemma", "t5", "gpt_oss"])
def test_totals_count_each_parameter_once(family):
    model = tiny(family)
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert (report(model).bytes_before, report(model).bytes_after, report(model).coverage) == (size, size, 0)
    assert report(apply_quant(model, "int8wo")).bytes_before == size


def test_the_table_folds_layers_but_not_their_differences():
    model = apply_quant(tiny("qwen2_moe", num_hidden_layers=6), "int4wo", exclude="layers.5.self_attn.q_proj")
    lines = str(report(model)).splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert len(lines) < 25
    assert rows["model.layers.*.mlp.experts.down_proj"][:2] == ["6", "int4wo-128"]
    assert rows["model.layers.*.self_attn.q_proj"][:2] == ["5", "int4wo-128"]
    count, dtype, *sizes, note = rows["model.layers.5.self_attn.q_proj"]
    assert (count, dtype, sizes) == ("1", "float32", ["65.5", "kB"] * 2)
    assert f"[{note}] float: excluded by 'layers.5.self_attn.q_proj'" in lines
    assert any(f"{report(model).coverage:.1%} of the bytes" in line for line in lines)


def test_a_plan_that_names_each_layer_still_folds():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(40)))
    apply_quant(model, {str(index): "int8wo" if index % 2 else None for index in range(40)})
    assert len(str(report(model)).splitlines()) < 10
    apply_quant(dequantize(model), "int8wo", exclude=[f"{index}.weight" for index in range(20)])
    assert len(str(report(model)).splitlines()) < 10


def test_to_dict_is_plain_data():
    data = report(apply_quant(tiny("mixtral"), "fp8dq")).to_dict()
    assert json.loads(json.dumps(data)) == data
    assert set(data) == {
        "weights",
        "bytes_before",
        "bytes_after",
        "coverage",
        "notes",
        "generate_path",
        "generate_reason",
    }


def test_it_follows_the_model_through_copies_and_changes():
    model = apply_quant(tiny("mixtral"), "int8wo", exclude="o_proj")
    record_notes(model, ["KV-cache scales are not used"])
    before = report(model)
    assert "Note: KV-cache scales are not used" in str(before)
    assert report(copy.deepcopy(model)) == report(pickle.loads(pickle.dumps(model))) == before
    assert by_name(model.model.layers[0])["self_attn.o_proj.weight"]["reason"] == "excluded by 'o_proj'"

    halved = report(model.to(torch.bfloat16))
    assert halved.bytes_before == before.bytes_before // 2
    assert {weight.dtype for weight in halved.weights} == {"bfloat16"}

    restored = report(dequantize(model))
    assert (restored.bytes_after, restored.coverage, restored.notes) == (halved.bytes_before, 0, [])
    assert "excluded" not in str(restored)


def test_only_a_head_that_was_tied_counts_as_a_copy():
    import transformers

    config = tiny("bert").config
    for cls, head, tied in [
        ("BertForMaskedLM", "decoder", True),
        ("BertForSequenceClassification", "classifier", False),
    ]:
        model = getattr(transformers, cls)(config)
        size = report(model).bytes_before
        result = report(apply_quant(model, "int8wo", include=head))
        assert result.bytes_before == size
        assert ("adds memory" in str(result)) == tied


def test_a_fallback_gives_its_reason(monkeypatch):
    class Fussy(Reference):
        name = "fussy"

        def why_not(self, spec, device, dtype):
            return "the width is odd" if spec.in_features % 2 else None

    monkeypatch.setattr(kernels, "_PREFERENCE", [Fussy(), Reference()])
    monkeypatch.setitem(kernels.KERNELS, "fussy", Fussy())
    result = report(apply_quant(nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 8)), "int8wo"))
    assert [(w.kernel, w.notes) for w in result.weights] == [
        ("fussy", []),
        ("reference", ["not fussy: the width is odd"]),
    ]
    assert "[1] not fussy: the width is odd" in str(result)


def test_a_model_with_no_weights_and_one_with_no_values():
    assert report(nn.ReLU()).to_dict()["weights"] == []
    assert "0.0% of the bytes" in str(report(nn.ReLU()))
    assert report(nn.Linear(4, 4, device="meta")).bytes_before == 80


def test_a_name_cannot_break_the_table():
    model = nn.ModuleDict({"two\nlines\x1b[2J": nn.Linear(4, 4, bias=False)})
    assert r"two\nlines\x1b[2J" in str(report(model)).splitlines()[1]
