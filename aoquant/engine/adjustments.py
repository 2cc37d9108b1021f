"""What a request adds to its logits before they are sampled: a bias, penalties for its tokens so far, a grammar's mask.

The host works these out from the request's tokens, the last of which a step that runs ahead does not know yet. Only
the sampling needs them, so the forward pass is queued first, and the device stays busy:

    device   ── step n ──┬── forward of step n + 1 ──────────────┬─ add, sample ─┬── forward of n + 2 ──
    host                 └─ read token n, work out masks, upload ┘
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from aoquant.engine.request import NOT_FINITE, Request
from aoquant.kernels.cuda.sampling.sample import upload


class _State:
    """One request's offsets and mask after its new tokens so far."""

    def __init__(self, request: Request) -> None:
        sampling = request.sampling
        assert sampling is not None
        self.sampling, self.position = sampling, request.prompt_length
        self.ids = array("q", [token for token, _ in sampling.logit_bias])
        self.offsets = array("f", [bias for _, bias in sampling.logit_bias])
        self._places = {token: place for place, token in enumerate(self.ids)}
        self._seen: set[int] = set()
        self._matcher = sampling.grammar.start() if sampling.grammar else None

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

    def mask(self, request: Request, tokens: list[int], size: int) -> bytes | None:
        """So many bytes with a bit for each token that may follow these. A grammar that has failed allows only ends."""
        if self._matcher is None:
            return None
        if request.grammar_error is None:
            try:
                return self._matcher.advance(tokens)[:size].ljust(size, b"\0")
            except ValueError as error:
                request.grammar_error = str(error)
        return sum(1 << token for token in request.eos_token_ids if token < 8 * size).to_bytes(size, "little")


class Adjuster:
    """The adjustments of one engine's requests. It counts pending tokens, so after dropping one, make a new one."""

    def __init__(self) -> None:
        self._states: WeakKeyDictionary[Request, _State] = WeakKeyDictionary()
        self._unpacked: Tensor | None = None  # [256, 8]: what each byte of a mask adds to its eight logits

    def __call__(self, logits: Tensor, requests: Sequence[Request], pending: Mapping[Request, int]) -> Tensor:
        """A float32 copy of the logits with each row's adjustments. `pending` has the tokens that are not committed."""
        vocabulary, masks = logits.shape[1], {}
        places, offsets = [], []
        for row, request in enumerate(requests):
            if not (request.sampling and request.sampling.adjusts_logits):
                continue
            last = [pending[request]] if request in pending else []
            if last and (last[0] == NOT_FINITE or last[0] in request.eos_token_ids):
                continue  # the request has ended, and this row's token is dropped
            if (state := self._states.get(request)) is None:
                state = self._states[request] = _State(request)
            state.count(tokens := request.tokens[state.position :] + last)
            if mask := state.mask(request, tokens, -(-vocabulary // 8)):
                masks[row] = mask
            if state.ids:
                places.append(np.frombuffer(state.ids, np.int64) + row * vocabulary)
                offsets.append(np.array(state.offsets, np.float32))
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if places:
            index, values = (upload(torch.from_numpy(np.concatenate(own)), logits.device) for own in (places, offsets))
            logits.view(-1).index_add_(0, index, values)
        if masks:
            self._add_masks(logits, masks)
        return logits

    def _add_masks(self, logits: Tensor, masks: dict[int, bytes]) -> None:
        """They are added, and not filled in, so that a NaN stays one."""
        device = logits.device
        if self._unpacked is None:
            table = [[0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)]
            self._unpacked = upload(torch.tensor(table, dtype=torch.float32, device="cpu"), device)
        packed = upload(torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8), device)
        added = self._unpacked[packed.int()].view(len(masks), -1)[:, : logits.shape[1]]
        logits.index_add_(0, upload(torch.tensor(list(masks), device="cpu"), device), added)
