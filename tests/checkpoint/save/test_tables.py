"""Whole models in the 4-bit schemes that have no zero points."""

import warnings

import pytest
import torch
import transformers

import aoquant
from tests.checkpoint.checkpoints import config_of, quantized
from tests.packers import bitsandbytes, tool
from tests.tiny_models import outputs, tiny, tokens
from tests.weights import TABLE_STRINGS

USUAL = {"nf4wo-64": "bitsandbytes", "iq4wo-32": "aoquant-native"}


def saved(model, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        aoquant.save(model, folder)
    return " ".join(str(each.message) for each in caught)


def assert_comes_back(model, folder):
    ours, theirs = quantized(model), quantized(aoquant.load(folder))
    assert ours.keys() == theirs.keys()
    assert all(
        ours[name].spec == theirs[name].spec and ours[name].unpack().same_as(theirs[name].unpack()) for name in ours
    )


@pytest.mark.parametrize("string", TABLE_STRINGS)
def test_a_calibrated_moe_comes_back_from_its_usual_format(tmp_path, string):
    model = tiny("qwen2_moe", torch.bfloat16, num_hidden_layers=1)
    aoquant.apply_quant(model, string, method="best", calibration=tokens(4, 32))
    assert any(tensor.experts for tensor in quantized(model).values())
    said = saved(model, tmp_path)
    assert config_of(tmp_path)["quantization_config"]["quant_method"] == USUAL.get(string, "compressed-tensors")
    assert ("aoquant's own" in said) == (string == "iq4wo-32")
    assert_comes_back(model, tmp_path)


@pytest.mark.parametrize("string", TABLE_STRINGS[:-1])
def test_transformers_reads_it(tmp_path, string):
    bitsandbytes() if string in USUAL else tool("compressed_tensors")
    model = aoquant.apply_quant(tiny("llama", torch.bfloat16, num_hidden_layers=1), string)
    assert not saved(model, tmp_path)
    theirs = outputs(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")).float()
    ours = outputs(aoquant.dequantize(model)).float()
    assert (ours - theirs).norm() < 2 * torch.finfo(torch.bfloat16).eps * ours.norm()


def test_a_mixture_that_no_other_format_holds_is_saved_in_ours(tmp_path):
    schemes = {"embed_tokens": "nf4wo-64", "down_proj": "int8wo", "*": "nvfp4wo"}
    model = aoquant.apply_quant(tiny("llama", torch.bfloat16, num_hidden_layers=1, intermediate_size=72), schemes)
    assert "aoquant's own" in saved(model, tmp_path)
    assert_comes_back(model, tmp_path)
    with pytest.raises(ValueError, match=r"cannot hold .* Leave the format out"):
        aoquant.save(model, tmp_path, format="compressed-tensors")
