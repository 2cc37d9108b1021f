"""The ways to get from one token to the next."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import Tensor

from aoquant.engine import causal, graphs
from aoquant.engine.prompts import Prompts
from aoquant.engine.sampler import Sampler
from aoquant.utils.compat.torch import maybe_mark_dynamic

SHORTEST_SPAN = 256
_serial = itertools.count()


class Step(Protocol):
    """One way to run a model. It may raise at any point, so long as it has not changed the sampler."""

    path: str
    runs_ahead: bool  # whether the host can queue tokens faster than the device makes them

    def prefill(self, prompts: Prompts) -> Tensor:
        """Forget any earlier batch, read this one, and give the `[B, V]` logits of its next tokens."""

    def advance(self, sampler: Sampler) -> None:
        """Read the sampler's newest tokens, and have it pick the next."""

    def finish(self) -> None:
        """Free what only this batch needed."""


class PlainStep:
    """The model's own forward pass and its own cache, which works for any model."""

    path, runs_ahead = "plain", False

    def __init__(self, model: Any) -> None:
        self._forward = causal.OwnCacheForward(model)
        self._cache: Any = None

    def prefill(self, prompts: Prompts) -> Tensor:
        logits, self._cache = self._forward(*prompts, None)
        return logits

    def advance(self, sampler: Sampler) -> None:
        logits, self._cache = self._forward(*sampler.so_far(), self._cache)
        sampler.pick(logits)

    def finish(self) -> None:
        self._cache = None


class StaticStep:
    """The model's forward pass over a cache that never moves, which can therefore be compiled and captured.

    Attention reads only a span of the cache: the least power of two that holds the tokens so far. There is a graph for
    each batch size, span and kind of sampling, made on first use, while one compilation serves every span.
    """

    def __init__(self, model: Any, max_length: int, *, compile: bool, capture: bool) -> None:
        self.path = "+".join(["compiled"] * compile + ["captured"] * capture)
        self.runs_ahead = capture
        self._model = causal.StaticCacheForward(model)
        self._forward = _compiled(self._model) if compile else self._model
        self._longest_span = -(-max_length // 16) * 16  # attention kernels want aligned masks
        self._cache: list[Tensor] = []  # each layer's keys and values, [most rows so far, heads, columns, width]
        self._rows: list[Tensor] = []  # the part of them that this batch has
        self._spans: dict[int, Tensor] = {}
        self._graphs: dict[tuple[Sampler, int, int], graphs.Graph] = {}

    def prefill(self, prompts: Prompts) -> Tensor:
        logits, states = self._model.prefill(*prompts)
        batch, length = prompts.ids.shape
        if not self._cache or len(self._cache[0]) < batch:
            self._graphs, self._cache, self._rows = {}, [], []
            # With spare columns no span is the whole cache, which would be contiguous and compile separately.
            columns = self._longest_span + 16
            self._cache = [state.new_empty(*state.shape[:2], columns, state.shape[3]) for state in states]
        self._rows = [whole[:batch].detach() for whole in self._cache]
        for rows, state in zip(self._rows, states, strict=True):
            rows[:, :, :length] = state
            rows[:, :, length:] = 0  # a mask does not hide a NaN
        return logits

    def advance(self, sampler: Sampler) -> None:
        span = min(max(1 << (sampler.length - 1).bit_length(), SHORTEST_SPAN), self._longest_span)
        key = sampler, span, sampler.kind
        if key not in self._graphs:
            inputs = sampler.last, sampler.column, sampler.starts, self._columns(span), self._rows
            forward = partial(self._forward, *inputs)
            with self._model.experts_without_waits():
                if not self.runs_ahead:
                    sampler.pick(forward())
                    return
                sibling = next(iter(self._graphs.values()), None)
                self._graphs[key] = graphs.capture(forward, sampler.pick, sampler.last.device, sibling)
        self._graphs[key].replay()

    def finish(self) -> None:
        """The cache stays, since the graphs hold its addresses."""

    def _columns(self, span: int) -> Tensor:
        if span not in self._spans:
            self._spans[span] = torch.arange(span, device=self._cache[0].device)
            if self._forward is not self._model:
                maybe_mark_dynamic(self._spans[span], 0)
        return self._spans[span]


def _compiled(forward: causal.StaticCacheForward) -> Callable[..., Tensor]:
    def step(*inputs: Any) -> Tensor:
        return forward(*inputs)

    # Dynamo allows a code object eight compilations, so a process's ninth model needs a code object of its own.
    code = step.__code__.replace(co_name=f"step_{next(_serial)}")
    own = FunctionType(code, step.__globals__, closure=step.__closure__)
    # With this tuning Inductor reads a token's float experts in place, instead of copying them out first.
    tuning = bool(forward.float_experts) and forward.model.device.type == "cuda"
    return torch.compile(own, fullgraph=True, options={"coordinate_descent_tuning": True} if tuning else None)
