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
        self._bits: Tensor | None = None

    def state(self, request: Request) -> _State:
        if (state := self._states.get(request)) is None:
            state = self._states[request] = _State(request)
        return state

    def unpack_forbidden(self, masks: bytearray, device: torch.device) -> Tensor:
        """Token bitmasks as bools on the device, true where a bit is 0. A byte's eight are looked up as one int64."""
        if self._bits is None:
            flags = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little") == 0
            self._bits = upload(torch.from_numpy(flags.view(np.int64)), device)
        return self._bits.take(upload(torch.frombuffer(masks, dtype=torch.uint8), device).long()).view(torch.bool)


class StepAdjustments:
    """One step's adjustments. `pending` waits for the previous step's tokens, so it is called as late as possible."""

    def __init__(
        self, adjuster: Adjuster, requests: Sequence[Request], pending: Callable[[], Mapping[Request, int]]
    ) -> None:
        self._adjuster, self._requests, self._pending = adjuster, requests, pending
        self._forbidden: Tensor | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """The logits with each row's adjustments. The given ones stay as they are."""
        if rows := [(row, state) for row, state, _ in self._rows if state.ids]:
            places = [np.frombuffer(state.ids, np.int64) + row * logits.shape[1] for row, state in rows]
            offsets = [np.array(state.offsets, np.float32) for _, state in rows]
            index, values = (upload(torch.from_numpy(np.concatenate(own)), logits.device) for own in (places, offsets))
            logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            logits.view(-1).index_add_(0, index, values)
        if any(state.matcher for _, state, _ in self._rows):
            logits = torch.where(self.forbidden(logits), logits - math.inf, logits)  # a NaN stays one
        return logits

    def forbidden(self, logits: Tensor) -> Tensor:
        """A flag for each logit, set where the row's grammar rules its token out."""
        if self._forbidden is None:
            flags = self._adjuster.unpack_forbidden(self._masks(-(-logits.shape[1] // 8)), logits.device)
            self._forbidden = flags.view(len(logits), -1)[:, : logits.shape[1]]
        return self._forbidden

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

    def _masks(self, size: int) -> bytearray:
        """Each row's bitmask of allowed tokens, in `size` bytes. A grammar that has failed allows only EOS."""
        requests, masks = self._requests, [b"\xff" * size] * len(self._requests)
        if moves := [(row, state.matcher, tokens) for row, state, tokens in self._rows if state.matcher]:
            rows, matchers, tokens = zip(*moves, strict=True)
            for row, found in zip(rows, matchers[0].advance_all(matchers, tokens), strict=True):
                if isinstance(found, ValueError):
                    requests[row].grammar_error = requests[row].grammar_error or str(found)
                    ends = (token for token in requests[row].eos_token_ids if token < 8 * size)
                    found = sum(1 << token for token in ends).to_bytes(size, "little")
                masks[row] = found[:size].ljust(size, b"\0")
        return bytearray().join(masks)
