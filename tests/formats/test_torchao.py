"""torchao's own tensors, flattened by torchao."""

import json

import pytest
import torch
import torchao.quantization as ao
import transformers

import aoquant
from aoquant import formats
from aoquant.formats import FormatError
from tests.checkpoint.checkpoints import float_checkpoint, quantized
from tests.packers import tool

MX = "torchao.prototype.mx_formats"


def by_config(config):
    def make(matrix):
        layer = torch.nn.Linear(*matrix.shape[::-1])
        layer.weight.data = matrix
        ao.quantize_(layer, config)
        return layer.weight

    return make


def nvfp4(scaled, swizzled):
    def make(matrix):
        whole = matrix.abs().amax() / 2688 if scaled else None
        return tool(f"{MX}.nvfp4_tensor").NVFP4Tensor.to_nvfp4(
            matrix, per_tensor_scale=whole, is_swizzled_scales=swizzled
        )

    return make


def mx(dtype, swizzled=False):
    return lambda matrix: tool(f"{MX}.mx_tensor").MXTensor.to_mx(matrix, dtype, 32, is_swizzled_scales=swizzled)


def fp8(granularity, inputs=False, dtype=torch.float8_e4m3fn, **bounds):
    kind = tool("torchao.quantization.quantize_.workflows").QuantizeTensorToFloat8Kwargs
    activations = kind(granularity=granularity, **bounds) if inputs else None
    return lambda matrix: ao.Float8Tensor.from_hp(matrix, dtype, granularity, act_quant_kwargs=activations)


def read(tensor, change=lambda metadata: metadata):
    flatten = tool("torchao.prototype.safetensors.safetensors_support").flatten_tensor_state_dict
    tensors, metadata = flatten({"proj.weight": tensor})
    format = formats.from_config({"quant_method": "torchao"})
    format.metadata = change(metadata)
    return format.read("proj", {format.split(key)[1]: part for key, part in tensors.items()}, tensor.shape), format


QUIET = {"version": 2, "set_inductor_config": False}
ASYMMETRIC = ao.MappingType.ASYMMETRIC


@pytest.mark.parametrize(
    ("make", "scheme", "noted"),
    [
        (fp8(ao.PerRow()), "fp8wo", False),
        (fp8(ao.PerTensor()), "fp8wo", False),
        (fp8(ao.PerRow(), True), "fp8dq-per_row", False),
        (fp8(ao.PerTensor(), True), "fp8dq-per_tensor", False),
        (fp8(ao.PerRow(), True, hp_value_ub=1200.0), "fp8wo", True),
        (by_config(ao.Int8WeightOnlyConfig(**QUIET)), "int8wo", False),
        (by_config(ao.Int8DynamicActivationInt8WeightConfig(**QUIET)), "int8dq", False),
        (by_config(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ASYMMETRIC)), "int4wo-32", False),
        (by_config(ao.IntxWeightOnlyConfig(torch.int6, ao.PerGroup(32))), "int8wo-32", False),
        (by_config(ao.Int8DynamicActivationIntxWeightConfig(torch.int4)), "int4wo-32-sym", True),
        (nvfp4(True, False), "nvfp4wo", False),
        (nvfp4(False, True), "nvfp4wo", False),
        (mx(torch.float4_e2m1fn_x2, True), "mxfp4wo", False),
        (mx(torch.float8_e4m3fn), "fp8wo-32", False),
    ],
)
def test_each_tensor_is_read_to_its_own_values(make, scheme, noted):
    tensor = make(torch.randn(304, 160) * torch.rand(304, 1))
    weight, format = read(tensor)
    assert (str(weight.scheme), bool(format.notes)) == (scheme, noted)
    torch.testing.assert_close(weight.dequantize(), tensor.dequantize().float(), rtol=2**-22, atol=0)


def test_what_is_not_read_is_called_that():
    matrix = torch.randn(16, 64)
    for tensor in (fp8(ao.PerRow(), dtype=torch.float8_e5m2)(matrix), mx(torch.float8_e5m2)(matrix)):
        with pytest.raises(FormatError, match="not read"):
            read(tensor)
    tensor = fp8(ao.PerRow())(matrix)
    with pytest.raises(FormatError, match="Int4Tensor, which is not read: its zero points are floats"):
        read(tensor, lambda _: {"proj.weight": json.dumps({"_type": "Int4Tensor", "_data": {}})})
    with pytest.raises(FormatError, match="header does not say"):
        read(tensor, lambda _: {"proj.weight": "{"})


def test_a_checkpoint_that_transformers_saved(tmp_path):
    float_checkpoint(tmp_path / "float", num_hidden_layers=1)
    config = transformers.TorchAoConfig(ao.Int8WeightOnlyConfig(**QUIET))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
    theirs.save_pretrained(tmp_path / "int8", max_shard_size="50KB")
    ours = quantized(aoquant.load(tmp_path / "int8"))
    assert len(ours) == 7
    assert all(
        torch.equal(tensor.dequantize(), theirs.get_parameter(name).dequantize()) for name, tensor in ours.items()
    )
