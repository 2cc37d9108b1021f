import os

import pytest
import torch

import aoquant
from aoquant.checkpoint.save import export
from aoquant.hub import tensor_files
from tests.checkpoint.checkpoints import (
    TOOL_FREE,
    assert_same_model,
    config_of,
    contents,
    quantized_checkpoint,
    tensors_of,
)
from tests.pretrained import embedding_model, language_model


def assert_same_checkpoint(folder, expected):
    assert contents(folder).keys() == contents(expected).keys()
    assert config_of(folder) == config_of(expected)
    ours, theirs = tensors_of(folder), tensors_of(expected)
    assert ours.keys() == theirs.keys()
    assert all(ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize(
    ("family", "string", "format", "options"),
    [
        ("llama", "int4wo-128", "AWQ", {"dtype": "fp16"}),
        ("llama", "int4wo-per_row", "gptq_v2", {}),
        ("qwen2", "fp8wo", "compressed-tensors", {"include": "lm_head"}),
        ("mixtral", "int4wo-32", "gptq", {"exclude": "layers.1"}),
        ("granitemoe", "int8wo", "compressed-tensors", {}),
        ("gpt2", "fp8dq-per_tensor", "compressed-tensors", {}),
        ("bert", "int8dq", "compressed-tensors", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:load this checkpoint with aoquant.load")
def test_it_writes_what_load_and_save_write(command, tmp_path, family, string, format, options):
    source = tmp_path / "float"
    embedding_model(source) if family == "bert" else language_model(source, family, tie_word_embeddings=True)
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    flags += ["--torchao-config", string, "--format", format, "--max-shard-size", "100KB"]
    status, out, err = command("quantize", "--model", source, "--output", tmp_path / "out", *flags)
    assert (status, out) == (0, "") and f"weights in {string}" in err, err
    model = aoquant.load(source, torchao_config=string, **options)
    aoquant.save(model, tmp_path / "expected", format=format, max_shard_size="100KB")
    assert_same_checkpoint(tmp_path / "out", tmp_path / "expected")


def test_it_converts_a_quantized_checkpoint(command, tmp_path):
    quantized_checkpoint(tmp_path / "awq", TOOL_FREE["awq-gemm"], "mixtral")
    assert command("quantize", "--model", tmp_path / "awq", "-q", "awq", "--output", tmp_path / "out").status == 0
    assert config_of(tmp_path / "out")["quantization_config"]["quant_method"] == "compressed-tensors"
    assert_same_model(aoquant.load(tmp_path / "out"), aoquant.load(tmp_path / "awq"))


def test_shards_are_written_while_the_model_is_still_being_read(command, tmp_path, monkeypatch):
    events, read, write = [], tensor_files.Files.read, export._write_shard

    def reading(self, key, device="cpu", *rest):
        events.extend([key] * (torch.device(device).type != "meta"))
        return read(self, key, device, *rest)

    monkeypatch.setattr(tensor_files.Files, "read", reading)
    monkeypatch.setattr(export, "_write_shard", lambda *arguments: (events.append("shard"), write(*arguments)))
    flags = ["--torchao-config", "int8wo", "--output", tmp_path / "out", "--max-shard-size", "60KB"]
    assert command("quantize", "--model", language_model(tmp_path / "float", num_hidden_layers=4), *flags).status == 0
    runs = " ".join(events).split("shard")
    assert len(runs) > 8 and max(run.count("_proj") for run in runs) <= 7
    assert sorted(set(events) - {"shard"}) == sorted(key for key in events if key != "shard")  # each is read once


def test_refusals_leave_everything_as_it_was(refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    language_model(tmp_path / "float")
    os.symlink("float", "link")
    before = contents(tmp_path)
    flags = ["quantize", "--model", "float", "--output", "out"]
    assert "is a float model" in refusal(*flags)
    flags += ["--torchao-config", "fp8wo"]
    assert "compressed-tensors" in refusal(*flags, "--format", "awq")
    assert "donw_proj" in refusal(*flags, "--exclude", "donw_proj")
    monkeypatch.setattr("aoquant.checkpoint.load.loader.run", lambda *_, **__: pytest.fail("the model was opened"))
    assert "The formats are" in refusal(*flags, "--format", "exl2")
    assert "shard size" in refusal(*flags, "--max-shard-size", "0")
    assert "own folder" in refusal(*flags, "--output", "link")
    assert "is a file" in refusal(*flags, "--output", "float/config.json/out")
    assert contents(tmp_path) == before
