"""The sampler: each request's next token, with its own settings and seed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from aoquant.engine.request import NOT_FINITE, Request


class Sampled(NamedTuple):
    """One step's tokens."""

    tokens: Tensor  # int64 on the device, always valid ids
    finite: Tensor

    def tolist(self) -> list[int]:
        """The tokens, with `NOT_FINITE` for broken logits. It waits for this step alone, and not for later ones."""
        return self.tokens.masked_fill(~self.finite, NOT_FINITE).tolist()


class Sampler:
    def __call__(self, logits: Tensor, requests: Sequence[Request]) -> Sampled:
        """A token for each row. It is token number `request.length - 1` of its request: see `Request.pending`."""
        return Sampled(logits.argmax(1), logits.amax(1).isfinite())  # PLACEHOLDER: greedy only
