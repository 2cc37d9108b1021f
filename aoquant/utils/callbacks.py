"""The callback through which integrations learn that quantized weights are in use.

The layers that make such weights call it, and so need not import the integrations, which depend on them.
"""

from __future__ import annotations

from collections.abc import Callable

_CALLBACKS: list[Callable[[], None]] = []


def on_quantized(callback: Callable[[], None]) -> None:
    """Call `callback` whenever a layer is quantized, a quantized weight is unpickled, or a model is loaded."""
    _CALLBACKS.append(callback)


def model_quantized() -> None:
    for callback in _CALLBACKS:
        callback()
