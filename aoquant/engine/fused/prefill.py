"""Reading prompts. A short one takes the host longer to launch than the GPU to run, so it is replayed from a graph."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from aoquant.engine import graphs
from aoquant.engine.fused.model import FusedModel
from aoquant.engine.prompts import Prompts

SHORT_TOKENS = 256  # in all rows


@dataclass
class _Shape:
    """What the graph of one shape reads and writes."""

    ids: Tensor
    starts: Tensor
    last: Tensor
    logits: Tensor | None = None
    graph: graphs.Graph | None = None


class Prefill:
    """Valid for as long as the model keeps its cache.

    Short prompts are padded on the right, to few lengths. No real token sees that padding, and decoding overwrites what
    it leaves in the cache. A shape is captured when it comes again, and runs the same launches before and after.
    """

    def __init__(self, model: FusedModel, max_length: int) -> None:
        self._model, self._max_length = model, max_length
        self._shapes: dict[tuple[int, int, bool], _Shape] = {}

    def __call__(self, prompts: Prompts) -> Tensor:
        (ids, starts), (rows, length) = prompts, prompts.ids.shape
        width = min(16 if length <= 16 else -(-length // 32) * 32, self._max_length)
        if rows * width > SHORT_TOKENS:
            return self._model.prefill(ids, starts)
        self._model.check_orders()
        key = rows, width, bool(starts.any())
        if key not in self._shapes:
            self._shapes[key] = _Shape(ids.new_empty(rows, width), torch.empty_like(starts), starts.new_empty(1))
        shape = self._shapes[key]
        shape.ids[:, :length], shape.ids[:, length:] = ids, ids[:, -1:]
        shape.starts.copy_(starts)
        shape.last.fill_(length - 1)

        read = partial(self._model.read, shape.ids, shape.starts, shape.last, key[2])
        if shape.logits is None:
            shape.logits = read()
        else:
            if shape.graph is None:
                sibling = next((other.graph for other in self._shapes.values() if other.graph), None)
                shape.graph = graphs.capture(read, shape.logits.copy_, ids.device, sibling)
            shape.graph.replay()
        return shape.logits.clone()
