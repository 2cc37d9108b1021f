"""The sampler: each request's next token, with its own settings and seed. Nothing here waits for a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from aoquant.engine import torch_sampling
from aoquant.engine.request import Request
from aoquant.engine.torch_sampling import END, SEEN, Row, upload


class Sampled(NamedTuple):
    """One step's tokens."""

    tokens: Tensor  # int64 on the device, always valid ids
    reported: Tensor  # what `tolist` gives, once `done` has happened
    done: torch.cuda.Event | None = None

    def tolist(self) -> list[int]:
        """The tokens, with `NOT_FINITE` for broken logits. It waits for this step alone, and not for later ones."""
        if self.done is not None:
            self.done.synchronize()
        return self.reported.tolist()


class Sampler:
    """It notes each token that it samples for the repetition penalty, so none may be dropped from a live request."""

    def __init__(self) -> None:
        self._rows: WeakKeyDictionary[Request, Row] = WeakKeyDictionary()

    def __call__(self, logits: Tensor, requests: Sequence[Request]) -> Sampled:
        """A token for each row. It is token number `request.length - 1` of its request: see `Request.pending`."""
        rows = [self._rows.get(request) or self._admit(request, logits) for request in requests]
        tokens, reported = torch_sampling.sample(logits, rows, [request.length - 1 for request in requests])
        if not logits.is_cuda:
            return Sampled(tokens, reported)
        host = torch.empty_like(reported, device="cpu", pin_memory=True).copy_(reported, non_blocking=True)
        return Sampled(tokens, host, torch.cuda.current_stream(logits.device).record_event())

    def _admit(self, request: Request, logits: Tensor) -> Row:
        sampling, vocabulary = request.sampling, logits.shape[1]
        assert sampling is not None
        seen = set(request.tokens) if sampling.repetition_penalty != 1 else set()
        ends = request.eos_token_ids if request.min_new_tokens else frozenset()
        row = Row(
            flags=_flags(seen, ends, vocabulary, logits.device) if sampling.repetition_penalty != 1 or ends else None,
            seed=(sampling.seed or 0) % 2**64,
            ends_from=min(request.prompt_length + request.min_new_tokens, 2**31 - 1),
            penalty=_moderate(sampling.repetition_penalty),
            scale=0.0,
            top_k=0,
            top_p=1.0,
            min_gap=math.inf,
        )
        if sampling.temperature:
            temperature = _moderate(sampling.temperature)
            top_k = sampling.top_k if 0 < sampling.top_k < vocabulary else 0
            min_gap = -temperature * math.log(sampling.min_p) if sampling.min_p else math.inf
            row = row._replace(scale=1 / temperature, top_k=top_k, top_p=sampling.top_p, min_gap=min_gap)
        self._rows[request] = row
        return row


def _moderate(factor: float) -> float:
    return min(max(factor, 1e-30), 1e30)


def _flags(seen: set[int], ends: frozenset[int], vocabulary: int, device: torch.device) -> Tensor:
    flags = torch.zeros(-(-vocabulary // 8) * 8, dtype=torch.uint8, device="cpu")  # the kernel reads eight at a time
    for bit, ids in (SEEN, seen), (END, ends):
        flags[torch.tensor([id for id in ids if 0 <= id < vocabulary], dtype=torch.long, device="cpu")] |= bit
    return upload(flags, device)
