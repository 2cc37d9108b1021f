import json

import pytest
import torch

import aoquant
from aoquant.cli import main
from tests.pretrained import language_model
from tests.tiny_models import outputs

TEXTS = [f"Text number {number} says that {number * number} is a square." for number in range(32)]


@pytest.mark.parametrize(
    ("family", "method", "format"),
    [("llama", "best", "awq"), ("llama", "awq", "gptq_v2"), ("mixtral", "best", "compressed-tensors")],
)
def test_load_and_the_command_give_what_apply_quant_gives(tmp_path, family, method, format):
    source, file = language_model(tmp_path / "float", family), tmp_path / "texts.jsonl"
    file.write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    expected = aoquant.apply_quant(aoquant.load(source), "int4wo-64", method=method, calibration=TEXTS)
    assert not torch.equal(outputs(expected), outputs(aoquant.load(source, torchao_config="int4wo-64")))
    loaded = aoquant.load(source, torchao_config="int4wo-64", method=method, calibration=file)
    assert torch.equal(outputs(loaded), outputs(expected))

    flags = ["--torchao-config", "int4wo-64", "--method", method.upper(), "--calibration", file, "--format", format]
    assert main([str(word) for word in ("quantize", "--model", source, "--output", tmp_path / "out", *flags)]) == 0
    torch.testing.assert_close(outputs(aoquant.load(tmp_path / "out")), outputs(expected), atol=1e-5, rtol=1e-4)
    with pytest.raises(ValueError, match="quantized already"):
        aoquant.load(tmp_path / "out", torchao_config="int4wo-64", method=method)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "gptq"], "needs a config string"),
        (["--torchao-config", "int4wo", "--calibration", "a.txt"], "Name a method too"),
        (["--torchao-config", "int4wo", "--method", "best", "--calibration", "absent.txt"], "no calibration file"),
        (["--torchao-config", "fp8wo", "--method", "best", "--format", "awq"], "fp8"),
    ],
)
def test_the_command_refuses_before_it_calibrates(tmp_path, capsys, monkeypatch, flags, message):
    source = language_model(tmp_path / "float")
    monkeypatch.setattr("aoquant.checkpoint.load.calibrated.load_and_apply", lambda *_, **__: pytest.fail("it began"))
    assert main(["quantize", "--model", str(source), "--output", str(tmp_path / "out"), *flags]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def budget_flags(source, output, format, spare):
    """A budget of the smallest size with a float table and head, and so many bytes more."""
    smallest = aoquant.report(aoquant.load(source, torchao_config="int4wo-per_row")).bytes_after
    flags = ["--torchao-config", f"auto-{smallest + spare}B", "--format", format]
    return ["quantize", "--model", str(source), "--output", str(output), *flags]


@pytest.mark.parametrize(("format", "tied"), [("awq", False), ("awq", True), ("gptq", True)])
def test_a_budget_that_the_format_cannot_meet_is_refused_before_measuring(tmp_path, capsys, monkeypatch, format, tied):
    source = language_model(tmp_path / "float", tie_word_embeddings=tied)
    monkeypatch.setattr("aoquant.quantize.calibration.allocation.costs", lambda *_: pytest.fail("it began"))
    assert main(budget_flags(source, tmp_path / "out", format, -1)) == 1
    message = capsys.readouterr().err
    assert f"can be made as {format}" in message and "compressed-tensors" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("format", "spare", "flags"), [("compressed-tensors", -1, []), ("awq", 0, ["--exclude", "embed_tokens"])]
)
def test_a_budget_that_the_format_can_meet_is_written(tmp_path, format, spare, flags):
    source = language_model(tmp_path / "float", tie_word_embeddings=True)
    assert main([*budget_flags(source, tmp_path / "out", format, spare), *flags]) == 0
    assert aoquant.report(aoquant.load(tmp_path / "out")).coverage


@pytest.mark.gpu
@pytest.mark.parametrize("room", [0, 1 << 40])
def test_a_model_ends_on_the_gpu_whether_or_not_its_float_form_fits(tmp_path, monkeypatch, room):
    source = language_model(tmp_path / "float")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (room, room))
    model = aoquant.load(source, torchao_config="int4wo", method="best", calibration=TEXTS, device_map="cuda")
    expected = outputs(aoquant.load(source))
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert (outputs(model).cpu() - expected).norm() < 0.3 * expected.norm()
