"""The values that blocks hand on beside the hidden states, and the placeholders for them in a captured call.

A block may return them for the next one, as GLM-5's does with its sparse attention's top-k indices. Or it may put them
in a mapping that the model made empty and gives to every block, as Gemma 4's does with its shared keys and values.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Call = tuple[tuple[Any, ...], dict[str, Any]]  # a block's args and kwargs, without the hidden states
Carried = Mapping[str, Any]  # by placeholder's key: a tensor, or a mapping's contents as a dict


@dataclass(frozen=True)
class _Placeholder:
    key: str
    empty: MutableMapping[Any, Any] | None = None  # the model's own mapping, if it stands for one


def returned(output: Any) -> dict[str, Tensor]:
    """The tensors that a block returns after its hidden states."""
    values = output[1:] if isinstance(output, tuple | list) else ()
    return {f"output{index}": value for index, value in enumerate(values, 1) if isinstance(value, Tensor)}


def with_placeholders(call: Call, previous_output: Any, mappings: dict[int, _Placeholder]) -> Call:
    """A call of a block that does not run. `mappings` collects those of one forward pass, by identity."""
    keys = {id(value): key for key, value in returned(previous_output).items()}

    def mark(value: Any) -> Any:
        if isinstance(value, MutableMapping) and not value:
            return mappings.setdefault(id(value), _Placeholder(f"mapping{len(mappings)}", value))
        return _Placeholder(keys[id(value)]) if id(value) in keys else value

    return _mapped(mark, call)


def filled(call: Call, carried: Carried) -> tuple[Call, dict[str, MutableMapping[Any, Any]]]:
    """The call with values for its placeholders, and its mappings. They are new, so a block can run many times."""
    mappings: dict[str, MutableMapping[Any, Any]] = {}

    def fill(value: Any) -> Any:
        if not isinstance(value, _Placeholder):
            return value
        if value.empty is None:
            return carried[value.key]
        mapping = mappings.setdefault(value.key, copy.copy(value.empty))
        mapping.update(carried.get(value.key, {}))
        return mapping

    return _mapped(fill, call), mappings


def handed_on(carried: Carried, mappings: Mapping[str, Mapping[Any, Any]], output: Any, later: list[Call]) -> Carried:
    """What the `later` calls need, after a block has run with these mappings."""
    values = {**carried, **{key: dict(mapping) for key, mapping in mappings.items()}, **returned(output)}
    arguments = (value for args, kwargs in later for value in (*args, *kwargs.values()))
    needed = {value.key for value in arguments if isinstance(value, _Placeholder)}
    return {key: value for key, value in values.items() if key in needed}


def _mapped(change: Callable[[Any], Any], call: Call) -> Call:
    return tuple(map(change, call[0])), {name: change(value) for name, value in call[1].items()}
