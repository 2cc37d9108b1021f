"""What the plug-ins for vLLM and SGLang do before an engine is involved, and where it lacks their hooks."""

import argparse
import pkgutil
import sys
import tomllib
from pathlib import Path

import pytest

from aoquant.integrations import engines, vllm


def parse(*flags):
    parser = argparse.ArgumentParser(exit_on_error=False)
    engines.adding_flag(lambda parser: parser.add_argument("--quantization"))(parser)
    args = parser.parse_args(flags)
    return engines.take_flag(args), args.quantization


def test_the_flag_implies_the_method_and_is_checked_at_once():
    assert parse() == parse("--torchao-config", "none") == (None, None)
    assert parse("--quantization", "awq") == (None, "awq")
    assert parse("--torchao-config", "INT4WO") == ("int4wo-128", "aoquant")
    with pytest.raises(ValueError, match="needs --quantization aoquant"):
        parse("--torchao-config", "fp8wo", "--quantization", "awq")
    with pytest.raises(argparse.ArgumentError, match="unknown config string"):
        parse("--torchao-config", "int3wo")


def test_an_untested_version_gets_a_warning(recwarn):
    engines.VLLM.check_version("0.32.1+cpu")
    assert not recwarn
    with pytest.warns(UserWarning, match=r"tested with vLLM 0\.26.* this is 0\.3\.2"):
        engines.VLLM.check_version("0.3.2")


def test_a_missing_hook_names_the_versions_and_does_not_stop_the_engine(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.warns(UserWarning, match=r"cannot plug into this vLLM .* works with vLLM 0\.26"):
        vllm.register.__wrapped__()


def test_the_entry_points_exist():
    groups = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]
    for group in "vllm.general_plugins", "sglang.srt.plugins":
        assert pkgutil.resolve_name(groups[group]["aoquant"]).__name__ == "register"
