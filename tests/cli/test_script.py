import argparse
import inspect
import subprocess
import sys

import pytest
import torch

import aoquant
from aoquant.models.state import state_of
from tests.tiny_models import outputs, tiny, tokens


def parse(*flags):
    parser = argparse.ArgumentParser()
    for own in ("--model", "--method", "--kernel", "--exclude", "-q"):
        parser.add_argument(own, default="the script's own")
    return aoquant.add_arguments(parser).parse_args(map(str, flags))


def test_every_argument_of_apply_quant_has_a_flag_that_reaches_it(tmp_path):
    (path := tmp_path / "ids.jsonl").write_text("\n".join(map(str, tokens(8, 128).tolist())))
    given = {"config": "INT4wo-32", "method": "gptq", "calibration": path, "kernel": "reference"}
    given |= {"exclude": "layers.0", "include": "lm_head"}
    assert {"model", "fast_generate", *given} == set(inspect.signature(aoquant.apply_quant).parameters)
    args = parse(*(f"--torchao-{name}={value}" for name, value in given.items()), "--no-torchao-fast-generate")
    model = tiny("llama")
    assert aoquant.from_args(model, args) is model and state_of(model).fast_generate is False
    torch.manual_seed(0)
    expected = aoquant.apply_quant(tiny("llama"), **given)
    assert torch.equal(outputs(model), outputs(expected))
    assert aoquant.report(model).to_dict() == aoquant.report(expected).to_dict()


def test_a_dict_or_a_class_of_settings_will_do():
    class Settings:
        torchao_config = "int8wo"

    for args in (Settings(), {"torchao_config": "int8wo"}, vars(parse("--torchao-config", "int8wo"))):
        assert set(aoquant.report(aoquant.from_args(tiny("llama"), args)).plan.values()) == {"int8wo"}


@pytest.mark.parametrize("flags", [[], ["--torchao-config", "none"], ["--torchao-config", ""]], ids=str)
def test_without_a_string_the_model_stays_float(flags):
    assert aoquant.report(aoquant.from_args(tiny("llama"), parse(*flags))).coverage == 0
    with pytest.raises(ValueError, match="--torchao-method does nothing without a --torchao-config"):
        aoquant.from_args(tiny("llama"), parse(*flags, "--torchao-method", "awq"))


def test_mistakes_are_named(capsys):
    with pytest.raises(SystemExit):
        parse("--torchao-config", "int4w0")
    assert "int4wo" in capsys.readouterr().err.rpartition("error:")[2]
    with pytest.raises(TypeError, match=r"Call aoquant\.add_arguments"):
        aoquant.from_args(tiny("llama"), argparse.Namespace())
    with pytest.raises(TypeError, match="not a Namespace"):
        aoquant.add_arguments(parse())


def test_a_scripts_help_imports_no_torch():
    code = "import sys, argparse, aoquant; aoquant.add_arguments(argparse.ArgumentParser()).print_help()\n"
    done = subprocess.run(
        [sys.executable, "-c", code + "print('torch' in sys.modules)"], capture_output=True, text=True
    )
    assert "--torchao-config" in done.stdout and done.stdout.endswith("False\n")
