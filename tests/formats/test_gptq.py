import re
from dataclasses import replace

import pytest
import torch

from aoquant import formats
from aoquant.core.scheme import Scheme
from aoquant.formats import FormatError
from tests import packers
from tests.formats.writing import assert_values, rounded, write
from tests.weights import exact, random_weight


def read(config, tensors, module="proj"):
    return formats.from_config(config).read(module, tensors)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", [32, 128, None])
@pytest.mark.parametrize("kind", [{"packer": "auto_gptq"}, {"packer": "auto_round_v2"}, {"act_order": True}], ids=str)
def test_each_kind_also_with_a_short_last_group(bits, symmetric, group_size, kind):
    layout = packers.gptq(bits, group_size, symmetric, **kind)
    weight = layout.weight(32, 160)
    assert read(layout.config, layout.pack(weight)).same_as(weight)


@pytest.mark.parametrize(("bits", "ones"), [(4, 0x11111111), (8, 0x01010101)])
def test_v1_zero_points_of_0_borrow_from_their_neighbours(bits, ones):
    layout = packers.gptq(bits, 32, False, packer="auto_round_v2")
    weight = layout.weight(32, 64)
    weight.zeros[::3] = 0
    tensors = layout.pack(weight)
    tensors["qzeros"] -= ones  # as GPTQModel saves v1
    assert read(layout.config | {"checkpoint_format": "gptq"}, tensors).same_as(weight)


def test_zero_points_that_autogptq_overwrote_are_noted():
    layout = packers.gptq(symmetric=False, packer="auto_gptq")
    weight = layout.weight(32, 128)
    format = formats.from_config(layout.config)
    format.read("proj", layout.pack(weight))
    assert not format.notes
    weight.zeros[2] = 0
    format.read("proj", layout.pack(weight))
    assert "overwrote" in format.notes[0]


@pytest.mark.parametrize(
    ("made", "claimed", "message"),
    [
        ({"packer": "auto_round_v2"}, {"checkpoint_format": "gptq"}, "Set checkpoint_format to 'gptq_v2'"),
        ({}, {"checkpoint_format": "gptq_v2"}, "Set checkpoint_format to 'gptq'"),
        ({"symmetric": False}, {"sym": True}, "sym is true"),
        ({"act_order": True}, {"desc_act": False}, "desc_act is false"),
        ({}, {"group_size": 64}, "groups of 64"),
        ({}, {"group_size": 160}, "group_size is wrong"),
        ({}, {"bits": 8}, "8 bits"),
    ],
)
def test_a_config_that_the_tensors_contradict(made, claimed, message):
    layout = packers.gptq(**made)
    with pytest.raises(FormatError, match=message):
        formats.from_config(layout.config | claimed).read("proj", layout.pack(layout.weight(32, 256)), (32, 256))


def test_what_an_old_config_leaves_out_is_taken_from_the_tensors():
    for layout in (packers.gptq(), packers.gptq(symmetric=False, act_order=True)):
        weight = layout.weight(32, 256)
        assert read({"quant_method": "gptq", "wbits": 4, "groupsize": 128}, layout.pack(weight)).same_as(weight)


def test_plain_g_idx_gives_no_order_even_with_desc_act():
    layout = packers.gptq()
    assert read(layout.config | {"desc_act": True}, layout.pack(layout.weight(32, 256))).order is None


@pytest.mark.parametrize("value", [-1, 1, 2])
def test_uneven_g_idx_is_an_error(value):
    layout = packers.gptq()
    tensors = layout.pack(layout.weight(32, 256))
    tensors["g_idx"][0] = value
    with pytest.raises(FormatError, match=r"proj\.g_idx does not put 128 inputs"):
        read(layout.config, tensors)


def test_the_first_dynamic_match_wins():
    dynamic = {r"+:.*\.0\..*down": {"bits": 8, "group_size": 32}, r".*down": {"sym": False}, r"-:.*gate$": {}}
    config = packers.gptq().config | {"dynamic": dynamic}
    for module, layout in {
        "layers.0.mlp.down": packers.gptq(8, 32),
        "layers.1.mlp.down": packers.gptq(symmetric=False),
        "layers.0.mlp.up": packers.gptq(),
    }.items():
        weight = layout.weight(32, 128)
        assert read(config, layout.pack(weight), module).same_as(weight)


@pytest.mark.parametrize(
    ("format", "packer"), [("gptq", "auto_gptq"), ("gptq", "auto_round_v1"), ("gptq_v2", "auto_round_v2")]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: rounded("int4wo-128", 32, 256),
        lambda: rounded("int4wo-128", 32, 576),
        lambda: rounded("int4wo-per_row", 32, 96),
        lambda: random_weight(Scheme("int4", 64), 32, 128),
        lambda: random_weight(Scheme("int4", 128, False), 32, 192, reordered=True),
        lambda: random_weight(Scheme("int8", 32, False), 64, 256, reordered=True, scale_dtype=torch.float16),
    ],
)
def test_the_tools_unpack_what_is_written(format, packer, make):
    weight = make()
    tensors, config, _ = write(format, {"proj": weight})
    assert (config["sym"], config["desc_act"]) == (weight.scheme.symmetric, weight.order is not None)
    assert_values(packers.unpack_gptq(tensors["proj"], config, packer), weight)


def test_v1_needs_no_zero_point_of_0():
    weight = rounded("int4wo-32", 32, 64)
    assert not weight.zeros.all()
    tensors, config, notes = write("gptq", {"proj": weight})
    found = read(config, tensors["proj"])
    assert config["checkpoint_format"] == "gptq"
    assert found.zeros.all()
    assert torch.equal(exact(found), exact(weight))
    assert "mirrored" in notes[0]


def test_mixed_bits_go_in_dynamic():
    weights = {
        "a.q": rounded("int4wo-128", 32, 128),
        "a.q2": random_weight(Scheme("int8"), 32, 128, scale_dtype=torch.float16),
        "lm_head": rounded("int4wo-64", 32, 128),
    }
    tensors, config, _ = write("gptq", weights, ["a.gate"])
    assert config["dynamic"] == {r"-:a\.gate$": {}, r"+:a\.q2$": {"bits": 8}}
    assert (config["bits"], config["group_size"], config["lm_head"]) == (4, 64, True)
    for name, weight in weights.items():
        assert torch.equal(exact(read(config, tensors[name], name)), exact(weight))


@pytest.mark.parametrize("string", ["int8wo", "int8dq", "fp8wo"])
def test_what_gptq_cannot_hold(string):
    with pytest.raises(FormatError, match=r"gptq cannot hold proj.*compressed-tensors"):
        write("gptq", {"proj": rounded(string, 32, 128)})


def test_act_order_with_float32_scales_has_only_our_format():
    weight = random_weight(Scheme("int4", 32), 32, 64, reordered=True)
    with pytest.raises(FormatError, match="Only format='native'"):
        write("gptq", {"proj": replace(weight, scales=weight.scales.float() * 1.0001)})


def test_another_width_is_given_for_vllms_fused_layers_too():
    wide = [f"attn.{name}_proj" for name in "qkv"] + ["mlp.experts.0.up_proj", "mlp.experts.0.down_proj"]
    weights = {f"other.{number}": rounded("int4wo-128", 32, 128) for number in range(6)}
    weights |= {name: random_weight(Scheme("int8"), 32, 128, scale_dtype=torch.float16) for name in wide}
    tensors, config, _ = write("gptq", weights)
    for name in ("attn.qkv_proj", "mlp.experts"):
        assert [value for key, value in config["dynamic"].items() if re.match(key[2:], name)] == [{"bits": 8}]
    for name, weight in weights.items():
        assert torch.equal(exact(read(config, tensors[name], name)), exact(weight))
