import pytest
import torch

from aoquant import formats
from aoquant.formats import FormatError
from tests.packers import pack_mxfp4, unpack_mxfp4
from tests.weights import exact

EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"
FORMAT = formats.from_config({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})


def test_torchao_packs_and_transformers_agrees():
    tensors = pack_mxfp4(torch.randn(3, 10, 96) * torch.rand(3, 10, 1))
    for shape in ((3, 10, 96), None):
        weight = FORMAT.read(EXPERTS, tensors, shape)
        assert torch.equal(exact(weight), unpack_mxfp4(tensors).double())


def test_every_exponent_is_exact_and_255_is_an_error():
    tensors = {"blocks": torch.zeros(255, 1, 16, dtype=torch.uint8), "scales": torch.arange(255).byte()[:, None]}
    assert FORMAT.read(EXPERTS, tensors).scales.double().flatten().tolist() == [2.0**e for e in range(-127, 128)]
    with pytest.raises(FormatError, match="NaN"):
        FORMAT.read(EXPERTS, tensors | {"scales": tensors["scales"] + 1})


def test_keys():
    for suffix in ("blocks", "scales", "bias"):
        assert FORMAT.split(f"{EXPERTS}_{suffix}") == (EXPERTS, suffix)
    assert FORMAT.split("model.layers.0.mlp.router.weight") == ("model.layers.0.mlp.router", "weight")
    assert not FORMAT.is_quantized({"weight": torch.bfloat16, "bias": torch.bfloat16})


@pytest.mark.parametrize("suffix", ["blocks", "scales"])
def test_a_missing_or_short_tensor_is_named(suffix):
    tensors = pack_mxfp4(torch.randn(2, 4, 64))
    with pytest.raises(FormatError, match=f"{suffix} is uint8"):
        FORMAT.read(EXPERTS, tensors | {suffix: tensors[suffix][:1]}, (2, 4, 64))
    del tensors[suffix]
    with pytest.raises(FormatError, match=f"{suffix} is missing"):
        FORMAT.read(EXPERTS, tensors, (2, 4, 64))
