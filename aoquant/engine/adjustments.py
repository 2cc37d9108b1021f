"""What a request adds to its logits before they are sampled: a bias, penalties for its tokens so far, a grammar's mask.

The host works these out from the request's tokens, the last of which a step that runs ahead does not know yet. Only
the sampling needs them, so the forward pass is queued first, and the device stays busy:

    device   ── step n ──┬── forward of step n + 1 ──────────────┬─ add, sample ─┬── forward of n + 2 ──
    host                 └─ read token n, work out masks, upload ┘
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from aoquant.engine.bitmasks import Bitmasks
from aoquant.engine.request import NOT_FINITE, Matcher, Request
from aoquant.kernels.cuda.sampling.sample import upload


class _State:
    """One request's offsets and place in its grammar after its new tokens so far."""

    def __init__(self, request: Request) -> None:
        sampling = request.sampling
        assert sampling is not None
        self.sampling, self.position = sampling, request.prompt_length
        self.ids = array("q", [token for token, _ in sampling.logit_bias])
        self.offsets = array("f", [bias for _, bias in sampling.logit_bias])
        self._places = {token: place for place, token in enumerate(self.ids)}
        self._seen: set[int] = set()
        self.matcher: Matcher | None = sampling.grammar.start() if sampling.grammar else None

    def count(self, tokens: list[int]) -> None:
        self.position += len(tokens)
        frequency, presence = self.sampling.frequency_penalty, self.sampling.presence_penalty
        for token in tokens if frequency or presence else ():
            if token not in self._places:
                self._places[token] = len(self.ids)
                self.ids.append(token)
                self.offsets.append(0)
            self.offsets[self._places[token]] -= frequency + presence * (token not in self._seen)
            self._seen.add(token)


class Adjuster:
    """What adjustments keep between steps. It counts pending tokens, so after dropping one, make a new `Adjuster`."""

    def __init__(self) -> None:
        self._states: WeakKeyDictionary[Request, _State] = WeakKeyDictionary()

    def state(self, request: Request) -> _State:
        if (state := self._states.get(request)) is None:
            state = self._states[request] = _State(request)
        return state


class StepAdjustments:
    """One step's adjustments. `pending` waits for the previous step's tokens, so it is called as late as possible."""

    def __init__(
        self, adjuster: Adjuster, requests: Sequence[Request], pending: Callable[[], Mapping[Request, int]]
    ) -> None:
        self._adjuster, self._requests, self._pending = adjuster, requests, pending
        self._bitmasks: Bitmasks | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """The logits with each row's adjustments. The given ones change too, unless log-probabilities need them."""
        if self._moves:
            if any(each.sampling and each.sampling.logprobs is not None for each in self._requests):
                logits = logits.clone()
            self.mask(logits, -math.inf)
        if rows := [(row, state) for row, state, _ in self._rows if state.ids]:
            places = [np.frombuffer(state.ids, np.int64) + row * logits.shape[1] for row, state in rows]
            offsets = [np.array(state.offsets, np.float32) for _, state in rows]
            index, values = (upload(torch.from_numpy(np.concatenate(own)), logits.device) for own in (places, offsets))
            logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            logits.view(-1).index_add_(0, index, values)
        return logits

    def mask(self, logits: Tensor, value: float) -> None:
        """Set the logits of the tokens that a row's grammar forbids to `value`."""
        if self._moves:
            self._bitmasks = self._bitmasks or Bitmasks(self._masks(logits.shape[1]), logits)
            self._bitmasks.apply(logits, value)

    @cached_property
    def _rows(self) -> list[tuple[int, _State, list[int]]]:
        """Each row that is adjusted, its state, and the tokens that are new to that."""
        pending, rows = self._pending(), []
        for row, request in enumerate(self._requests):
            if not (request.sampling and request.sampling.adjusts_logits):
                continue
            last = [pending[request]] if request in pending else []
            if last and (last[0] == NOT_FINITE or last[0] in request.eos_token_ids):
                continue  # the request has ended, and this row's token is dropped
            state = self._adjuster.state(request)
            state.count(tokens := request.tokens[state.position :] + last)
            rows.append((row, state, tokens))
        return rows

    @cached_property
    def _moves(self) -> list[tuple[int, Matcher, list[int]]]:
        return [(row, state.matcher, tokens) for row, state, tokens in self._rows if state.matcher]

    def _masks(self, vocabulary: int) -> dict[int, bytes]:
        """The bitmask of allowed tokens, for each row that has a grammar. One that has failed allows only EOS."""
        (rows, matchers, tokens), requests, masks = zip(*self._moves, strict=True), self._requests, {}
        for row, found in zip(rows, matchers[0].advance_all(matchers, tokens), strict=True):
            if isinstance(found, ValueError):
                requests[row].grammar_error = requests[row].grammar_error or str(found)
                ends = (token for token in requests[row].eos_token_ids if 0 <= token < vocabulary)
                found = sum(1 << token for token in ends).to_bytes(-(-vocabulary // 8), "little")
            masks[row] = found
        return masks
