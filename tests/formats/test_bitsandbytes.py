import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from aoquant import formats
from aoquant.core.scheme import Scheme
from aoquant.formats import FormatError
from aoquant.formats.module_tensors import json_tensor
from tests.formats.writing import write
from tests.packers import pack_bitsandbytes, unpack_bitsandbytes
from tests.weights import random_weight

FORMAT = formats.from_config({"quant_method": "bitsandbytes", "load_in_4bit": True})
STATE = "weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("shape", "group_size"), [((200, 128), 64), ((10, 96), 32), ((6, 40), 8)])
def test_the_tools_values_are_read_exactly(kind, nested, shape, group_size):
    tensors = pack_bitsandbytes(torch.randn(shape), quant_type=kind, compress_statistics=nested)
    weight = FORMAT.read("proj", tensors)
    assert weight.scheme.group_size == group_size
    torch.testing.assert_close(weight.dequantize(), unpack_bitsandbytes(tensors), rtol=2**-22, atol=0)


def sample(name):
    """`pack_bitsandbytes` of a [16, 128] matrix by release 0.51.0, and what `unpack_bitsandbytes` made of it."""
    stored = load_file(Path(__file__).with_name("bitsandbytes_samples.safetensors"))
    tensors = {key.partition("/")[2]: tensor for key, tensor in stored.items() if key.startswith(f"{name}/")}
    return tensors, tensors.pop("values")


@pytest.mark.parametrize("name", ["nf4", "fp4-nested"])
def test_stored_samples_are_read(name):
    tensors, values = sample(name)
    torch.testing.assert_close(FORMAT.read("proj", tensors).dequantize(), values, rtol=2**-22, atol=0)


def test_a_sample_is_written_as_the_tool_wrote_it():
    tensors, _ = sample("nf4")
    written, *_ = write(None, {"proj": FORMAT.read("proj", tensors)})
    torch.testing.assert_close(written["proj"], tensors, rtol=0, atol=0)


def test_codes_may_be_stored_as_floats():
    matrix = torch.randn(8, 128)
    both = (pack_bitsandbytes(matrix, quant_type="nf4", quant_storage=dtype) for dtype in (torch.uint8, torch.bfloat16))
    plain, as_floats = (FORMAT.read("proj", tensors) for tensors in both)
    assert plain.same_as(as_floats)


@pytest.mark.parametrize("scheme", [Scheme("nf4", 64), Scheme("nf4", 256), Scheme("bnbfp4", 64)], ids=str)
def test_the_tool_reads_what_is_written(scheme):
    weight = random_weight(scheme, 10, 384)
    tensors, config, _ = write(None, {"proj": weight})
    assert config["quant_method"] == "bitsandbytes"
    torch.testing.assert_close(unpack_bitsandbytes(tensors["proj"]), weight.dequantize(), rtol=2**-22, atol=0)


def with_state(**changes):
    return lambda tensor: json_tensor(json.loads(bytes(tensor.tolist())) | changes)


@pytest.mark.parametrize(
    ("suffix", "harm", "message"),
    [
        ("weight", lambda tensor: tensor[1:], "has 1023 bytes"),
        ("weight.absmax", lambda tensor: tensor * torch.inf, "NaN or infinite"),
        ("weight.quant_map", lambda tensor: tensor.flip(0), "not nf4's table"),
        (STATE, lambda tensor: tensor[1:], "JSON"),
        (STATE, with_state(blocksize=0), "does not describe"),
        (STATE, with_state(shape=[128, 16]), "the model needs"),
    ],
)
def test_damage_is_refused(suffix, harm, message):
    tensors, _ = sample("nf4")
    with pytest.raises(FormatError, match=message):
        FORMAT.read("proj", tensors | {suffix: harm(tensors[suffix])}, (16, 128))


def test_the_8_bit_layout_is_refused():
    with pytest.raises(FormatError, match="8-bit layout is not read"):
        formats.from_config({"quant_method": "bitsandbytes", "load_in_8bit": True})
