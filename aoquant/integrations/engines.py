"""What the plug-ins for vLLM and SGLang share. Every start of an engine imports this, so it imports nothing heavy."""

from __future__ import annotations

import argparse
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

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


def add_flag(parser: argparse.ArgumentParser) -> None:
    text = "quantize the model with aoquant as it loads, such as int4wo-128 or fp8wo; implies --quantization aoquant"
    parser.add_argument("--torchao-config", type=_config_string, metavar="STRING", help=text)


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


def token_counts(most: int, captured: Iterable[int] | None) -> list[int]:
    """The sizes of steps whose kernels are compiled at the start: those of the CUDA graphs, and a sample of the rest."""
    return [count for count in (1, 2, 4, 8, 16, 32, 64, *range(128, most, 128), most, *(captured or ())) if count <= most]


def activation(name: str) -> Callable[[Tensor], Tensor] | None:
    """The experts' activation by an engine's name for it, as `hosting.moe` takes it. Unknown names raise `KeyError`."""
    return {"silu": None, "gelu": _gelu_and_mul, "gelu_tanh": _gelu_tanh_and_mul, "relu2_no_mul": _relu_squared}[name]


def _gelu_and_mul(x: Tensor, approximate: str = "none") -> Tensor:
    from torch.nn.functional import gelu

    gate, up = x.chunk(2, -1)
    return gelu(gate, approximate=approximate) * up


def _gelu_tanh_and_mul(x: Tensor) -> Tensor:
    return _gelu_and_mul(x, "tanh")


def _relu_squared(x: Tensor) -> Tensor:
    return x.relu().square()


def kind_of(name: str) -> str:
    """A layer's name without its numbers, so that the log has one line for all layers of a kind."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)
