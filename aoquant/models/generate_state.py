"""A model's state for `model.generate`: whether it may use an engine, the engine, and which loop ran last.

The first follows the model through copies and pickles. The others must not, and so are kept beside it.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import ReferenceType, WeakKeyDictionary, ref

from torch import nn

from aoquant.models.state import state_of, update_state
from aoquant.utils import callbacks

OWN_LOOP = "transformers"


class Loop(NamedTuple):
    """What ran a call of `model.generate`, and why."""

    path: str  # "fused" or `OWN_LOOP`
    reason: str


ENGINES: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
_LAST_LOOPS: WeakKeyDictionary[nn.Module, Loop] = WeakKeyDictionary()
_NOTES: WeakKeyDictionary[object, tuple[ReferenceType[nn.Module], str | None]] = WeakKeyDictionary()


def check_fast_generate(wanted: object) -> None:
    if not isinstance(wanted, bool | None):
        raise TypeError(f"fast_generate must be True or False, not {wanted!r:.60}")


def record_fast_generate(model: nn.Module, wanted: bool | None) -> None:
    """Say whether `generate` may use the engine, in each part that has one. None allows it, unless it was refused."""
    for part in model.modules():
        if hasattr(type(part), "generate"):
            update_state(part, fast_generate=state_of(part).fast_generate is not False if wanted is None else wanted)
            callbacks.model_quantized()
    if wanted is False:
        drop_engines(model)


def forget_generating(model: nn.Module) -> None:
    """Leave `generate` as transformers made it. A refusal of the engine still holds for a later `apply_quant`."""
    drop_engines(model)
    for part in model.modules():
        _LAST_LOOPS.pop(part, None)
        if state_of(part).fast_generate:
            update_state(part, fast_generate=None)


def record_loop(model: nn.Module, path: str, reason: str) -> None:
    _LAST_LOOPS[model] = Loop(path, reason)


def last_loop(model: nn.Module) -> Loop | None:
    """That of the model, or of the first model within it that has generated."""
    return next(filter(None, map(_LAST_LOOPS.get, model.modules())), None)


def note_while_alive(owner: object, module: nn.Module, note: str | None) -> None:
    """What the report says of a module, for as long as this part of an engine lives."""
    _NOTES[owner] = ref(module), note


def engine_notes(model: nn.Module) -> list[str]:
    notes = [(reference(), note) for reference, note in list(_NOTES.values())]
    return [note for module, note in notes if note and module is not None and module in model.modules()]


def engine_owners(module: nn.Module) -> list[nn.Module]:
    """The models that have an engine, and hold this module or lie within it."""
    owners = [owner for reference in ENGINES.keyrefs() if (owner := reference()) is not None]
    return [owner for owner in owners if module in owner.modules() or owner in module.modules()]


def drop_engines(module: nn.Module) -> None:
    """Free the engines that hold any of a module's weights, which are about to change."""
    for owner in engine_owners(module):
        ENGINES.pop(owner, None)
