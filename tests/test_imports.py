import importlib
import importlib.util
import sys

import pytest

from aoquant.imports import after_import


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "latecomer.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield "latecomer"
    sys.modules.pop("latecomer", None)


def test_actions_wait_for_the_import_and_run_once(package):
    seen, finders = [], list(sys.meta_path)
    for _ in range(2):
        after_import(package, lambda: seen.append(sys.modules[package].VALUE))
    assert importlib.util.find_spec(package) and not seen
    importlib.reload(importlib.import_module(package))
    assert seen == [7, 7] and sys.meta_path == finders


def test_an_action_runs_at_once_after_the_import(package):
    seen = [importlib.import_module(package).VALUE]
    after_import(package, seen.clear)
    assert not seen


def test_a_missing_package_is_still_missing(package):
    after_import("no_such_package", pytest.fail)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("no_such_package")
