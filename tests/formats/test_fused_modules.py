"""Exports, looked up by the names under which vLLM builds its layers."""

import json
import re
import warnings

import pytest
import torch

import aoquant
from tests.tiny_models import tiny

EXPERTS = "model.layers.0.mlp.experts"


def export(folder, family, config, format=None, **options):
    """The saved config and the warnings of other engines, once the folder is known to load with the same weights."""
    model = aoquant.apply_quant(tiny(family), config, **options)
    with warnings.catch_warnings(record=True, action="always") as said:
        aoquant.save(model, folder, format=format)
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = aoquant.load(folder)
    assert aoquant.report(loaded).plan == aoquant.report(model).plan
    torch.testing.assert_close(aoquant.dequantize(loaded).state_dict(), aoquant.dequantize(model).state_dict())
    refusals = [str(each.message) for each in said if " refuses " in str(each.message)]
    return json.loads((folder / "config.json").read_text())["quantization_config"], refusals


def named_group(config, name):
    for group in config["config_groups"].values():
        if any(target.startswith("re:") and re.match(target[3:], name) for target in group["targets"]):
            return group
    return None


def rule(config, name):
    return next(((key[0], value) for key, value in config["dynamic"].items() if re.match(key[2:], name)), None)


@pytest.mark.parametrize(("string", "bits"), [("int4wo-128", 4), ("int8wo", 8)])
def test_a_quantized_head_is_named(tmp_path, string, bits):
    config, said = export(tmp_path, "llama", {"*": "int4wo-128", "lm_head": string})
    assert named_group(config, "lm_head")["weights"]["num_bits"] == bits and not said


@pytest.mark.parametrize("down", ["int4wo-32", "int4wo-per_row"])
def test_experts_that_differ_in_group_size_share_one(tmp_path, down):
    config, said = export(tmp_path, "qwen3_moe", {"*": "int4wo-64", "experts.down_proj": down})
    first, *others = (named_group(config, f"{EXPERTS}.0.{name}_proj") for name in ("gate", "up", "down"))
    assert others == [first, first] and not said


@pytest.mark.parametrize(
    ("family", "config", "format", "expected"),
    [
        ("qwen3_moe", "fp8wo", None, ["vLLM.*FP8 experts.*fp8dq"]),
        ("qwen3_moe", "fp8dq", None, []),
        ("gpt_oss", "int8wo", None, []),
        ("qwen3_moe", {"*": "int4wo-32", "experts.down_proj": "int8wo"}, None, ["vLLM.*down projections"]),
        ("mixtral", {"*": "int4wo-32", "experts.down_proj": None}, "awq", ["vLLM.*down projections"]),
        ("llama", "fp8wo", None, []),
        ("llama", "int4wo-128", "gptq", ["vLLM.*compressed-tensors", "GPTQModel.*gptq_v2"]),
        ("llama", "int4wo-128", "gptq_v2", ["vLLM.*compressed-tensors"]),
    ],
)
def test_what_an_engine_refuses_is_warned_of(tmp_path, family, config, format, expected):
    _, said = export(tmp_path, family, config, format)
    assert len(said) == len(expected) and all(map(re.match, expected, said))


@pytest.mark.parametrize(("exclude", "skipped"), [("experts", [0, 1]), ("layers.1.mlp.experts", [1])])
def test_float_experts_are_listed_as_whole_layers(tmp_path, exclude, skipped):
    layers = [f"model.layers.{layer}.mlp.experts" for layer in (0, 1)]
    config, _ = export(tmp_path / "awq", "qwen3_moe", "int4wo-32", "awq", exclude=exclude)
    assert [n for n in (0, 1) if any(entry in layers[n] for entry in config["modules_to_not_convert"])] == skipped
    config, _ = export(tmp_path / "gptq", "qwen3_moe", "int4wo-32", "gptq", exclude=exclude)
    for ending in ("", ".1.up_proj"):
        assert [n for n in (0, 1) if rule(config, layers[n] + ending) == ("-", {})] == skipped


def test_gptq_rules_cover_fused_layers(tmp_path):
    config, _ = export(tmp_path, "llama", "int4wo-32", "gptq", exclude=["layers.0.self_attn", "layers.1.mlp"])
    for name in ("0.self_attn.q_proj", "0.self_attn.qkv_proj", "1.mlp.gate_up_proj"):
        assert rule(config, f"model.layers.{name}") == ("-", {})
    for name in ("1.self_attn.qkv_proj", "0.mlp.gate_up_proj"):
        assert rule(config, f"model.layers.{name}") is None
