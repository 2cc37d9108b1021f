"""The sampler: each request's next token, with its own settings and seed. Nothing here waits for a GPU."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from aoquant import kernels
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.engine import torch_sampling
from aoquant.engine.batch import Chunk
from aoquant.engine.request import Request
from aoquant.kernels.cuda.runtime import Gpu
from aoquant.kernels.cuda.sampling.sample import DTYPES, END, MAX_ROWS, MAX_VOCABULARY, SEEN, Row, SampleKernel, upload

_ORDINARY_LAYER = Spec(Scheme("int4", 128), 128, 128, torch.float16)
# torch would lend out a freed pinned buffer at once, since it does not know that a queued launch will write to it.
_unfinished: deque[tuple[torch.cuda.Event, Tensor]] = deque()
_unfinished_lock = threading.Lock()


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
    """The sampler for one model's logits.

    It notes each token that it samples for the repetition penalty, so after dropping one, make a new `Sampler`.
    """

    def __init__(self) -> None:
        self._rows: WeakKeyDictionary[Request, Row] = WeakKeyDictionary()
        self._unnoted: WeakKeyDictionary[Request, int] = WeakKeyDictionary()  # its first token that came with drafts
        self._kernels: dict[torch.dtype, SampleKernel | None] = {}
        # A kernel keeps its last rows on the device, so each kind of fork has its own.
        self._forks_kernels: dict[str, dict[torch.dtype, SampleKernel | None]] = {}

    def __call__(self, logits: Tensor, requests: Sequence[Request], ahead: int = 0) -> Sampled:
        """A token for each row, which is number `request.length - 1 + ahead` of its request: see `Request.pending`."""
        self._note_accepted(requests)
        rows = [self._rows.get(request) or self._admit(request, logits) for request in requests]
        return self._draw(logits, rows, [request.length - 1 + ahead for request in requests])

    def verify(self, logits: Tensor, chunks: Sequence[Chunk], ahead: int = 0) -> Sampled:
        """A token after each of the chunks' own, as if the drafts up to there had been sampled one by one."""
        self._note_accepted([chunk.request for chunk in chunks])
        rows: list[Row] = []
        positions: list[int] = []
        for chunk in chunks:
            request = chunk.request
            row = self._rows.get(request) or self._admit(request, logits)
            positions += range(request.length - 1 + ahead, request.length + len(chunk.drafts) + ahead)
            if row.flags is None or row.penalty == 1 or not chunk.drafts:
                rows += [row] * chunk.num_logits
                continue
            flags = row.flags.repeat(chunk.num_logits, 1)
            for index, draft in enumerate(chunk.drafts, 1):
                flags[index:, draft].bitwise_or_(SEEN)
            rows += [replace(row, flags=own) for own in flags]
            self._unnoted[request] = len(request.tokens)
        return self._draw(logits, rows, positions)

    def fork(self, requests: Sequence[Request], kind: str) -> Sampler:
        """A sampler that draws as this one would, and whose tokens this one does not note."""
        self._note_accepted(requests)
        twin = Sampler()
        twin._kernels = self._forks_kernels.setdefault(kind, {})
        for request in requests:
            if row := self._rows.get(request):
                twin._rows[request] = row if row.flags is None else replace(row, flags=row.flags.clone())
        return twin

    def _note_accepted(self, requests: Sequence[Request]) -> None:
        for request in requests if self._unnoted else ():
            if self._unnoted.get(request, math.inf) < len(request.tokens):
                start, flags = self._unnoted.pop(request), self._rows[request].flags
                assert flags is not None
                flags[upload(torch.tensor(request.tokens[start:], device="cpu"), flags.device)] |= SEEN

    def _draw(self, logits: Tensor, rows: list[Row], positions: list[int]) -> Sampled:
        if len(logits) != len(rows):
            raise ValueError(f"there are {len(logits)} rows of logits for {len(rows)} requests")
        if logits.dtype not in self._kernels:
            self._kernels[logits.dtype] = _kernel_for(logits)
        on_gpu, kernel = logits.is_cuda, self._kernels[logits.dtype]
        host = torch.empty(len(rows), dtype=torch.long, device="cpu", pin_memory=on_gpu)
        if kernel and len(rows) <= MAX_ROWS:
            tokens = kernel(logits, rows, positions, host)
        else:
            tokens, reported = torch_sampling.sample(logits, rows, positions)
            host.copy_(reported, non_blocking=on_gpu)
        return Sampled(tokens, host, _keep_until_written(host, logits.device) if on_gpu else None)

    def _admit(self, request: Request, logits: Tensor) -> Row:
        sampling, vocabulary, row = request.sampling, logits.shape[1], Row()
        assert sampling is not None
        seen = set(request.tokens) if sampling.repetition_penalty != 1 else set()
        ends = request.eos_token_ids if request.min_new_tokens else frozenset()
        if ends or sampling.repetition_penalty != 1:
            row = Row(
                flags=upload(_flags(seen, ends, vocabulary), logits.device),
                ends_from=min(request.prompt_length + request.min_new_tokens, 2**31 - 1),
                penalty=_moderate(sampling.repetition_penalty),
            )
        if sampling.temperature:
            temperature = _moderate(sampling.temperature)
            top_k = sampling.top_k if sampling.top_p else 1  # the same tokens, found sooner
            row = replace(
                row,
                seed=(sampling.seed or 0) % 2**64,
                scale=1 / temperature,
                top_k=top_k if 0 < top_k < vocabulary else 0,
                top_p=sampling.top_p,
                min_gap=-temperature * math.log(min(sampling.min_p, 1)) if sampling.min_p > 0 else math.inf,
            )
        self._rows[request] = row
        return row


def has_kernels(logits: Tensor) -> bool:
    """Whether CUDA kernels take these logits, which is wherever those for an ordinary quantized layer run."""
    if logits.dtype not in DTYPES or logits.shape[1] > MAX_VOCABULARY:
        return False
    return not kernels.objection(kernels.named("marlin"), _ORDINARY_LAYER, logits.device, torch.float16)


def _kernel_for(logits: Tensor) -> SampleKernel | None:
    if not has_kernels(logits):
        return None
    return SampleKernel(Gpu.of(logits.get_device()), logits.device, logits.dtype, logits.shape[1])


def _keep_until_written(host: Tensor, device: torch.device) -> torch.cuda.Event:
    done = torch.cuda.current_stream(device).record_event()
    with _unfinished_lock:
        while _unfinished and _unfinished[0][0].query():
            _unfinished.popleft()
        _unfinished.append((done, host))
    return done


def _moderate(factor: float) -> float:
    """A factor whose inverse float32 holds too."""
    return min(max(factor, 1e-30), 1e30)


def _flags(seen: set[int], ends: frozenset[int], vocabulary: int) -> Tensor:
    flags = torch.zeros(-(-vocabulary // 8) * 8, dtype=torch.uint8, device="cpu")
    for bit, ids in (SEEN, seen), (END, ends):
        flags[torch.tensor([each for each in ids if 0 <= each < vocabulary], dtype=torch.long, device="cpu")] |= bit
    return flags
