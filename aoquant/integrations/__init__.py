"""Patches that let other libraries work with quantized models. None is applied until such a model exists.

Each leaves a model that holds nothing of ours unchanged, and none imports a library that the program has not.
"""

from __future__ import annotations

import importlib
import sys
from functools import cache

from aoquant.utils.callbacks import on_quantized
from aoquant.utils.import_hooks import after_import


def _install() -> None:
    if "transformers.modeling_utils" in sys.modules:
        from aoquant.integrations.transformers import install

        install()
    _install_peft()


@cache
def _install_peft() -> None:
    after_import("peft", lambda: importlib.import_module("aoquant.integrations.peft"))


on_quantized(_install)
