"""`--torchao-config` for anyone's own script. Every flag starts with `--torchao-`, to keep clear of the script's."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from aoquant.cli import options

if TYPE_CHECKING:
    from aoquant.quantize.apply import Model


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--torchao-config`, and a `--torchao-` flag for each keyword of `apply_quant`. Returns the parser."""
    if not isinstance(parser, argparse.ArgumentParser):
        raise TypeError(f"add_arguments takes an argparse.ArgumentParser, not a {type(parser).__name__}.")
    group = parser.add_argument_group("quantization")
    for name, flag in options.QUANTIZING.items():
        group.add_argument(f"--torchao-{name}", **flag)
    group.add_argument(
        "--torchao-fast-generate",
        action=argparse.BooleanOptionalAction,
        help="whether model.generate may take the fused step (default: it may)",
    )
    return parser


def from_args(model: Model, args: argparse.Namespace | Mapping[str, Any]) -> Model:
    """`apply_quant` as the flags of `add_arguments` ask. Without `--torchao-config` the model is returned as it is."""
    values = args if isinstance(args, Mapping) else {name: getattr(args, name) for name in dir(args)}
    if "torchao_config" not in values:
        raise TypeError("args has no torchao_config. Call aoquant.add_arguments(parser) before parser.parse_args().")
    given: dict[str, Any] = {name: values.get(f"torchao_{name}") for name in (*options.QUANTIZING, "fast_generate")}
    given = {name: value for name, value in given.items() if value is not None and (name, value) != ("method", "rtn")}
    if (others := [name for name in given if name != "fast_generate"]) and "config" not in given:
        raise ValueError(f"--torchao-{others[0]} does nothing without a --torchao-config, such as int4wo-128.")

    from aoquant.quantize.apply import apply_quant

    return apply_quant(model, given.pop("config", None), **given)
