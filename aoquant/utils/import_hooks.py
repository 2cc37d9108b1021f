"""Import hooks: running code once another library has been imported, and finding modules by their old names."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` now if the module `name` has been imported, or else as soon as it is."""
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, _PostImportFinder(name, action))


class _PostImportFinder:
    """A meta path finder that runs an action after one package is imported, and then removes itself."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self not in sys.meta_path:
            return None
        # Python 3.11 still allows finders of the older kind, such as old releases of six install.
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in later)), None)
        if spec is None or spec.loader is None:
            return None
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self.action()

        loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def redirect(package: str, moved: Callable[[], Mapping[str, str]]) -> None:
    """Let modules of `package` be imported by their old names. `moved` gives the table from old name to new.

    It is called only for a name that no other finder knows.
    """
    sys.meta_path.append(_RedirectFinder(package, moved))


class _RedirectFinder:
    """A meta path finder for old module names: each forwards its attributes, and each old parent is empty."""

    def __init__(self, package: str, moved: Callable[[], Mapping[str, str]]) -> None:
        self.package, self.moved = package, moved

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.startswith(f"{self.package}.") and any(f"{old}.".startswith(f"{name}.") for old in self.moved()):
            return ModuleSpec(name, self, is_package=name not in self.moved())  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := self.moved().get(module.__name__):
            vars(module)["__getattr__"] = partial(getattr, importlib.import_module(new))
