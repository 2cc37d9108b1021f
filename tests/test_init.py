import subprocess
import sys

import pytest

import aoquant


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_every_public_name_is_what_it_says():
    for name in aoquant.__all__:
        assert callable(getattr(aoquant, name)) and getattr(aoquant, name).__name__ == name
    with pytest.raises(AttributeError, match="no attribute 'quantise'"):
        aoquant.quantise  # noqa: B018


def test_importing_and_listing_the_names_loads_no_torch():
    assert python("import sys, aoquant; print('embed' in dir(aoquant), 'torch' in sys.modules)") == "True False\n"


def test_submodules_imported_first_do_not_hide_the_functions():
    code = """
import aoquant.report, aoquant.config, importlib, sys
from aoquant import apply_quant, config, report
importlib.reload(sys.modules["aoquant.report"])
print([type(found).__name__ for found in (config, report, aoquant.config, aoquant.report)])
"""
    assert python(code) == f"{['function'] * 4}\n"
