import importlib
import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import pytest

from aoquant.utils.import_hooks import after_import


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


@pytest.mark.filterwarnings("ignore::ImportWarning")
def test_a_missing_package_is_still_missing(package):
    sys.meta_path.append(SimpleNamespace(find_module=lambda name, path: None))
    after_import("no_such_package", pytest.fail)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("no_such_package")


@pytest.mark.parametrize(
    "imports",
    [
        "import torch, aoquant",
        "import aoquant, importlib.util; importlib.util.find_spec('torch'); import torch.nn",
        "import aoquant.stored, torch",
    ],
)
def test_torch_load_knows_our_tensors_in_any_order_of_imports(imports):
    script = f"""
import sys
{imports}
assert aoquant.stored.rebuild_tensor in torch.serialization.get_safe_globals()
assert not any(isinstance(finder, aoquant.utils.import_hooks._PostImportFinder) for finder in sys.meta_path)
assert "exec_module" not in vars(torch.__loader__)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
