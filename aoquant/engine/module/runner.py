"""The runners over the model's own forward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from aoquant.engine.batch import Batch
from aoquant.engine.request import Request
from aoquant.hf import causal


class PlainRunner:
    path, paged, runs_ahead = "plain", False, False

    def __init__(self, model: Any) -> None:
        self._forward, self._device = causal.OwnCacheForward(model), model.device
        self._caches: dict[Request, Any] = {}

    def prepare(self, model: Any) -> None: ...

    def warm_up(self, num_pages: int) -> None: ...

    def affordable_pages(self) -> int | None:
        return None

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        old, self._caches, rows = self._caches, {}, []
        for chunk in batch.chunks:
            ids = torch.tensor([chunk.request.tokens], device=self._device)
            cache = old[chunk.request] if chunk.start else None
            logits, self._caches[chunk.request] = self._forward(ids, ids.new_zeros(1), cache)
            rows.append(logits)
        return torch.cat(rows)

    def shrink(self, num_pages: int) -> None:
        self._caches = {}


class StaticRunner(PlainRunner):  # PLACEHOLDER: it neither compiles nor captures
    def __init__(self, model: Any, max_length: int, *, compile: bool, capture: bool) -> None:
        super().__init__(model)
        self.path = "+".join(["compiled"] * compile + ["captured"] * capture)
