"""What holds for every layout: it reads what its own tool packed, and no damage goes unnoticed."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aoquant import formats
from aoquant.core.scheme import STRINGS, Scheme
from aoquant.core.spec import Spec
from aoquant.formats import FormatError
from tests.packers import LAYOUTS
from tests.weights import exact, random_weight

MODULE = "model.layers.0.mlp.down_proj"
SHAPE = (192, 384)
each_layout = pytest.mark.parametrize("name", LAYOUTS)


def packed(name):
    layout = LAYOUTS[name]
    weight = layout.weight(*SHAPE)
    return formats.from_config(layout.config), weight, layout.pack(weight)


def convert(weight, format, dtype=torch.float32):
    writer = formats.plan(format, {MODULE: Spec.of(weight)}, dtype)
    tensors = writer.write(MODULE, weight)
    assert all(tensor.is_contiguous() and tensor.device == weight.codes.device for tensor in tensors.values())
    return formats.from_config(writer.config).read(MODULE, tensors, weight.codes.shape)


@each_layout
def test_reads_exactly_what_the_tool_packed(name):
    format, weight, tensors = packed(name)
    before = {suffix: tensor.clone() for suffix, tensor in tensors.items()}
    assert format.is_quantized({suffix: tensor.dtype for suffix, tensor in tensors.items()})
    for shape in (SHAPE, None):
        found = format.read(MODULE, tensors | {"bias": torch.ones(192), "input_scale": torch.ones(())}, shape)
        assert found.same_as(weight)
        assert found.scales.dtype == weight.scales.dtype
    assert all(torch.equal(tensors[suffix], tensor) for suffix, tensor in before.items())


@each_layout
def test_a_float_module_is_not_quantized_whatever_the_skip_list_says(name):
    format = formats.from_config(LAYOUTS[name].config)
    assert not format.is_quantized({"weight": torch.float16, "bias": torch.float16})
    assert not format.is_quantized({"position_ids": torch.int64})
    assert format.is_quantized({"weight": torch.float8_e4m3fn})  # its scale is lost, which reading then says


@each_layout
def test_each_damaged_tensor_is_named(name):
    format, _, tensors = packed(name)
    optional = {"weight_shape"} | {"awq-gemm-sym": {"qzeros"}}.get(name, set())
    optional |= set() if "act_order" in name else {"g_idx"}
    for suffix, tensor in tensors.items():
        damaged = [torch.cat([tensor.flatten()] * 3), tensor.double(), tensor.flatten()[:0]]
        if tensor.ndim and len(tensor) > 1:
            damaged.append(tensor[:-1])
        if tensor.is_floating_point():
            for value in (torch.nan, -torch.nan) if tensor.itemsize == 1 else (torch.nan, torch.inf):
                floats = tensor.float().clone()
                floats.view(-1)[-1] = value
                damaged.append(floats.to(tensor.dtype))
        for wrong in damaged:
            with pytest.raises(FormatError, match=rf"{MODULE}\.{suffix} "):
                format.read(MODULE, tensors | {suffix: wrong}, SHAPE)
        if suffix not in optional:
            with pytest.raises(FormatError, match=rf"{MODULE}\.{suffix} is missing"):
                format.read(MODULE, {key: value for key, value in tensors.items() if key != suffix}, SHAPE)


@each_layout
def test_another_shape_or_a_stray_tensor_is_an_error(name):
    format, _, tensors = packed(name)
    for shape in ((384, 192), (192, 512), (191, 384), (2, 192, 384), (192,)):
        with pytest.raises(FormatError, match=MODULE):
            format.read(MODULE, tensors, shape)
    with pytest.raises(FormatError, match=rf"{MODULE}\.lora_A belongs to a quantized layer"):
        format.read(MODULE, tensors | {"lora_A": torch.ones(4)}, SHAPE)


def test_static_scales_are_unused_with_a_reason():
    format = formats.from_config(LAYOUTS["fp8-static"].config)
    assert "activation" in format.unused(f"{MODULE}.input_scale")
    assert "activation" in format.unused("model.layers.0.mlp.experts.down_proj_activation_scale")
    assert "KV-cache" in format.unused("model.layers.0.self_attn.k_scale")
    assert format.unused(f"{MODULE}.weight_scale") is None


@each_layout
@pytest.mark.parametrize("format", formats.WRITTEN)
def test_a_conversion_keeps_every_value_or_names_a_format_that_does(name, format):
    weight = LAYOUTS[name].weight(*SHAPE)
    try:
        found = convert(weight, format)
    except FormatError as error:
        (other,) = [each for each in formats.WRITTEN if f"format='{each}'" in str(error)]
        assert MODULE in str(error)
        found = convert(weight, other)
    assert torch.equal(exact(found), exact(weight))
    assert found.scheme.activation == weight.scheme.activation


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([*STRINGS.values(), Scheme("int4", 64), Scheme("int8", 32, False), Scheme("fp8", 128)]),
    st.sampled_from([1, 7, 8, 24, 136]),
    st.sampled_from([1, 8, 31, 32, 96, 108, 160, 256, 577, 576]),
    st.sampled_from(formats.WRITTEN),
    st.booleans(),
)
def test_any_shape_is_written_exactly_or_refused(scheme, out_features, in_features, format, reordered):
    weight = random_weight(scheme, out_features, in_features, scale_dtype=torch.float16, reordered=reordered)
    fits = out_features % 8 == 0 and in_features % (32 if scheme.group_size else 8) == 0 and not scheme.activation
    whole_groups = in_features % (scheme.group_size or 1) == 0
    is_standard = scheme.is_integer or scheme.bits == 8 or (scheme.element.endswith("fp4") and whole_groups)
    holds = {
        "compressed-tensors": is_standard and not reordered,
        "awq": fits and scheme.element == "int4" and not reordered,
        "bitsandbytes": scheme.element == "nf4" and in_features % 32 == 0 and not reordered,
        "native": True,
    }
    if scheme.element == "fp4":
        weight = replace(weight, scales=weight.scales.log2().round().exp2())
    if scheme.element == "nvfp4":
        weight.row_scales.fill_(0.125)
    if holds.get(format, fits and scheme.is_integer):
        assert torch.equal(exact(convert(weight, format)), exact(weight))
    else:
        with pytest.raises(FormatError, match=MODULE):
            convert(weight, format)


@pytest.mark.parametrize("factor", [1e-5, 1e9])
def test_scales_that_the_models_dtype_would_lose_are_refused(factor):
    weight = random_weight(Scheme("int8"), 8, 64)
    weight = replace(weight, scales=weight.scales * factor)
    with pytest.raises(FormatError, match="outside the range of float16"):
        convert(weight, None, torch.float16)
    assert convert(weight, None, torch.bfloat16).same_as(weight)


@pytest.mark.parametrize(("dtype", "noted"), [(torch.bfloat16, True), (torch.float32, False)])
def test_scales_that_an_engine_would_round_are_noted(dtype, noted):
    weight = random_weight(Scheme("int8"), 8, 64)
    writer = formats.plan(None, {MODULE: Spec.of(weight)}, dtype)
    assert torch.equal(writer.write(MODULE, weight)["weight_scale"], weight.scales)
    assert any("rounds them" in note for note in writer.notes) == noted


def test_a_weight_that_was_not_planned_is_refused():
    writer = formats.plan(None, {MODULE: Spec.of(random_weight(Scheme("int8"), 8, 64))}, torch.float32)
    with pytest.raises(ValueError, match="planned"):
        writer.write(MODULE, random_weight(Scheme("int8"), 8, 64, reordered=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("format", "string"),
    [("awq", "int4wo-128"), ("gptq", "int4wo-64"), *((None, s) for s in ("int4wo-128", "int8dq", "fp8dq-per_tensor"))],
)
def test_packing_stays_on_the_tensors_device(device, format, string):
    weight = random_weight(STRINGS[string], 64, 192, reordered=format == "gptq", device=device)
    found = convert(weight, format)
    assert found.codes.device.type == found.scales.device.type == device
    assert torch.equal(exact(found), exact(weight))
