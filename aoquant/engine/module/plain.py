"""The plain runner: the model's own forward pass and its own cache, which works for any model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aoquant.engine import batch_invariance, causal
from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.module import caches, rows
from aoquant.engine.request import Request


@dataclass
class _Group:
    """Rows that share a cache, and so a forward pass."""

    requests: list[Request | None]  # None for one that has left, but whose row must stay
    ids: Tensor  # [rows, columns], all that the cache has read
    starts: list[int]
    cache: Any
    joined: bool = False  # whether its rows started at different steps

    @property
    def columns(self) -> int:
        return self.ids.shape[1]


class PlainRunner:
    """Newcomers are read apart, as a group. If the cache allows, they then join the rest; if not, groups take turns.

    Rows that started together keep their padding, so that they get what transformers' `generate` gives even from a
    model that padding disturbs.
    """

    path, paged, runs_ahead = "plain", False, False

    def __init__(self, model: Any, max_length: int) -> None:
        self._forward, self._max_length = causal.OwnCacheForward(model), max_length
        self._keeps_rows = batch_invariance.why_rows_interact(model, max_length) is not None
        self._groups: list[_Group] = []

    def prepare(self, model: Any) -> None:
        """There is nothing to build."""

    def warm_up(self, num_pages: int) -> None:
        self._read([Request([0], 1)])

    def affordable_pages(self) -> int | None:
        return None

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        going = rows.continuing(batch, {request for group in self._groups for request in group.requests})
        self._groups = [group for group in self._groups if self._keep(group, going)]
        if len(self._groups) > 1 and all(map(self._can_move, self._groups)):
            self._groups = [_joined(self._groups)]
        parts = [self._advance(group, going) for group in self._groups]
        held = {request for group in self._groups for request in group.requests}
        if newcomers := [chunk.request for chunk in batch.chunks if chunk.request not in held]:
            logits, group = self._read(newcomers)
            parts.append(logits)
            self._groups.append(group)
        return rows.in_order(batch, parts, [request for group in self._groups for request in group.requests])

    def shrink(self, num_pages: int) -> None:
        self._groups = []

    def _read(self, requests: list[Request]) -> tuple[Tensor, _Group]:
        ids, starts = rows.prompts(requests, self._forward.model.device)
        logits, cache = self._forward(ids, rows.upload(starts, ids.device), None)
        return logits, _Group(list(requests), ids, starts, cache)

    def _advance(self, group: _Group, going: Mapping[Request, Chunk]) -> Tensor:
        device = group.ids.device
        tokens = rows.upload([going[request].ids if request else [0] for request in group.requests], device)
        group.ids = torch.cat([group.ids, tokens], 1)
        logits, group.cache = self._forward(group.ids, rows.upload(group.starts, device), group.cache)
        return logits

    def _keep(self, group: _Group, going: Mapping[Request, Chunk]) -> bool:
        """Cut the group down to what goes on, and say whether it can take another token."""
        group.requests = [request if request in going else None for request in group.requests]
        live = [row for row, request in enumerate(group.requests) if request]
        if not live:
            return False
        if len(live) < len(group.requests) and not self._keeps_rows and caches.keep_rows(group.cache, live):
            group.requests, group.starts = [group.requests[row] for row in live], [group.starts[row] for row in live]
            group.ids = group.ids[live]
        if (padding := min(group.starts)) and (group.joined or self._is_full(group)) and self._can_move(group):
            group.cache = caches.join([group.cache], group.columns - padding)
            group.ids, group.starts = group.ids[:, padding:], [start - padding for start in group.starts]
        # A row that has left, or padding that the model counts, would now pass the last position that it has.
        return not self._is_full(group) or (None not in group.requests and self._ignores_padding)

    def _is_full(self, group: _Group) -> bool:
        return group.columns >= self._max_length

    def _can_move(self, group: _Group) -> bool:
        return caches.can_join(group.cache, group.columns) and self._ignores_padding

    @cached_property
    def _ignores_padding(self) -> bool:
        """Found only when it matters, since it runs the model, and so the user's hooks."""
        return batch_invariance.why_not_batched(self._forward.model, self._max_length) is None


def _joined(groups: list[_Group]) -> _Group:
    columns = max(group.columns - min(group.starts) for group in groups)
    return _Group(
        [request for group in groups for request in group.requests],
        torch.cat([functional.pad(group.ids, (columns - group.columns, 0)) for group in groups]),
        [start + columns - group.columns for group in groups for start in group.starts],
        caches.join([group.cache for group in groups], columns),
        joined=True,
    )
