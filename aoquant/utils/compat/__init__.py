"""The private names of other libraries that aoquant uses, in a module for each, and the patching of libraries."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any


def patch(owner: Any, name: str, wrap: Callable[[Any], Any], consequence: str) -> None:
    """Replace a class's or a module's function by `wrap(function)`, or warn of the `consequence` if it is gone."""
    if (found := inspect.getattr_static(owner, name, None)) is None:
        message = f"aoquant cannot patch {owner.__name__}.{name}, which this version of its library lacks"
        warnings.warn(f"{message}, so {consequence}. Upgrade aoquant and that library.", stacklevel=2)
    else:
        is_wrapped = isinstance(found, classmethod | staticmethod)
        setattr(owner, name, type(found)(wrap(found.__func__)) if is_wrapped else wrap(found))
