"""Never a random weight: whatever is wrong with a checkpoint's tensors is fatal, and named."""

import random
import re
import shutil

import pytest
import torch
import transformers

import aoquant
from aoquant.checkpoint.convert import convert
from tests.checkpoint.checkpoints import (
    TOOL_FREE,
    edit_config,
    edit_tensors,
    float_checkpoint,
    quantized_checkpoint,
    tensors_of,
)

LAYER = "model.layers.0"
EXPERTS = f"{LAYER}.block_sparse_moe.experts"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    sizes = {"num_hidden_layers": 1, "num_local_experts": 2, "intermediate_size": 128}
    float_checkpoint(root / "float", "mixtral", **sizes)
    for name, layout in TOOL_FREE.items():
        quantized_checkpoint(root / name, layout, "mixtral", **sizes)
    return root


@pytest.fixture
def edited(originals, tmp_path):
    def edited(name, change):
        shutil.copytree(originals / name, tmp_path / name, dirs_exist_ok=True)
        edit_tensors(tmp_path / name, change)
        return tmp_path / name

    return edited


@pytest.mark.parametrize("name", ["float", *TOOL_FREE])
@pytest.mark.parametrize("harm", ["missing", "misshapen"])
def test_any_missing_or_misshapen_tensor_is_named(originals, edited, name, harm):
    keys = sorted(tensors_of(originals / name))
    for key in random.Random(harm).sample(keys, 8):

        def change(tensors, key=key):
            tensor = tensors.pop(key)
            if harm == "misshapen":
                tensors[key] = torch.cat([tensor, tensor[:1]])

        # A parameter that no tensor fills has the model's name, which for the router is not the file's.
        named = re.escape(key).replace("block_sparse_moe", "(block_sparse_moe|mlp)")
        with pytest.raises(ValueError, match=named):
            aoquant.load(edited(name, change), torchao_config="int8wo" if name == "float" else None)


def without(*parts):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if any(part in key for part in parts)]


def copied(old, new):
    return lambda tensors: tensors.update({k.replace(old, new): t.clone() for k, t in tensors.items() if old in k})


def added(key, tensor):
    return lambda tensors: tensors.update({key: tensor})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("q_proj"), r"lacks model\.layers\.0\.self_attn\.q_proj\.weight"),
        (without("q_proj.q"), r"q_proj\.scales is alone"),
        (without("experts.0."), r"experts\.0\.w\d\.q\w+ is missing"),
        (without(".w3."), "the up projection that belongs with"),
        (without(".w2."), r"lacks model\.layers\.0\.mlp\.experts\.down_proj"),
        (copied("experts.1.", "experts.2."), r"experts\.2\.w\d\.\w+ has no place among the 2 experts"),
        (copied(".w1.", ".w4."), r"experts\.0\.w4\.\w+ belongs to a quantized layer"),
        (copied("layers.0.", "layers.1."), r"layers\.1\..* belongs to a quantized layer"),
        (copied("model.layers", "layers"), "are both for"),
        (added(f"{LAYER}.self_attn.q_proj.extra", torch.ones(3)), r"q_proj\.extra belongs to a quantized layer"),
        (added(f"{LAYER}.self_attn.q_proj.weight", torch.ones(128, 128)), r"q_proj\.weight belongs to a quantized"),
        (added(f"{LAYER}.self_attn.q_proj.bias", torch.ones(128)), r"q_proj\.bias belongs to a quantized layer"),
        (added(f"{EXPERTS}.1.w2.bias", torch.ones(128)), r"1\.w2\.bias belongs to a quantized layer"),
        (added("lm_head.scales", torch.ones(1, 160)), r"lm_head\.scales belongs to a quantized layer"),
        (added(f"{LAYER}.mlp.nothing.scales", torch.ones(128)), r"nothing\.scales is alone"),
    ],
)
def test_tensors_without_a_use_and_whole_layers_without_tensors(edited, change, message):
    with pytest.raises(ValueError, match=message):
        aoquant.load(edited("awq-gemm", change))


def test_a_missing_config_is_not_taken_for_a_float_model(edited):
    for name, change in (("awq-gemm", len), ("fp8-block", len), ("fp8-block", without("scale"))):
        edit_config(folder := edited(name, change), quantization_config=None)
        with pytest.raises(ValueError, match="quantization config"):
            aoquant.load(folder)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_float_weight_that_is_not_finite(edited, tmp_path, value):
    folder = edited("float", lambda tensors: tensors[f"{EXPERTS}.1.w2.weight"][5, 7].fill_(value))
    with pytest.raises(ValueError, match=r"experts\.down_proj holds NaN or infinite"):
        aoquant.load(folder, torchao_config="int4wo")
    with pytest.raises(ValueError, match=r"experts\.down_proj holds NaN or infinite"):
        convert(folder, tmp_path / "out", torchao_config="int4wo", max_shard_size=1000)
    assert not (tmp_path / "out").exists()


def test_from_pretrained_is_as_strict(edited):
    folder = edited("float", without("experts.0.w1"))
    with pytest.raises(ValueError, match=r"experts\.0\.w1\.weight is missing"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=aoquant.AoQuantConfig("int8wo"))


def test_a_float_tensor_without_a_place_is_reported_by_transformers(edited):
    folder = edited("float", added("value_head.weight", torch.ones(1, 128)))
    _, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=aoquant.AoQuantConfig("int8wo"), output_loading_info=True
    )
    assert (set(info["unexpected_keys"]), set(info["missing_keys"])) == ({"value_head.weight"}, set())
