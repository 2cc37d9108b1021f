"""Calibration methods, which choose a weight's codes and scales: RTN, AWQ, GPTQ, both together, or a user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

METHODS = ("rtn", "awq", "gptq", "best")
MethodOption: TypeAlias = str | Callable[[Any], Any]  # one of `METHODS`, or a function as in `user_method.py`


def parse_method(method: MethodOption | None) -> MethodOption:
    if callable(method):
        _check_signature(method)
        return method
    name = "rtn" if method is None else str(method).strip().lower()
    if name not in METHODS:
        both = " 'best' does what both 'awq' and 'gptq' do." * ("awq" in name and "gptq" in name)
        raise ValueError(f"unknown method {method!r:.60}.{both} The methods are: {', '.join(METHODS)}.")
    return name


def method_name(method: MethodOption) -> str:
    """A method's name in reports. A function's ends in `()`, so that it is never taken for one of `METHODS`."""
    if isinstance(method, str):
        return method
    if isinstance(method, partial) and not hasattr(method, "__name__"):
        return method_name(method.func)
    return f"{getattr(method, '__name__', type(method).__name__)}()"


def _check_signature(function: Callable[..., Any]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # compiled code may have none
        return
    try:
        signature.bind(None)
    except TypeError as error:
        raise TypeError(
            f"method {method_name(function)} must take one argument, the matrix ({error}). "
            "Bind any others with functools.partial."
        ) from None
