from dataclasses import replace

import pytest
import torch

from aoquant import formats
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import FormatError
from tests import packers
from tests.formats.writing import assert_values, rounded, write
from tests.weights import random_weight


def read(config, tensors, shape=None):
    return formats.from_config(config).read("proj", tensors, shape)


@pytest.mark.parametrize("version", ["gemm", "gemv", "gemv_fast", "marlin"])
@pytest.mark.parametrize(("group_size", "in_features"), [(32, 256), (64, 1088), (128, 128), (128, 384), (None, 256)])
def test_each_layout_and_group_size(version, group_size, in_features):
    layout = packers.awq(version, group_size, symmetric=version == "marlin")
    weight = layout.weight(64, in_features)
    assert read(layout.config, layout.pack(weight)).same_as(weight)


def test_outputs_0_to_7_make_the_known_word():
    codes = torch.arange(8, dtype=torch.uint8)[:, None].repeat(1, 32)
    tensors, _, _ = write("awq", {"proj": Weight(Scheme("int4", 32), codes, torch.ones(8, 1))})
    assert tensors["proj"]["qweight"].unique().tolist() == [0x75316420]


@pytest.mark.parametrize("version", ["gemm", "gemv", "gemv_fast"])
def test_zero_point_false(version):
    layout = packers.awq(version, 64, symmetric=True)
    weight = layout.weight(32, 128)
    tensors = layout.pack(weight)
    assert read(layout.config, tensors).same_as(weight)
    del tensors["qzeros"]
    assert read(layout.config, tensors).same_as(weight)
    other = packers.awq(version, 64)
    with pytest.raises(FormatError, match=r"proj\.qzeros .* zero_point is false"):
        read(layout.config, other.pack(other.weight(32, 128)))


@pytest.mark.parametrize("version", ["gemm", "gemv", "gemv_fast", "marlin"])
@pytest.mark.parametrize("claimed", [32, 128, -1])
def test_a_wrong_group_size_is_found_even_where_padding_hides_it(version, claimed):
    layout = packers.awq(version, 64, symmetric=version == "marlin")
    with pytest.raises(FormatError, match=r"proj\.scales"):
        read(layout.config | {"group_size": claimed}, layout.pack(layout.weight(64, 256)))


@pytest.mark.parametrize("claimed", ["gemv", "gemv_fast", "marlin"])
def test_a_wrong_version_is_found(claimed):
    layout = packers.awq()
    config = layout.config | {"version": claimed, "zero_point": claimed != "marlin"}
    with pytest.raises(FormatError, match=f"AWQ's {claimed} layout"):
        read(config, layout.pack(layout.weight(128, 128)), (128, 128))


def test_gemv_fast_offsets_must_be_whole_zero_points():
    layout = packers.awq("gemv_fast")
    tensors = layout.pack(layout.weight(8, 128))
    tensors["qzeros"] = tensors["scales"] * -2.5
    with pytest.raises(FormatError, match="whole zero point"):
        read(layout.config, tensors)


def test_an_activations_scales_are_not_a_quantized_layer():
    format = formats.from_config(packers.awq().config)
    assert not format.is_quantized({format.divisor_suffix: torch.float16})
    assert format.is_quantized({"scales": torch.float16, "qzeros": torch.int32})


@pytest.mark.parametrize(
    ("layers", "group_size"),
    [
        ([("int4wo-128", 256)], 128),
        ([("int4wo-256", 512)], 256),
        ([("int4wo-128", 576), ("int4wo-128", 1536)], 64),
        ([("int4wo-32", 64), ("int4wo-128", 256), ("int4wo-per_row", 96)], 32),
        ([("int4wo-per_row", 72), ("int4wo-per_row", 256)], -1),
    ],
)
def test_autoawq_unpacks_what_is_written(layers, group_size):
    weights = {f"proj{index}": rounded(string, 72, width) for index, (string, width) in enumerate(layers)}
    tensors, config, _ = write("awq", weights)
    assert config["group_size"] == group_size
    for name, weight in weights.items():
        assert_values(packers.unpack_awq(tensors[name], config), weight)


def test_symmetric_weights_are_written_with_their_zero_points():
    weight = random_weight(Scheme("int4", 64), 8, 128)
    tensors, config, _ = write("awq", {"proj": weight})
    assert config["zero_point"]
    assert_values(packers.unpack_awq(tensors["proj"], config), weight)


def test_the_skip_list_hits_no_quantized_layer():
    floats = ["lm_head", "model.layers.1.mlp.gate", "model.layers.1.mlp.shared_expert_gate"]
    _, config, _ = write("awq", {"model.layers.0.mlp.gate_proj": rounded("int4wo", 8, 128)}, floats)
    assert config["modules_to_not_convert"] == ["lm_head", "model.layers.1.mlp.gate", "mlp.shared_expert_gate"]


def test_refusals_name_the_format_that_can():
    weight = rounded("int4wo", 8, 128)
    for name, refused, other in [
        ("proj", rounded("int8wo", 8, 128), "compressed-tensors"),
        ("proj", rounded("int4wo", 8, 577), "compressed-tensors"),
        ("proj", rounded("int4wo", 9, 128), "compressed-tensors"),
        ("proj", replace(weight, scales=weight.scales.float() * 1.0001), "compressed-tensors"),
        ("proj", random_weight(weight.scheme, 8, 256, reordered=True), "gptq"),
        ("lm_head", weight, "compressed-tensors"),
    ]:
        with pytest.raises(FormatError, match=f"awq cannot hold {name}.*format='{other}'"):
            write("awq", {name: refused})
        write(other, {name: refused})
