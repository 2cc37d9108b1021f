import pytest
import torch

from aoquant import formats
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import FormatError
from tests.formats.writing import assert_values
from tests.packers import LAYOUTS, compressed, compressed_arguments, compressed_config, compressed_group, tool


def read(config, tensors, shape=None, module="proj"):
    return formats.from_config(config).read(module, tensors, shape)


@pytest.mark.parametrize("format", ["pack-quantized", "int-quantized"])
@pytest.mark.parametrize("element", ["int4", "int8"])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("strategy", "group_size", "shape"),
    [("tensor", None, (9, 13)), ("channel", None, (9, 13)), ("group", 32, (13, 96)), ("block", 128, (200, 300))],
)
def test_each_integer_form(format, element, symmetric, strategy, group_size, shape):
    layout = compressed(format, Scheme(element, group_size, symmetric), strategy)
    weight = layout.weight(*shape)
    assert read(layout.config, layout.pack(weight)).same_as(weight)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("compressed-int4-asym", 13),  # each half has a partial word of zero points
        ("compressed-int4", 16),
        ("compressed-int4-act_order", 16),
        ("compressed-int8dq", 16),
        ("compressed-fp8dq-per_tensor", 16),
        ("compressed-fp8-block", 200),  # each half has a partial block
        ("compressed-mxfp4", 16),
    ],
)
def test_experts_stacked_by_the_tool(name, width):
    layout = LAYOUTS[name]
    weights = {part: [layout.weight(width, 128) for _ in range(3)] for part in ("gate_proj", "down_proj")}
    weights["up_proj"] = [gate.rows(torch.arange(width) // 128 * 128) for gate in weights["gate_proj"]]
    if "act_order" not in name:
        weights["up_proj"] = [layout.weight(width, 128) for _ in range(3)]
    tensors, members = {}, {}
    for part, experts in weights.items():
        for index, expert in enumerate(experts):
            for suffix, tensor in layout.pack(expert).items():
                tensors[key := f"mlp.experts.{index}.{part}.{suffix}"] = tensor
                members.setdefault(f"mlp.experts.{part}.{suffix}", []).append(key)
    packer = tool("compressed_tensors.entrypoints.convert.converters.moe_expert_packer").MoEExpertPacker
    stacked = packer(r"\.experts\.\d+\.", members).process(tensors)
    gate, down, up = map(Weight.stack, weights.values())
    for module, weight in {"mlp.experts.gate_up_proj": Weight.join([gate, up]), "mlp.experts.down_proj": down}.items():
        own = {key.removeprefix(f"{module}."): value for key, value in stacked.items() if key.startswith(module)}
        assert read(layout.config, own, weight.codes.shape, module).same_as(weight)
        assert read(layout.config, own, None, module).same_as(weight)


def test_a_name_beats_a_pattern_which_beats_a_class():
    cases = {
        "layers.0.q_proj": ("Linear", "compressed-int4"),
        "embed_tokens": ("Embedding", "compressed-int4-asym"),
        "layers.0.down_proj": ("re:.*down_proj", "compressed-int8dq"),
        "layers.1.down_proj": ("layers.1.down_proj", "compressed-fp8dq"),
    }
    groups = [LAYOUTS[name].config["config_groups"]["group_0"] | {"targets": [to]} for to, name in cases.values()]
    for module, (_, name) in cases.items():
        weight = LAYOUTS[name].weight(16, 128)
        assert read(compressed_config(*groups), LAYOUTS[name].pack(weight), module=module).same_as(weight)


@pytest.mark.parametrize(
    ("element", "strategy", "inputs", "scheme"),
    [
        ("int8", "channel", {"strategy": "token", "dynamic": True}, "int8dq"),
        ("int8", "tensor", {"strategy": "token", "dynamic": True}, "int8dq"),
        ("int8", "channel", {"strategy": "token", "dynamic": True, "symmetric": False}, "int8wo"),
        ("int8", "channel", {"strategy": "tensor", "dynamic": False}, "int8wo"),
        ("int8", "channel", {"strategy": "token", "dynamic": True, "num_bits": 4}, "int8wo"),
        ("fp8", "tensor", {"strategy": "token", "dynamic": True}, "fp8dq-per_row"),
        ("fp8", "tensor", {"strategy": "tensor", "dynamic": False}, "fp8wo"),
        ("fp8", "channel", {"strategy": "tensor", "dynamic": True}, "fp8wo"),
        ("fp8", "block", {"strategy": "group", "group_size": 128, "dynamic": True}, "fp8wo-128"),
    ],
)
def test_activations_are_ours_only_where_they_mean_the_same(element, strategy, inputs, scheme):
    layout = compressed("naive-quantized", Scheme(element, 128 if strategy == "block" else None), strategy)
    group = compressed_group("naive-quantized", element, strategy, compressed_arguments(element, **inputs))
    format = formats.from_config(compressed_config(group))
    assert str(format.read("proj", layout.pack(layout.weight(8, 128))).scheme) == scheme
    assert any("weight-only" in note for note in format.notes) == ("wo" in scheme)


def test_tensors_of_early_releases():
    layout = LAYOUTS["compressed-int4"]
    weight = layout.weight(8, 256)
    idle = {"weight_zero_point": torch.zeros(8, 2, dtype=torch.int8), "weight_g_idx": torch.full((256,), -1)}
    assert read(layout.config, layout.pack(weight) | idle).same_as(weight)
    idle["weight_zero_point"][3] = 1
    with pytest.raises(FormatError, match="symmetric"):
        read(layout.config, layout.pack(weight) | idle)

    layout = LAYOUTS["compressed-int4-asym"]
    weight = layout.weight(8, 64)
    assert read(layout.config, layout.pack(weight) | {"weight_zero_point": weight.zeros.char() - 8}).same_as(weight)


def test_int8_codes_under_an_int4_config():
    layout = compressed("int-quantized", Scheme("int8"), "channel")
    with pytest.raises(FormatError, match="do not fit the 4 bits"):
        read(compressed("int-quantized", Scheme("int4"), "channel").config, layout.pack(layout.weight(8, 64)))


@pytest.mark.parametrize(
    ("group", "more", "message"),
    [
        (compressed_group("nvfp4-pack-quantized", "fp4", "tensor_group", group_size=8), {}, "nvfp4wo-8 weights"),
        (compressed_group("marlin-24", "int4", "channel"), {}, "'marlin-24' is not read"),
        (compressed_group("dense", "int4", "channel"), {}, "saved as floats"),
        (compressed_group("pack-quantized", "int3", "channel"), {}, "3 bits"),
        (compressed_group("pack-quantized", "int4", "group"), {}, "with a group_size"),
        (compressed_group("pack-quantized", "fp8", "channel"), {}, "are not read"),
        (compressed_group("pack-quantized", "int4", "channel", targets=["re:("]), {}, "regular expression"),
        (None, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (None, {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
    ],
)
def test_layouts_that_are_not_read(group, more, message):
    config = compressed_config(group) if group else LAYOUTS["compressed-int4"].config
    with pytest.raises(FormatError, match=message):
        formats.from_config(config | more)


@pytest.mark.parametrize(
    ("preset", "scheme"),
    [
        ("W4A16", "int4wo-128-sym"),
        ("W4A16_ASYM", "int4wo-128"),
        ("W4A8", "int4wo-128-sym"),
        ("W8A8", "int8dq"),
        ("FP8", "fp8wo"),
        ("FP8_DYNAMIC", "fp8dq-per_row"),
        ("FP8_BLOCK", "fp8wo-128"),
        ("MXFP4A16", "mxfp4wo"),
        ("MXFP8", "fp8wo-32"),
    ],
)
def test_the_tools_presets_with_the_config_that_it_writes(tmp_path, preset, scheme):
    quantization = tool("compressed_tensors.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(256, 128, bias=False)).requires_grad_(False)
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={preset: ["Linear"]}))
    layer = model[0]
    scales = (1 + torch.rand(layer.weight_scale.shape)) / 2 ** (layer.quantization_scheme.weights.num_bits + 3)
    layer.weight_scale.data = scales.log2().round().exp2() if "MX" in preset else scales
    fake_quantize = tool("compressed_tensors.quantization.lifecycle.forward").fake_quantize
    zeros = getattr(layer, "weight_zero_point", None)
    expected = fake_quantize(layer.weight, layer.weight_scale, zeros, layer.quantization_scheme.weights)
    compressor = tool("compressed_tensors.compressors").ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    (tmp_path / "config.json").write_text("{}")
    compressor.update_config(tmp_path)

    weight = formats.detect(tmp_path, "compressed-tensors", model.state_dict()).read("0", layer.state_dict())
    assert str(weight.scheme) == scheme
    assert_values(expected, weight)
