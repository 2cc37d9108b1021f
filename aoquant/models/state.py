"""`State`, the record of what a module's tensors cannot tell: why a weight is float, what made it, where it is from.

A module keeps the fields that differ from their defaults in one attribute, as plain data. So the record follows it
through copies and pickles, and a pickle of a float model opens without aoquant. A new field needs only a default.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from torch import nn

from aoquant.hub.file_stamps import Stamp
from aoquant.nn.tensor import QuantTensor


class Method(TypedDict):
    """How a calibration method treated one weight."""

    name: str  # "awq", "gptq", "best", or a function's name and "()"
    outcome: str  # in words, for the report
    fell_back: bool  # whether the weight, or some of its experts, got plain rounding instead


@dataclass(frozen=True)
class State:
    # Of the module's own parameters, by name
    skips: Mapping[str, str] = field(default_factory=dict)  # why it is float, where the model's structure does not say
    torchao_configs: Mapping[str, str] = field(default_factory=dict)  # the repr of the torchao config that made it
    methods: Mapping[str, Method] = field(default_factory=dict)
    # Of a LoRA layer
    unmerged: QuantTensor | None = None  # the weight as it was before an adapter was merged into it
    # Of a whole model
    notes: tuple[str, ...] = ()  # remarks for the report, such as what a checkpoint held that is not used
    source: str | None = None  # the folder that it was loaded from
    stamps: Mapping[str, Stamp] = field(default_factory=dict)  # of that folder's files then, by name
    sharded: bool = False  # whether it holds one rank's slices
    fast_generate: bool | None = None  # whether `generate` may use the engine; None for a model that is not ours


_ATTRIBUTE = "_aoquant_state"
_DEFAULTS = vars(State())


def state_of(module: nn.Module) -> State:
    """A module's record. Reading it changes nothing."""
    held = vars(module)
    old = {new: convert(held[name]) for name, (new, convert) in _OLD_ATTRIBUTES.items() if name in held}
    return State(**old | held.get(_ATTRIBUTE, {}))


def update_state(module: nn.Module, **changes: Any) -> None:
    """Set some fields of a module's record. A shallow copy of the module keeps the record that it had."""
    fields = vars(replace(state_of(module), **changes))
    for name in (_ATTRIBUTE, *_OLD_ATTRIBUTES):
        vars(module).pop(name, None)
    # A tensor cannot be compared with a default, so the types go first.
    if kept := {k: v for k, v in fields.items() if type(v) is not type(_DEFAULTS[k]) or v != _DEFAULTS[k]}:
        vars(module)[_ATTRIBUTE] = kept


def loaded_state(model: Any) -> State:
    """The record of the model that `load` made, which a wrapper such as PEFT's may hold. Empty for any other model."""
    states = (state_of(module) for module in model.modules() if vars(module).get("config") is model.config)
    return next((state for state in states if state.source), State())


def record(module: nn.Module, kind: str, parameter: str, value: str | Method | None) -> None:
    """Set a parameter's entry in the field `kind`. None takes it back."""
    others = {name: old for name, old in getattr(state_of(module), kind).items() if name != parameter}
    update_state(module, **{kind: others if value is None else others | {parameter: value}})


def record_skip(module: nn.Module, parameter: str, reason: str | None) -> None:
    record(module, "skips", parameter, reason)


def record_method(module: nn.Module, parameter: str, method: Method) -> None:
    record(module, "methods", parameter, None if method["name"] == "rtn" else method)  # plain rounding needs none


def method_of(module: nn.Module, parameter: str) -> str | None:
    return method["name"] if (method := state_of(module).methods.get(parameter)) else None


def record_notes(model: nn.Module, notes: Iterable[str]) -> None:
    update_state(model, notes=(*state_of(model).notes, *notes))


def drop_note(model: nn.Module, note: str) -> None:
    if note in (notes := list(state_of(model).notes)):
        notes.remove(note)
        update_state(model, notes=tuple(notes))


def forget(model: nn.Module) -> None:
    """Drop what was recorded of quantizing, for a model that is float again."""
    for module in model.modules():
        update_state(module, skips={}, torchao_configs={}, methods={}, notes=())


def _old_method(text: str) -> Method:
    name, _, outcome = text.partition(": ")
    return Method(name=name, outcome=outcome, fell_back="plain rounding" in outcome)


# The attributes that pickles of 0.1.0 hold, each with its field and the conversion to it
_OLD_ATTRIBUTES: dict[str, tuple[str, Any]] = {
    "_aoquant_skips": ("skips", dict),
    "_aoquant_stock": ("torchao_configs", dict),
    "_aoquant_methods": ("methods", lambda texts: {name: _old_method(text) for name, text in texts.items()}),
    "_aoquant_unmerged": ("unmerged", lambda weights: weights[0]),
    "_aoquant_notes": ("notes", tuple),
    "_aoquant_source": ("source", str),
    "_aoquant_sharded": ("sharded", bool),
}
