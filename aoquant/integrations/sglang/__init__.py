"""The plug-in for SGLang: `--quantization aoquant` and `--torchao-config`. SGLang calls `register` in each process."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from aoquant.integrations import engines
from aoquant.utils.compat import patch
from aoquant.utils.import_hooks import after_import


@cache
def register() -> None:
    """Make the method and the flag known, each once SGLang itself has imported the module that it belongs in."""
    after_import("sglang.srt.server_args", partial(_harmless, _add_flag))
    after_import("sglang.srt.layers.quantization", partial(_harmless, _add_method))


def _harmless(action: Callable[[], None]) -> None:
    try:
        with engines.SGLANG.hooks():
            action()
    except RuntimeError as error:
        warnings.warn(str(error), stacklevel=1)


def _add_method() -> None:
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS

    from aoquant.integrations.sglang.config import AoQuantSglangConfig

    # First, since each method in turn may claim a quantized checkpoint.
    others = dict(QUANTIZATION_METHODS)
    QUANTIZATION_METHODS.clear()
    QUANTIZATION_METHODS.update({engines.NAME: AoQuantSglangConfig, **others})


def _add_flag() -> None:
    from sglang.srt.server_args import ServerArgs, add_quantization_method_choices

    add_quantization_method_choices([engines.NAME])
    lost = f"the config string must be given as {engines.OPTION} in --json-model-override-args"
    patch(ServerArgs, "add_cli_args", engines.adding_flag, lost)
    patch(ServerArgs, "from_cli_args", _reading_flag, "--torchao-config has no effect")


def _reading_flag(from_cli_args: Any) -> Any:
    """The string goes into `json_model_override_args`, which reaches every worker."""

    @wraps(from_cli_args)
    def wrapper(cls: Any, args: Any) -> Any:
        if config := engines.take_flag(args):
            overrides = json.loads(args.json_model_override_args or "{}")
            args.json_model_override_args = json.dumps(overrides | {engines.OPTION: config})
        return from_cli_args(cls, args)

    return wrapper
