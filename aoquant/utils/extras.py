"""Importing optional dependencies, such as matplotlib and pandas, with an error that says how to install them."""

from __future__ import annotations

import importlib
from types import ModuleType


def optional(package: str, purpose: str) -> ModuleType:
    """A package of the `notebook` extra."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {package}. Run `pip install {package}`, or install the extra aoquant[notebook].",
            name=package,
        ) from None
