"""A model's quantization state: why a weight was skipped, which method or config made it, and notes."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

# What the tensors cannot tell is kept on the modules as plain text, so that it follows them through copies and pickles.
SKIPS, STOCK, NOTES, METHODS = "_aoquant_skips", "_aoquant_stock", "_aoquant_notes", "_aoquant_methods"


def record_skip(module: nn.Module, parameter: str, reason: str | None) -> None:
    """Say why a module's parameter stays float, where the model's structure does not. None takes it back."""
    _record(module, SKIPS, parameter, reason)


def record_stock(module: nn.Module, parameter: str, config: str | None) -> None:
    """Say which of torchao's own configs made a parameter."""
    _record(module, STOCK, parameter, config)


def stock_config(module: nn.Module, parameter: str) -> str | None:
    return vars(module).get(STOCK, {}).get(parameter)


def record_method(module: nn.Module, parameter: str, method: str, how: str) -> None:
    """Say which method a parameter was quantized under, and what that came to. Plain rounding needs no record."""
    _record(module, METHODS, parameter, None if method == "rtn" else f"{method}: {how}")


def method_of(module: nn.Module, parameter: str) -> str | None:
    return vars(module).get(METHODS, {}).get(parameter, "").partition(":")[0] or None


def record_notes(model: nn.Module, notes: Iterable[str]) -> None:
    """Add remarks on the model as a whole, such as what a checkpoint held that is not used."""
    if notes := [*vars(model).get(NOTES, ()), *notes]:
        vars(model)[NOTES] = notes


def drop_note(model: nn.Module, note: str) -> None:
    if note in (notes := vars(model).get(NOTES, [])):
        notes.remove(note)


def forget(model: nn.Module) -> None:
    """Drop all that was recorded, for a model that is float again."""
    for module in model.modules():
        for kind in (SKIPS, STOCK, NOTES, METHODS):
            vars(module).pop(kind, None)


def _record(module: nn.Module, kind: str, parameter: str, text: str | None) -> None:
    records = {name: old for name, old in vars(module).pop(kind, {}).items() if name != parameter}
    if records := records | ({} if text is None else {parameter: text}):
        vars(module)[kind] = records
