import pytest

import aoquant
from aoquant.checkpoint.convert import convert
from tests.checkpoint.checkpoints import quantized, quantized_checkpoint


@pytest.mark.parametrize(("layout", "string"), [("fp8-block", "nvfp4wo"), ("gptq-8bit", "int4wo-32")])
def test_8_bits_stream_down_to_4_as_their_float_values_would(tmp_path, layout, string):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 1}
    twin, _ = quantized_checkpoint(tmp_path / "8", layout, "qwen3_moe", **sizes)
    expected = quantized(aoquant.apply_quant(twin, string))
    model = aoquant.load(tmp_path / "8", torchao_config=string)
    _, notes = convert(tmp_path / "8", tmp_path / "4", torchao_config=string)
    for found, said in (model, aoquant.report(model).notes), (aoquant.load(tmp_path / "4"), notes):
        assert quantized(found).keys() == expected.keys()
        assert all(tensor.unpack().same_as(expected[name].unpack()) for name, tensor in quantized(found).items())
        assert any("requantized" in note for note in said)


def test_nothing_else_is_rounded_twice(tmp_path):
    quantized_checkpoint(tmp_path, "fp8-per_row", num_hidden_layers=1)
    with pytest.raises(ValueError, match="is already fp8dq-per_row"):
        aoquant.load(tmp_path, torchao_config="int8wo")
