import json
import warnings

import pytest
import safetensors.torch
import torch
import transformers

import aoquant
from aoquant import formats
from aoquant.formats import FormatError
from tests.packers import LAYOUTS, tool
from tests.tiny_models import tiny
from tests.weights import exact

GPTQMODEL = {"bits": 8, "group_size": -1, "desc_act": False, "lm_head": False, "pack_dtype": "int32", "meta": {"a": 1}}
INVERSE = GPTQMODEL | {
    **dict.fromkeys(("quant_method", "method"), "fp8"),
    **dict.fromkeys(("format", "checkpoint_format"), "float8_e4m3fn"),
    "weight_scale_method": "row",
    "weight_scale_semantics": "inverse",
}
GROUP = {"targets": ["Linear"], "weights": {"num_bits": 8}, "input_activations": {"num_bits": 8}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"group_0": GROUP}}


def quietly(config):
    with warnings.catch_warnings(action="error"):
        return formats.from_config(config)


def inverse(matrix, rows, columns):
    """FP8 tensors whose scale is 448 / amax of each block, and the values that they stand for."""
    scales = 448 / matrix.abs().unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    codes = (matrix * spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales.squeeze()}, codes.double() / spread.double()


@pytest.mark.parametrize(
    ("more", "block"),
    [
        ({}, (1, 256)),
        ({"weight_scale_semantics": None}, (1, 256)),
        ({"weight_scale_method": None, "weight_scale_semantics": " Inverse"}, (1, 256)),
        ({"weight_scale_method": "tensor"}, (128, 256)),
        ({"weight_scale_method": "block", "weight_block_size": [64, 128]}, (64, 128)),
        ({"dynamic": {"+:pro": {"weight_scale_method": "block", "weight_block_size": [32, 64]}}}, (32, 64)),
    ],
)
def test_inverse_scales_divide(more, block):
    tensors, values = inverse(torch.randn(128, 256) * 0.02, *block)
    torch.testing.assert_close(exact(quietly(INVERSE | more).read("proj", tensors)), values, rtol=2**-23, atol=0)


def test_an_inverse_checkpoint_loads_and_an_unknown_key_is_warned_of_once(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    tensors, name = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes()), "model.layers.0.mlp.up_proj"
    packed, values = inverse(tensors[f"{name}.weight"], 1, tensors[f"{name}.weight"].shape[1])
    tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in packed.items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": INVERSE | {"offset": 3}}))
    with pytest.warns(UserWarning) as said:
        model = aoquant.load(tmp_path, kernel="reference")
        aoquant.save(model, tmp_path / "out")
    assert sum("offset = 3" in str(each.message) for each in said) == 1
    assert any("offset = 3" in note for note in aoquant.report(model).notes)
    torch.testing.assert_close(model.get_submodule(name).weight.dequantize(), values.float())


def test_inverse_scales_that_cannot_be_followed():
    tensors, _ = inverse(torch.randn(4, 8), 1, 8)
    with pytest.raises(FormatError, match="weight_scale_inv holds a zero"):
        quietly(INVERSE).read("proj", tensors | {"weight_scale_inv": torch.zeros(4)})
    with pytest.raises(FormatError, match="weight_scale_semantics"):
        quietly(INVERSE).read("proj", {"weight": tensors["weight"], "weight_scale": torch.ones(4)})


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (INVERSE | {"weight_scale_semantics": "log2"}, "weight_scale_semantics"),
        (INVERSE | {"format": "float8_e5m2"}, "format"),
        (INVERSE | {"rotation": "hadamard"}, "rotation"),
        ({"quant_method": "awq", "adapter": {"name": "lora"}}, "adapter"),
        ({"quant_method": "awq", "pack_dtype": "int16"}, "pack_dtype"),
        ({"quant_method": "gptq", "dynamic": {".*": {"pack_dtype": "int16"}}}, "pack_dtype"),
        (COMPRESSED | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
    ],
)
def test_settings_that_change_values_are_refused(config, key):
    with pytest.raises(FormatError, match=key):
        formats.from_config(config)


@pytest.mark.parametrize(
    "config",
    [
        *({"quant_method": method, "shift": False} for method in formats.QUANTIZATIONS if method != "modelopt"),
        {"quant_method": "modelopt", "quant_algo": "FP8", "shift": False},
        {"quant_method": "gptq", "dynamic": {"+:a": {"shift": 1}}},
        {"quant_method": "gptq", "data_type": "shifted"},
        {"quant_method": "fp8", "scale_fmt": "shifted"},
        {"quant_method": "compressed-tensors", "quantization_config": COMPRESSED | {"shift": 1}},
        *(
            COMPRESSED | {"config_groups": {"group_0": GROUP | more}}
            for more in ({"shift": 1}, {"weights": {"shift": 1}}, {"input_activations": {"shift": 1}})
        ),
    ],
)
def test_unknown_settings_are_warned_of_at_any_depth(config):
    with pytest.warns(UserWarning, match="does not follow: .*shift"):
        formats.from_config(config)


def test_the_tools_own_configs_raise_no_warning():
    made = [transformers.GPTQConfig(4, dataset="c4"), transformers.AwqConfig(), transformers.FineGrainedFP8Config()]
    made += [transformers.FbgemmFp8Config(), transformers.Mxfp4Config()]
    configs = [json.loads(json.dumps(each.to_dict())) for each in made]
    configs += [layout.config for layout in LAYOUTS.values()]
    library = tool("compressed_tensors.quantization")
    for preset, layout in {"W4A16": "pack", "W8A8": "int", "FP8_BLOCK": "float", "FP8": "float"}.items():
        config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, format=f"{layout}-quantized")
        configs.append(config.model_dump(mode="json") | {"version": "0.21.0", "sparsity_config": {}})
    for config in configs:
        assert not quietly(config).unread
