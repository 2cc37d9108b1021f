import pytest
import torch

from aoquant import formats
from aoquant.core.weight import Weight
from aoquant.formats import FormatError
from tests.formats.writing import assert_values
from tests.packers import LAYOUTS, tool
from tests.weights import exact

BLOCK = LAYOUTS["fp8-block"]


@pytest.mark.parametrize("shape", [(256, 256), (200, 300), (64, 100), (129, 128)])
def test_partial_blocks_match_compressed_tensors(shape):
    tensors = BLOCK.pack(BLOCK.weight(*shape))
    dequantizer = tool("compressed_tensors.entrypoints.convert.converters.fp8block_dequantizer").FP8BlockDequantizer
    values = dequantizer(dtype=torch.float32)._create_dequantized_weight(tensors["weight"], tensors["weight_scale_inv"])
    assert_values(values, formats.from_config(BLOCK.config).read("proj", tensors, shape))


def test_exponent_scales():
    tensors = {
        "weight": torch.ones(129, 128).to(torch.float8_e4m3fn),
        "weight_scale_inv": torch.tensor([[120], [130]], dtype=torch.uint8),
    }
    format = formats.from_config(BLOCK.config | {"scale_fmt": "ue8m0"})
    for dtype in (torch.uint8, torch.float8_e8m0fnu):
        found = format.read("proj", tensors | {"weight_scale_inv": tensors["weight_scale_inv"].view(dtype)})
        assert exact(found)[:, 0].tolist() == [2**-7] * 128 + [8]


@pytest.mark.parametrize("name", ["fp8-block", "fp8-per_row", "fp8-per_tensor"])
def test_stacked_experts(name):
    layout = LAYOUTS[name]
    experts = [layout.weight(256, 128) for _ in range(3)]
    parts = [list(layout.pack(expert).values()) for expert in experts]
    keys = ["mlp.experts.down_proj", "mlp.experts.down_proj_scale_inv"]
    format = formats.from_config(layout.config)
    assert {format.split(key)[0] for key in keys} == {keys[0]}
    tensors = {
        format.split(key)[1]: torch.stack(part) for key, part in zip(keys, zip(*parts, strict=True), strict=True)
    }
    assert format.read(keys[0], tensors, (3, 256, 128)).same_as(Weight.stack(experts))


@pytest.mark.parametrize(("name", "noted"), [("fp8-block", True), ("fp8-static", True), ("fp8-per_row", False)])
def test_activations_that_stay_float_are_noted(name, noted):
    assert any("weight-only" in note for note in formats.from_config(LAYOUTS[name].config).notes) == noted


def test_fbgemm_rows_run_weight_only():
    layout = LAYOUTS["fp8-per_row"]
    weight = layout.weight(8, 16)
    found = formats.from_config({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}).read(
        "proj", layout.pack(weight)
    )
    assert str(found.scheme) == "fp8wo"
    assert torch.equal(exact(found), exact(weight))


def test_block_scales_need_the_block_size():
    with pytest.raises(FormatError, match="no weight_block_size"):
        formats.from_config({"quant_method": "fp8"}).read("proj", BLOCK.pack(BLOCK.weight(256, 256)))
