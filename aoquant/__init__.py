"""One string makes a loaded PyTorch model smaller and faster."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from aoquant import integrations  # noqa: F401 (it registers a callback, and imports nothing heavy)
from aoquant.utils import import_hooks
from aoquant.version import __version__ as __version__

if TYPE_CHECKING:
    from aoquant.checkpoint.load.hf_quantizer import AoQuantConfig
    from aoquant.checkpoint.load.loader import load
    from aoquant.checkpoint.save.saver import save
    from aoquant.cli.script import add_arguments, from_args
    from aoquant.embedding.embedder import embed
    from aoquant.engine.decoder import Decoder
    from aoquant.evaluation.compare import compare
    from aoquant.evaluation.quality import evaluate
    from aoquant.parallel.linear import ColumnParallelLinear, RowParallelLinear
    from aoquant.parallel.shard import shard
    from aoquant.quantize.apply import apply_quant, dequantize
    from aoquant.quantize.report import report
    from aoquant.quantize.torchao_config import config

__all__ = [
    "AoQuantConfig",
    "ColumnParallelLinear",
    "Decoder",
    "RowParallelLinear",
    "add_arguments",
    "apply_quant",
    "compare",
    "config",
    "dequantize",
    "embed",
    "evaluate",
    "from_args",
    "load",
    "report",
    "save",
    "shard",
]

# Each name is imported on first use: torch and transformers take seconds, which `aoquant --help` should not pay.
_HOMES = {
    "AoQuantConfig": "checkpoint.load.hf_quantizer",
    "ColumnParallelLinear": "parallel.linear",
    "Decoder": "engine.decoder",
    "RowParallelLinear": "parallel.linear",
    "add_arguments": "cli.script",
    "apply_quant": "quantize.apply",
    "compare": "evaluation.compare",
    "config": "quantize.torchao_config",
    "dequantize": "quantize.apply",
    "embed": "embedding.embedder",
    "evaluate": "evaluation.quality",
    "from_args": "cli.script",
    "load": "checkpoint.load.loader",
    "report": "quantize.report",
    "save": "checkpoint.save.saver",
    "shard": "parallel.shard",
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Python binds a submodule to its package on import. An old pickle imports modules named `report` and
        # `config`, which would hide those functions.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *_HOMES})


sys.modules[__name__].__class__ = _Package
# By default `torch.load` calls only functions that were registered beforehand, which `stored` does for its own.
import_hooks.after_import("torch", lambda: importlib.import_module(f"{__name__}.stored"))
import_hooks.redirect(__name__, lambda: importlib.import_module(f"{__name__}.stored").MOVED)
