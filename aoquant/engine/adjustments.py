"""What a request adds to its logits before they are sampled: a bias, and penalties for its tokens so far.

The host works these out from the request's tokens, the last of which a step that runs ahead does not know yet. Only
the sampling needs them, so the forward pass is queued first, and the device stays busy.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from aoquant.engine.batch import PendingFn
from aoquant.engine.request import NOT_FINITE, Request
from aoquant.kernels.cuda.sampling.sample import upload


class _State:
    """One request's offsets after its new tokens so far."""

    def __init__(self, request: Request) -> None:
        sampling = request.sampling
        assert sampling is not None
        self.sampling, self.position = sampling, request.prompt_length
        self.ids = array("q", [token for token, _ in sampling.logit_bias])
        self.offsets = array("f", [bias for _, bias in sampling.logit_bias])
        self._places = {token: place for place, token in enumerate(self.ids)}
        self._seen: set[int] = set()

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
    """Applies logit biases and penalties. It counts pending tokens, so after dropping one, make a new `Adjuster`."""

    def __init__(self) -> None:
        self._states: WeakKeyDictionary[Request, _State] = WeakKeyDictionary()

    def __call__(self, logits: Tensor, requests: Sequence[Request], pending: PendingFn) -> Tensor:
        """The logits with each row's offsets. The given ones stay as they are."""
        rows = [(row, each) for row, each in enumerate(requests) if each.sampling and each.sampling.has_offsets]
        tokens, places, offsets = pending() if rows else {}, [], []
        for row, request in rows:
            if (state := self._states.get(request)) is None:
                state = self._states[request] = _State(request)
            last = tokens.get(request, NOT_FINITE)
            state.count(request.tokens[state.position :] + [last] * (last != NOT_FINITE))
            places.append(np.array(state.ids, np.int64) + row * logits.shape[1])
            offsets.append(np.array(state.offsets, np.float32))
        if not any(map(len, places)):
            return logits
        index, values = (upload(torch.from_numpy(np.concatenate(own)), logits.device) for own in (places, offsets))
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        logits.view(-1).index_add_(0, index, values)
        return logits
