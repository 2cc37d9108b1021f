"""ModelOpt's stacked experts, which Llama 4 and gpt-oss hold inputs first. A square stack would hide a transpose."""

import copy

import pytest
import torch

import aoquant
from aoquant import formats
from aoquant.formats import FormatError, slicing
from tests.checkpoint.checkpoints import edit_config, float_checkpoint, tensors_of
from tests.checkpoint.load.test_spellings import ONE, assert_loads, nvfp4, repack
from tests.tiny_models import tiny

SCHEMES = {"NVFP4": "nvfp4wo", "FP8": "fp8wo"}
each_family = pytest.mark.parametrize("family", ["llama4_text", "gpt_oss"])
each_algorithm = pytest.mark.parametrize("algorithm", SCHEMES)


def stack(algorithm, shape):
    """The tensors by suffix, and the values, of an `[E, K, N]` parameter."""
    experts, k, n = shape
    if algorithm == "FP8":
        codes, scale = torch.randn(shape).mul(64).to(torch.float8_e4m3fn), torch.tensor(3e-4)
        return {"": codes, "_weight_scale": scale, "_input_scale": torch.tensor(0.1)}, codes.float() * scale
    tensors, values = nvfp4((experts * n, k))
    codes, scales, values = (
        each.unflatten(0, (experts, n)).mT for each in (tensors[".weight"], tensors[".weight_scale"], values)
    )
    return {"": codes, "_weight_scale": scales, "_weight_scale_2": tensors[".weight_scale_2"]}, values


def reader(algorithm):
    return formats.from_config({"quant_method": "modelopt", "quant_algo": algorithm})


@each_family
@each_algorithm
def test_stacks_load_with_their_exact_values(tmp_path, family, algorithm):
    model = float_checkpoint(tmp_path, family, **ONE)
    twin = repack(tmp_path, model, lambda _, shape: len(shape) == 3 and stack(algorithm, shape))
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": algorithm})
    assert assert_loads(tmp_path, twin, 2) == {SCHEMES[algorithm]}


def test_stacks_of_a_model_that_holds_outputs_first_are_refused(tmp_path):
    tiny("qwen3_moe", **ONE).save_pretrained(tmp_path, save_original_format=False)
    repack(tmp_path, tiny("qwen3_moe", **ONE), lambda _, shape: len(shape) == 3 and stack("FP8", shape))
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    with pytest.raises(ValueError, match="only where the model holds them inputs first"):
        aoquant.load(tmp_path)


def test_other_layouts_are_refused_and_a_stack_is_never_sliced_as_rows():
    tensors = {"weight": stack("FP8", (2, 32, 32))[0][""], "weight_scale": torch.ones(2, 32)}
    with pytest.raises(FormatError, match="NVFP4 or FP8, not FP8_PER_CHANNEL_PER_TOKEN"):
        reader("FP8_PER_CHANNEL_PER_TOKEN").read("experts.down_proj", tensors)
    with pytest.raises(FormatError, match=r"weight_scale is float32 \[2, 32\]"):
        reader("FP8").read("experts.down_proj", tensors)
    with pytest.raises(FormatError, match="cannot be sliced"):
        slicing.Module(reader("FP8"), "experts.down_proj", (2, 32, 32), {"weight": (2, 32, 32)}, None)


@pytest.mark.slow
@each_family
@each_algorithm
def test_modelopts_own_export_loads_with_the_values_that_it_means(tmp_path, family, algorithm):
    """Needs `pip install nvidia-modelopt`."""
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    floats = tiny(family, **ONE)
    floats.config.architectures = [type(floats).__name__]
    model = mtq.quantize(copy.deepcopy(floats), getattr(mtq, f"{algorithm}_DEFAULT_CFG"), lambda _: None)
    export_hf_checkpoint(model, export_dir=tmp_path)
    stored, loaded = tensors_of(tmp_path), aoquant.dequantize(aoquant.load(tmp_path, kernel="reference"))
    stacks = [key for key, tensor in floats.named_parameters() if tensor.ndim == 3]
    assert len(stacks) == 2
    for key in stacks:
        codes, scale, original = stored[key], stored[f"{key}_weight_scale"], floats.get_parameter(key)
        if algorithm == "FP8":
            theirs = codes.float() * scale
        else:
            packed = NVFP4QTensor(original.mT.shape, torch.float32, codes.mT.contiguous())
            scales = {"scale": scale.mT.contiguous(), "double_scale": stored[f"{key}_weight_scale_2"]}
            theirs = packed.dequantize(torch.float32, block_sizes={-1: 16}, **scales).mT
        torch.testing.assert_close(loaded.get_parameter(key), theirs, rtol=2**-22, atol=0)
        half_step = 2**-4 if algorithm == "FP8" else 2**-2  # relative, for 3 bits of mantissa and for 1
        assert (loaded.get_parameter(key) - original).norm() < half_step * original.norm()
