"""The static runner: the model's forward pass over a cache that never moves, so it can be compiled and captured."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from aoquant.engine import causal, graphs
from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.module import rows
from aoquant.engine.request import Request
from aoquant.engine.static_cache import States
from aoquant.utils.compat.torch import maybe_mark_dynamic

SHORTEST_SPAN = 256
_serial = itertools.count()


class StaticRunner:
    """A newcomer is read apart, and its keys, values and recurrent states are copied into a spare row of the cache.

    Attention reads only a span of the cache: the least power of two that holds the columns so far. There is a graph for
    each number of rows and span, made on first use, while one compilation serves every span. A row whose request has
    left stays as a spare, so a batch that starts together keeps its graphs and its padding to the end.
    """

    paged = False

    def __init__(self, model: Any, max_length: int, max_num_seqs: int, *, compile: bool, capture: bool) -> None:
        self.path = "+".join(["compiled"] * compile + ["captured"] * capture)
        self.runs_ahead = capture
        self._model, self._device = causal.StaticCacheForward(model), model.device
        self._forward = _compiled(self._model) if compile else self._model
        self._max_length, self._max_num_seqs = max_length, max_num_seqs
        self._longest_span = -(-max_length // 16) * 16  # attention kernels want aligned masks
        self._spans: dict[int, Tensor] = {}
        self._graphs: dict[tuple[int, int], graphs.Graph] = {}

        self._requests: list[Request | None] = []  # of each row that a step runs; None for a spare one
        self._starts: list[int] = []  # the column of each one's first token
        self._columns = 0  # how many are filled
        self._serving = False  # whether it was warmed up, for requests that come and go
        self._changing = False  # whether the rows may be regrouped when half of them have left

        # What the graphs read and write, with as many rows as the largest batch so far.
        self._cache = States([], [])
        self._tokens = self._first_columns = self._column = self._logits = torch.empty(0)

    def prepare(self, model: Any) -> None:
        """Compiling waits for the first step, which gives the shapes."""

    def warm_up(self, num_pages: int) -> None:
        """Make the cache for the largest batch, since each growth throws every graph away."""
        self._serving = True
        for count in dict.fromkeys([self._max_num_seqs, 1]):
            self._requests = []
            self._admit([Request([0], 1) for _ in range(count)])
            self._step()
        self._requests = []

    def affordable_pages(self) -> int | None:
        return None

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        going, parts = rows.continuing(batch, set(self._requests)), []
        newcomers = [chunk.request for chunk in batch.chunks if chunk.request not in going]
        self._requests = [request if request in going else None for request in self._requests] if going else []
        if going:
            halved = self._changing and not newcomers and 2 * _padded(len(going)) <= len(self._requests)
            if halved or self._columns >= self._max_length:
                self._regroup(_padded(len(going)) if halved else len(self._requests), self._longest())
            self._set_tokens(going, previous)
            parts.append(self._step())
        requests = [*self._requests, *newcomers]
        if newcomers:
            parts.append(self._admit(newcomers))
        return rows.in_order(batch, parts, requests)

    def shrink(self, num_pages: int) -> None:
        """The cache stays, since the graphs hold its addresses."""
        self._requests = []

    def _set_tokens(self, going: Mapping[Request, Chunk], previous: Tensor | None) -> None:
        chunks = [going[request] if request else None for request in self._requests]
        sources = [-1 if chunk is None or chunk.source is None else chunk.source for chunk in chunks]
        if previous is not None and sources[: len(going)] == list(range(len(going))):
            tokens = previous[: len(going)]
        else:
            tokens, index = rows.upload([[chunk.ids[0] if chunk else 0 for chunk in chunks], sources], self._device)
            if previous is not None:
                tokens = previous.index_select(0, index.clamp(min=0)).where(index >= 0, tokens)
        self._tokens[: len(tokens), 0].copy_(tokens)

    def _step(self) -> Tensor:
        """Read each row's token into the next column."""
        self._column.fill_(self._columns)
        self._columns += 1
        key = size, span = len(self._requests), self._span(self._columns)
        if key not in self._graphs:
            tokens, starts = self._tokens[:size].detach(), self._first_columns[:size].detach()
            cache = self._cache.first_rows(size)
            forward = partial(self._forward, tokens, self._column, starts, self._range(span), cache)
            with self._model.experts_without_waits():
                if not self.runs_ahead:
                    return forward()
                sibling = next(iter(self._graphs.values()), None)
                with self._model.states_kept(cache):  # a capture runs the step first
                    self._graphs[key] = graphs.capture(forward, self._logits[:size].copy_, self._device, sibling)
        self._graphs[key].replay()
        return self._logits[:size]

    def _admit(self, newcomers: list[Request]) -> Tensor:
        ids, starts = rows.prompts(newcomers, self._device)
        logits, states = self._model.prefill(ids, rows.upload(starts, self._device))
        live, length = sum(map(bool, self._requests)), ids.shape[1]
        count, columns = live + len(newcomers), max(self._longest(), length)
        if len(self._tokens) < count:
            self._grow(max(count, min(_padded(count), self._max_num_seqs)) if live else count, states, logits)
        size = min(_padded(count), len(self._tokens))
        if live and length <= self._columns and self._span(columns + 1) == self._span(self._columns + 1):
            columns = self._columns  # moving the other rows would gain nothing
        self._regroup(size, columns)
        self._changing = self._serving or live > 0

        spare = [row for row, request in enumerate(self._requests) if not request][: len(newcomers)]
        index = rows.upload(spare, self._device)
        for whole, state in zip(self._cache.kv, states.kv, strict=True):
            if live:
                whole.index_fill_(0, index, 0)  # a mask does not hide a NaN
            whole[:, :, columns - length : columns].index_copy_(0, index, state)
        for whole, state in zip(self._cache.fixed, states.fixed, strict=True):
            whole.index_copy_(0, index, state)
        for row, request, start in zip(spare, newcomers, starts, strict=True):
            self._requests[row], self._starts[row] = request, start + columns - length
        self._first_columns[:size].copy_(rows.upload(self._starts, self._device))
        return logits

    def _grow(self, size: int, states: States, logits: Tensor) -> None:
        self._graphs, held = {}, len(self._requests)
        if not held:
            self._cache, self._tokens = States([], []), torch.empty(0)  # frees the old one first
        # With spare columns no span is the whole cache, which would be contiguous and compile separately.
        kv = [state.new_zeros(size, state.shape[1], self._longest_span + 16, state.shape[3]) for state in states.kv]
        cache = States(kv, [state.new_zeros(size, *state.shape[1:]) for state in states.fixed])
        for new, old in zip(cache.tensors, self._cache.tensors, strict=False):
            new[:held] = old[:held]
        zeros = partial(torch.zeros, dtype=torch.long, device=self._device)
        buffers = cache, zeros(size, 1), zeros(size), zeros(1), logits.new_empty(size, logits.shape[1])
        self._cache, self._tokens, self._first_columns, self._column, self._logits = buffers

    def _regroup(self, size: int, columns: int) -> None:
        """Have the requests lie within the first `size` rows, and end at `columns`."""
        live, shift = [row for row, request in enumerate(self._requests) if request], columns - self._columns
        places = live
        if not live:
            for whole in self._cache.tensors:
                whole[:size] = 0
        elif shift or live[-1] >= size:
            index, kept, places = rows.upload(live, self._device), self._longest(), list(range(len(live)))
            for whole in self._cache.fixed:
                whole[: len(live)] = whole.index_select(0, index)
            for whole in self._cache.kv:
                moved = whole[:, :, self._columns - kept : self._columns].index_select(0, index)
                whole[:size] = 0
                whole[: len(live), :, columns - kept : columns] = moved
        requests: list[Request | None] = [None] * size
        starts = [0] * size
        for old, new in zip(live, places, strict=True):
            requests[new], starts[new] = self._requests[old], self._starts[old] + shift
        self._requests, self._starts, self._columns = requests, starts, columns
        self._first_columns[:size].copy_(rows.upload(starts, self._device))

    def _longest(self) -> int:
        starts = (start for start, request in zip(self._starts, self._requests, strict=False) if request)
        return self._columns - min(starts, default=self._columns)

    def _span(self, columns: int) -> int:
        if not self._cache.kv:
            return SHORTEST_SPAN  # nothing reads it, so one graph serves every length
        return min(max(1 << (columns - 1).bit_length(), SHORTEST_SPAN), self._longest_span)

    def _range(self, span: int) -> Tensor:
        if span not in self._spans:
            self._spans[span] = torch.arange(span, device=self._device)
            if self._forward is not self._model:
                maybe_mark_dynamic(self._spans[span], 0)
        return self._spans[span]


def _padded(count: int) -> int:
    """Each number of rows has graphs of its own, so there are few: 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 16 < count <= power * 3 // 4 else power


def _compiled(forward: causal.StaticCacheForward) -> Callable[..., Tensor]:
    def step(*inputs: Any) -> Tensor:
        return forward(*inputs)

    # Dynamo allows a code object eight compilations, so a process's ninth model needs a code object of its own.
    code = step.__code__.replace(co_name=f"step_{next(_serial)}")
    own = FunctionType(code, step.__globals__, closure=step.__closure__)
    # With this tuning Inductor reads a token's float experts in place, instead of copying them out first.
    tuning = bool(forward.float_experts) and forward.model.device.type == "cuda"
    return torch.compile(own, fullgraph=True, options={"coordinate_descent_tuning": True} if tuning else None)
