"""The plug-in for vLLM: `--quantization aoquant` and `--torchao-config`. vLLM calls `register` in each process."""

from __future__ import annotations

import sys
import warnings
from functools import cache, wraps
from typing import Any

from aoquant.integrations import engines
from aoquant.utils.compat import patch


@cache
def register() -> None:
    """Make the method and the flag known. This must not stop an engine that does not ask for them."""
    try:
        with engines.VLLM.hooks():
            from vllm.model_executor.layers.quantization import register_quantization_config

            from aoquant.integrations.vllm.config import AoQuantVllmConfig

            register_quantization_config(engines.NAME)(AoQuantVllmConfig)
            if arguments := sys.modules.get("vllm.engine.arg_utils"):
                lost = 'the config string must be given as --additional-config \'{"torchao_config": "int4wo-128"}\''
                patch(arguments.EngineArgs, "add_cli_args", engines.adding_flag, lost)
                patch(arguments.EngineArgs, "from_cli_args", _reading_flag, "--torchao-config has no effect")
    except RuntimeError as error:
        warnings.warn(str(error), stacklevel=1)


def _reading_flag(from_cli_args: Any) -> Any:
    """The string goes into `additional_config`, which reaches every worker and is in the key of the compile cache."""

    @wraps(from_cli_args)
    def wrapper(cls: Any, args: Any) -> Any:
        if config := engines.take_flag(args):
            args.additional_config = {**(args.additional_config or {}), engines.OPTION: config}
        return from_cli_args(cls, args)

    return wrapper
