"""Checkpoint formats: between a module's tensors on disk and a `Weight`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from os import PathLike
from typing import Any

import torch

from aoquant.formats.base import Format, Spec, Writer
from aoquant.formats.stored import FormatError

__all__ = [
    "CONFIG_FILES",
    "QUANTIZATIONS",
    "WRITTEN",
    "Format",
    "FormatError",
    "Writer",
    "detect",
    "from_config",
    "plan",
]

CONFIG_FILES = ("config.json", "quantize_config.json", "quant_config.json")
QUANTIZATIONS = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "fp8", "mxfp4")  # what -q takes
WRITTEN = ("compressed-tensors", "awq", "gptq", "gptq_v2")  # the first is the default


def detect(folder: str | PathLike[str], quantization: str | None = None, keys: Collection[str] = ()) -> Format | None:
    """The format that a folder's `CONFIG_FILES` describe, or None for a float checkpoint.

    `quantization` is the user's `-q`, and is only checked. `keys` are the checkpoint's tensor names: with them,
    quantized tensors that have no config, or another format's config, are an error here.
    """
    raise NotImplementedError


def from_config(config: Mapping[str, Any], quantization: str | None = None) -> Format:
    """The format that a `quantization_config` describes."""
    raise NotImplementedError


def plan(format: str | None, specs: Mapping[str, Spec], dtype: torch.dtype, floats: Collection[str] = ()) -> Writer:
    """How to write a model in one of the `WRITTEN` formats (None is the default), before any weight is computed.

    `specs` has every quantized matrix by its module's name in the checkpoint, with each expert as a module of its own.
    `floats` names the modules that an engine could take for quantized but which stay float: every other linear layer,
    the routers, and the output head even if it is tied. `dtype` is the model's.
    """
    raise NotImplementedError
