"""The fused runner: a `FusedModel`, replayed from one CUDA graph for each size of step.

Steps are padded to a short list of shapes. So every kernel variant that a model will need is known at the start, when
all are compiled side by side, and a new prompt length or batch size costs nothing more.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from aoquant.engine import graphs, trial
from aoquant.engine.batch import Batch
from aoquant.engine.fused.inputs import InputBuffer, Shape
from aoquant.engine.fused.kv_cache import KvCache
from aoquant.engine.fused.model import FusedModel
from aoquant.engine.pages import PAGE_SIZE
from aoquant.engine.spec import ModelSpec
from aoquant.kernels.cuda.runtime import precompiling

_DECODE_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, *range(192, 1024, 64))
_PREFILL_TOKENS = (16, 32, 64, 96, *range(128, 1024, 64), *range(1024, 4096, 128))
_SHORT_TOKENS = 256  # up to here the host takes longer to launch a step than the GPU to run it
_MEMORY_SHARE = 0.9  # of what is free, for the KV cache
_SPARE_BYTES = 1 << 29  # of that, but at most half, for activations and logits


class FusedRunner:
    path, paged, runs_ahead = "fused", True, True

    def __init__(self, spec: ModelSpec, max_num_seqs: int, max_batch_tokens: int) -> None:
        self._spec, self._max_num_seqs, self._max_batch_tokens = spec, max_num_seqs, max_batch_tokens
        self._graphs: dict[Shape, graphs.Graph] = {}
        self._outputs: dict[Shape, Tensor] = {}  # of the graphs
        self._captured_tokens = 0  # steps with prompts have graphs up to this size
        self._address = 0  # of the input buffer that the graphs read

    def prepare(self, model: Any) -> None:
        self._build()
        with precompiling():
            trial.run(model, _trial_forward)
            for shape in (*self._decode_shapes, *self._prefill_shapes):
                self._fill_with_padding(shape)
                hidden = self._model(self._inputs.views(shape))
                if shape in self._decode_shapes:
                    self._spec.head(hidden)
        trial.check(*trial.run(model, _trial_forward))
        self._capture(_SHORT_TOKENS)

    def warm_up(self, num_pages: int) -> None:
        """Capture the long steps too: beside a server's other threads, launching them takes longer."""
        self._capture(self._max_batch_tokens)
        self._cache.reserve(num_pages)

    def affordable_pages(self) -> int | None:
        device = self._spec.device
        if self._spec.is_split or device.type != "cuda":  # every rank must schedule alike, whatever its own memory
            return None
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        reserved, *taken = (
            stats[f"{name}_bytes"]["all"]["current"] for name in ("reserved", "active", "inactive_split")
        )
        free = (torch.cuda.mem_get_info(device)[0] + reserved - sum(taken)) * _MEMORY_SHARE
        free -= min(_SPARE_BYTES, free / 2)
        return self._cache.num_pages + max(0, int(free / (self._spec.kv_bytes_per_token * PAGE_SIZE)))

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        shapes = self._decode_shapes if batch.decoding else self._prefill_shapes
        shape = _fitting(shapes, sum(chunk.count for chunk in batch.chunks))
        self._inputs.fill(shape, batch, previous)
        if self._inputs.address != self._address:
            self._graphs, self._outputs, self._address = {}, {}, self._inputs.address
            self._capture(self._captured_tokens)
            self._inputs.fill(shape, batch, previous)
        if graph := self._graphs.get(shape):
            graph.replay()
        hidden, count = self._outputs[shape] if graph else self._model(self._inputs.views(shape)), len(batch.sampled)
        if not count:
            return hidden.new_empty(0, len(self._spec.head.weight))
        return self._spec.head(hidden[: _fitting(self._decode_shapes, count).num_tokens])[:count]

    def shrink(self, num_pages: int) -> None:
        self._cache.shrink(num_pages)

    def read_kv(self, pages: list[int], length: int) -> list[Tensor]:
        """Each layer's `[2, num_kv_heads, length, head_dim]` keys and values of one request."""
        return self._cache.read(pages, length)

    def _build(self) -> None:
        self._cache = KvCache(self._spec)
        self._model, self._inputs = FusedModel(self._spec, self._cache), InputBuffer(self._spec, self._cache)
        self._address = self._inputs.address
        self._decode_shapes: list[Shape] = [Shape(size) for size in _sizes(_DECODE_TOKENS, self._max_num_seqs)]
        most = self._max_num_seqs
        self._prefill_shapes: list[Shape] = [
            Shape(size, _fitting(self._decode_shapes, min(size, most)).num_tokens, self._model.tile_tokens(size))
            for size in _sizes(_PREFILL_TOKENS, self._max_batch_tokens)
        ]

    def _fill_with_padding(self, shape: Shape) -> None:
        self._inputs.fill(shape, Batch([], not shape.tile_tokens), None)

    def _capture(self, prefill_tokens: int) -> None:
        """The graphs share their memory, so the largest goes first."""
        self._captured_tokens = prefill_tokens
        shapes = [*self._decode_shapes, *(each for each in self._prefill_shapes if each.num_tokens <= prefill_tokens)]
        for shape in sorted(set(shapes) - self._graphs.keys(), reverse=True):
            self._fill_with_padding(shape)
            run, keep = partial(self._model, self._inputs.views(shape)), partial(self._outputs.__setitem__, shape)
            sibling = next(iter(self._graphs.values()), None)
            self._graphs[shape] = graphs.capture(run, keep, self._spec.device, sibling, self._model.may_wait)


def _trial_forward(spec: ModelSpec) -> trial.Forward:
    runner = FusedRunner(spec, 1, _PREFILL_TOKENS[0])
    runner._build()
    return runner.forward


def _sizes(usual: tuple[int, ...], most: int) -> list[int]:
    return [*(size for size in usual if size < most), most]


def _fitting(shapes: list[Shape], num_tokens: int) -> Shape:
    return next(shape for shape in shapes if shape.num_tokens >= num_tokens)
