"""Patches that let other libraries work with quantized models. None is applied until such a model exists.

Each leaves a model that holds nothing of ours unchanged, and none imports a library that the program has not.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from functools import cache

from aoquant.utils.callbacks import on_quantized
from aoquant.utils.import_hooks import after_import


def _install() -> None:
    if "transformers.modeling_utils" in sys.modules:
        _patch("transformers")
    if "diffusers.models.modeling_utils" in sys.modules:
        _patch("diffusers")
    _install_peft()


@cache
def _install_peft() -> None:
    after_import("peft", lambda: _patch("peft"))


def _patch(library: str) -> None:
    try:
        getattr(importlib.import_module(f"{__name__}.{library}"), "install", lambda: None)()  # PEFT's patches on import
    except (ImportError, AttributeError) as error:
        message = f"aoquant cannot patch this version of {library} for quantized models ({error}). Upgrade both."
        warnings.warn(message, stacklevel=1)


on_quantized(_install)
