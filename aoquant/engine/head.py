"""The head: a step's logits, from the final norm's output."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from aoquant.engine.bitmasks import Bitmasks
from aoquant.engine.request import Request
from aoquant.engine.spec import ModelSpec


class Head:
    """A model's output layer, with its logit scale and its soft cap."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    def __call__(self, hidden: Tensor, requests: Sequence[Request], mask: Bitmasks | None = None) -> Tensor:
        """A row of logits for each request. `hidden` may have rows of padding after theirs.

        A head may skip the tokens that `mask` forbids, so the caller must still mask their logits.
        """
        if not requests:
            return hidden.new_empty(0, len(self._spec.head.weight))
        return self._full(hidden, len(requests))

    def warm(self, hidden: Tensor) -> None:
        """Ask for every kernel that a step of this many rows may launch, under `precompiling()`."""
        self._full(hidden, len(hidden))

    def _full(self, hidden: Tensor, count: int) -> Tensor:
        spec = self._spec
        logits: Tensor = spec.head(hidden)[:count]
        if spec.logit_scale != 1:
            logits = logits * spec.logit_scale
        return (logits / spec.logit_cap).tanh_().mul_(spec.logit_cap) if spec.logit_cap else logits
