"""What the plug-ins for vLLM and SGLang share. Every start of an engine imports this, so it imports nothing heavy."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple

NAME, OPTION = "aoquant", "torchao_config"


class Engine(NamedTuple):
    name: str
    tested: tuple[str, ...]  # major.minor

    def check_version(self, version: str) -> None:
        if ".".join(version.split(".")[:2]) not in self.tested:
            warnings.warn(f"aoquant has been tested with {self}, and this is {version}.", stacklevel=1)

    @contextmanager
    def hooks(self) -> Iterator[None]:
        """A context in which a name that the engine lacks is an error that says which versions have it."""
        try:
            yield
        except (ImportError, AttributeError) as error:
            raise RuntimeError(f"aoquant cannot plug into this {self.name} ({error}). It works with {self}.") from error

    def __str__(self) -> str:
        return f"{self.name} {', '.join(self.tested)}"


VLLM, SGLANG = Engine("vLLM", ("0.26", "0.32", "0.36")), Engine("SGLang", ("1.0",))


def adding_flag(add_cli_args: Any) -> Any:
    """An engine's function that fills its parser, with `--torchao-config` as well."""
    text = "quantize the model with aoquant as it loads, such as int4wo-128 or fp8wo; implies --quantization aoquant"

    @wraps(add_cli_args)
    def wrapper(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        parser.add_argument("--torchao-config", type=_config_string, metavar="STRING", help=text)
        return add_cli_args(parser, *args, **kwargs)

    return wrapper


class Config:
    """What the two engines' `QuantizationConfig`s have in common.

    It holds nothing: the config string is among the engine's arguments, and a checkpoint's layout is in its files.
    """

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[Any]:
        import torch

        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Config:
        return cls()

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, *_: Any, **__: Any) -> str | None:
        return NAME if user_quant == NAME else None


def take_flag(args: argparse.Namespace) -> str | None:
    """The string of `--torchao-config`, if it was given. It then also sets the quantization."""
    if not (config := getattr(args, OPTION, None)):
        return None
    if args.quantization not in (None, NAME):
        raise ValueError(f"--torchao-config needs --quantization {NAME}, not {args.quantization}")
    args.quantization = NAME
    return config


def _config_string(text: str) -> str:
    from aoquant.core.scheme import parse

    try:
        return str(parse(text) or "")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
