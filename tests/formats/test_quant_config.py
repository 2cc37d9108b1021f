"""Finding a folder's config, as tools and people leave it."""

import json

import pytest
import torch

from aoquant import formats
from aoquant.formats import FormatError
from tests.packers import LAYOUTS

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemv"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
OLD_AWQ = {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMV"}
COMPRESSED = LAYOUTS["compressed-int4"].config


def folder(path, config=None, /, **files):
    files = {"config": {"model_type": "llama", "quantization_config": config}} | files
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    return path


def assert_reads(format, name):
    weight = LAYOUTS[name].weight(32, 256)
    assert format.read("proj", LAYOUTS[name].pack(weight), (32, 256)).same_as(weight)


@pytest.mark.parametrize(
    ("name", "config", "files"),
    [
        ("awq-gemv", AWQ, {}),
        ("awq-gemv", None, {"quant_config": OLD_AWQ}),
        ("awq-gemv", None, {"quantize_config": OLD_AWQ}),
        ("awq-gemv", AWQ, {"quant_config": OLD_AWQ}),
        ("awq-gemv", {"Quant_Method": " AWQ", "BITS": "4", "group_size": 64.0, "format": "GEMV", "backend": None}, {}),
        ("awq-gemm", {"quant_method": "awq"}, {}),
        ("awq-gemm", {"quant_method": "awq", "version": "exllama", "zero_point": "True"}, {}),
        ("gptq-asym", None, {"quantize_config": {"bits": 4, "group_size": 64}}),
        ("gptq-asym", None, {"quant_config": {"bits": 4, "group_size": 64, "desc_act": False}}),
        ("gptq-v2", GPTQ | {"group_size": 128}, {"quantize_config": {"checkpoint_format": "GPTQ_V2"}}),
        ("gptq-asym", None, {"config": {"text_config": {"quantization_config": GPTQ}}}),
        ("compressed-int4", None, {"config": {"compression_config": COMPRESSED}}),
        ("compressed-int4", {"quant_method": "compressed_tensors", "quantization_config": COMPRESSED}, {}),
        ("compressed-int4", COMPRESSED | {"sparsity_config": {}, "transform_config": {}}, {}),
    ],
)
def test_where_and_how_a_config_is_written(tmp_path, name, config, files):
    assert_reads(formats.detect(folder(tmp_path, config, **files)), name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends(tmp_path, encoding):
    text = json.dumps({"_name_or_path": "modèle", "quantization_config": AWQ}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_reads(formats.detect(tmp_path), "awq-gemv")


@pytest.mark.parametrize("text", ["", '{"bits": 4,}', '{"bits": 4', "[]", "[" * 100_000, "\0\1\xff"], ids=len)
def test_a_broken_file_is_named(tmp_path, text):
    (tmp_path / "quant_config.json").write_text(text)
    with pytest.raises(FormatError, match=r"quant_config\.json"):
        formats.detect(tmp_path)


def test_a_float_folder(tmp_path):
    assert formats.detect(folder(tmp_path), "None", ["proj.weight"]) is None
    with pytest.raises(FormatError, match="has no quantization config"):
        formats.detect(tmp_path, "awq")


@pytest.mark.parametrize("key", ["a.qweight", "a.weight_packed", "a.weight_scale_inv", "experts.down_proj_blocks"])
def test_quantized_tensors_without_a_config(tmp_path, key):
    with pytest.raises(FormatError, match=f"{key}, but its quantization config is missing"):
        formats.detect(folder(tmp_path), None, ["norm.weight", key])


def test_a_config_without_its_tensors(tmp_path):
    with pytest.raises(FormatError, match="remove the quantization config"):
        formats.detect(folder(tmp_path, AWQ), None, ["proj.weight"])
    with pytest.raises(FormatError, match=r"it has proj\.weight_packed instead"):
        formats.detect(tmp_path, None, ["proj.weight_packed"])
    cache_only = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": {"num_bits": 8}}
    assert formats.detect(folder(tmp_path, cache_only), None, ["proj.weight", "attn.k_scale"])


def test_the_quantization_option_is_only_checked():
    for config, names in ((AWQ, ["awq", " AWQ-Marlin"]), (GPTQ, ["gptq_marlin"]), (COMPRESSED, ["compressed_tensors"])):
        for name in names:
            assert formats.from_config(config, name).method == config["quant_method"]
    with pytest.raises(FormatError, match=r"gptq was asked for, but .* is awq"):
        formats.from_config(AWQ, "gptq_marlin")
    with pytest.raises(FormatError, match="goes in torchao_config"):
        formats.from_config(AWQ, "int4wo-128")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "'hqq' is not read"),
        ({"bits": 4}, "quant_method is missing"),
        ("awq", "must be a JSON object"),
        (AWQ | {"bits": 8}, "4 bits, not 8"),
        (AWQ | {"w_bit": 3}, "bits = 4, but .* w_bit = 3"),
        (AWQ | {"version": "llm-awq"}, "llm.awq"),
        (AWQ | {"backend": "llm-awq"}, "llm.awq"),
        (AWQ | {"version": "marlin"}, "no zero points"),
        (AWQ | {"group_size": 0}, "must be positive"),
        (AWQ | {"group_size": "many"}, "must be a whole number"),
        (AWQ | {"group_size": 10**400}, "must be a whole number"),
        (AWQ | {"zero_point": "maybe"}, "true or false"),
        (GPTQ | {"bits": 3}, "not 3"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "'bitblas' layout"),
        (GPTQ | {"is_marlin_format": True}, "'marlin' layout"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {"(": {}}}, "regular expression"),
        (GPTQ | {"dynamic": {".*up": {"bits": 2}}}, "not 2"),
        ({"quant_method": "fp8", "expert_dtype": "nf4"}, "not nf4"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two positive numbers"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, config, message):
    with pytest.raises(FormatError, match=rf"config\.json.*{message}"):
        formats.detect(folder(tmp_path, config))


def test_two_files_that_disagree(tmp_path):
    with pytest.raises(FormatError, match=r"config\.json has group_size = 64, but quantize_config\.json has .* 32"):
        formats.detect(folder(tmp_path, GPTQ, quantize_config=GPTQ | {"group_size": 32}))


def test_the_names_of_written_formats():
    assert [formats.written_name(name) for name in (None, " AWQ", "Compressed_Tensors")] == [
        None,
        "awq",
        "compressed-tensors",
    ]
    with pytest.raises(FormatError, match="'exl2' is not written"):
        formats.written_name("exl2")
    with pytest.raises(FormatError, match="no quantized weights"):
        formats.plan("awq", {}, torch.float16)
