import json

import pytest
import torch

from aoquant import formats
from aoquant.core.scheme import STRINGS, Scheme
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.formats import FormatError
from tests.formats.writing import assert_values, rounded, write
from tests.packers import LAYOUTS, tool, unpack_compressed
from tests.weights import DISTINCT, exact, random_weight


def check(weights, floats=()):
    """The tool finds each module's group by its own matching, and unpacks it to our values. So do we."""
    tensors, config, notes = write("compressed-tensors", weights, floats)
    config = json.loads(json.dumps(config))
    quantization = tool("compressed_tensors.quantization")
    model = torch.nn.Module()
    for name in (*weights, *floats):
        parent = model
        *path, leaf = name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(leaf, torch.nn.Linear(*weights[name].codes.shape[::-1] if name in weights else (8, 8)))
    quantization.apply_quantization_config(model, quantization.QuantizationConfig.model_validate(config))
    assert not any(hasattr(model.get_submodule(name), "quantization_scheme") for name in floats)
    for name, weight in weights.items():
        layer = model.get_submodule(name)
        assert layer.weight_scale.shape == tensors[name]["weight_scale"].shape
        assert_values(unpack_compressed(tensors[name], layer.quantization_scheme.model_dump()), weight)
        assert torch.equal(exact(formats.from_config(config).read(name, tensors[name])), exact(weight))
    return list(config["config_groups"].values()), notes


@pytest.mark.parametrize(
    "string", sorted({str(scheme) for scheme in map(STRINGS.get, DISTINCT) if scheme.is_integer or scheme.bits == 8})
)
@pytest.mark.parametrize("shape", [(16, 512), (13, 576), (9, 577), (8, 100)])
def test_every_string(string, shape):
    (group,), _ = check({"proj": rounded(string, *shape)}, ["lm_head"])
    assert (group["input_activations"] is not None) == ("dq" in string)


@pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if not layout.reordered])
def test_whatever_was_read(name):
    check({"proj": LAYOUTS[name].weight(200, 384)})


def test_ragged_widths_share_one_smaller_group_but_an_odd_one_stands_alone():
    widths = {"q": 576, "down": 1536, "tower": 4304}
    groups, notes = check({name: rounded("int4wo-128", 8, width) for name, width in widths.items()})
    assert [(group["targets"], group["weights"]["group_size"]) for group in groups] == [
        (["Linear"], 64),
        ([r"re:(.*\.)?tower$"], 16),
    ]
    assert any("4304" in note for note in notes)


def test_mixed_schemes_and_experts():
    weights = {"mlp.shared.up": rounded("fp8dq", 8, 64), "attn.q": rounded("int8wo", 8, 64)}
    weights |= {f"mlp.experts.{e}.{part}": rounded("int4wo-32", 8, 64) for e in range(11) for part in ("up", "down")}
    groups, _ = check(weights, ["mlp.gate"])
    assert groups[-1]["targets"] == [rf"re:(.*\.)?experts\.\d+\.{part}$" for part in ("up", "down")]
    check(weights | {"mlp.experts.1.up": rounded("int8dq", 8, 64)})


def test_all_experts_share_a_form_when_one_width_is_odd():
    widths = {"attn.q": 128, "mlp.experts.0.up": 128, "mlp.experts.0.down": 48}
    groups, _ = check({name: rounded("int4wo-128", 8, width) for name, width in widths.items()})
    assert [group["weights"]["group_size"] for group in groups] == [128, 16]


def test_rows_share_scales_on_disk_only_where_they_do():
    per_tensor = [rounded("fp8dq-per_tensor", 8, 64) for _ in range(2)]
    weights = {
        "blocks": LAYOUTS["fp8-block"].weight(200, 300),
        "groups": random_weight(Scheme("fp8", 128), 8, 192),
        "one": per_tensor[0],
        "two": Weight.join(per_tensor),
    }
    groups, _ = check(weights)
    assert [group["weights"]["strategy"] for group in groups] == ["block", "group", "tensor", "channel"]

    writer = formats.plan(None, {"two": Spec.of(weights["two"])}, torch.float32)
    assert writer.config
    with pytest.raises(RuntimeError, match="after the last weight"):
        writer.write("two", weights["two"])


def test_refusals():
    with pytest.raises(FormatError, match="format='gptq'"):
        write(None, {"proj": random_weight(Scheme("int4", 32), 8, 64, reordered=True)})
    with pytest.raises(FormatError, match="powers of two"):
        write(None, {"proj": random_weight(Scheme("fp4", 32), 8, 64)})
