"""Makes `import aoquant` enough for `torch.load` to accept quantized weights, without importing torch itself.

By default `torch.load` calls only functions that were registered beforehand, which `aoquant.stored` does for its own.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def register() -> None:
    """Import `aoquant.stored` now if torch is there, or else as soon as it is."""
    if sys.modules.get("torch") is not None:
        importlib.import_module("aoquant.stored")
    elif _AfterTorch not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _AfterTorch)


class _AfterTorch:
    """Finds torch as Python is about to, and leaves once torch has been imported."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec is None or spec.loader is None:
            return None
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            sys.meta_path = [finder for finder in sys.meta_path if finder is not _AfterTorch]
            register()

        loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
