"""The fused runner: a `FusedModel`, replayed from one CUDA graph for each size of step.

Steps are padded to a short list of shapes. So every kernel variant that a model will need is known at the start, when
all are compiled side by side, and a new prompt length or batch size costs nothing more.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from aoquant.engine import graphs, trial
from aoquant.engine.batch import MAX_VERIFIED, Batch
from aoquant.engine.bitmasks import Bitmasks
from aoquant.engine.fused import draft_head
from aoquant.engine.fused.inputs import InputBuffer, Inputs, Shape
from aoquant.engine.fused.kv_cache import KvCache, needs_of
from aoquant.engine.fused.model import FusedModel
from aoquant.engine.fused.screened_head import ScreenedHead
from aoquant.engine.request import Request
from aoquant.engine.spec import ModelSpec, Moe
from aoquant.kernels.cuda.runtime import precompiling

_DECODE_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, *range(192, 1024, 64))
_DRAFT_TOKENS = (2, 3, 4, 6, 8, 16, 32)
_PREFILL_TOKENS = (16, 32, 64, 96, *range(128, 1024, 64), *range(1024, 4096, 128))
_SHORT_TOKENS = 256  # up to here the host takes longer to launch a step than the GPU to run it; with experts, always
_MEMORY_SHARE = 0.9  # of what is free, for the KV cache
_SPARE_BYTES = 1 << 29  # of that, but at most half, for activations and logits


class FusedRunner:
    path, paged, runs_ahead = "fused", True, True

    def __init__(self, spec: ModelSpec, max_num_seqs: int, max_batch_tokens: int, fp8_kv: bool = False) -> None:
        self.spec, self._fp8_kv = spec, fp8_kv
        self._decode_shapes = [Shape(size) for size in _sizes(_DECODE_TOKENS, max_num_seqs)]
        self._draft_shapes = [Shape(size, drafts=True) for size in _sizes(_DRAFT_TOKENS, MAX_VERIFIED)]
        self._prefill_shapes = [
            Shape(size, _fitting(self._decode_shapes, min(size, max_num_seqs)).num_tokens)
            for size in _sizes(_PREFILL_TOKENS, max_batch_tokens)
        ]
        self._graphs: dict[Shape, graphs.Graph] = {}
        self._outputs: dict[Shape, Tensor] = {}  # of the graphs
        self._address = 0  # of the input buffer that the graphs read
        self._hidden: Tensor | None = None
        self._head: ScreenedHead | draft_head.DraftHead = ScreenedHead(spec)
        self.needs = needs_of(spec, fp8_kv)

    def prepare(self, model: Any) -> None:
        self._build()
        forward_of = partial(_trial_forward, fp8_kv=self._fp8_kv)
        assert isinstance(self._head, ScreenedHead)
        self._head.prepare()
        with precompiling():
            trial.run(model, forward_of)
            self._ask_for_kernels([*self._decode_shapes, *self._prefill_shapes])
        trial.check(model, forward_of)
        sparse = any(isinstance(layer.mlp, Moe) for layer in self.spec.layers)
        prefill = [shape for shape in self._prefill_shapes if sparse or shape.num_tokens <= _SHORT_TOKENS]
        self._capture([*self._decode_shapes, *prefill])

    def prepare_drafts(self) -> None:
        """Get ready for decode steps with drafts. Without this they run, but from no graph."""
        if shapes := [shape for shape in self._draft_shapes if shape not in self._graphs]:
            with precompiling():
                self._ask_for_kernels(shapes)
            self._capture(shapes)

    def become_drafter(self) -> None:
        """Take a cheaper head, since from now on all the logits are only drafts."""
        if draft_head.suits(self.spec):
            self._head = draft_head.DraftHead(self.spec)
            with precompiling():
                for shape in *self._decode_shapes, *self._draft_shapes:
                    self._head.warm(self._prompt_output[: shape.num_tokens])

    def warm_up(self, num_pages: int) -> None:
        """Capture the long steps too: beside a server's other threads, launching them takes longer."""
        self._capture(self._prefill_shapes)
        self._cache.reserve(num_pages)

    def affordable_pages(self) -> int | None:
        device, cache = self.spec.device, self._cache
        if self.spec.is_split or device.type != "cuda":  # every rank must schedule alike, whatever its own memory
            return None
        free = graphs.free_bytes(device) * _MEMORY_SHARE
        free -= min(_SPARE_BYTES, free / 2)
        return int((cache.bytes + free) / cache.page_bytes)

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        return self._head(self.hidden_states(batch, previous), batch.sampled)

    def hidden_states(self, batch: Batch, previous: Tensor | None) -> Tensor:
        """The first half of `forward`: the head's input for each row of `batch.sampled`, and then padding."""
        if not batch.chunks:
            return self._prompt_output[:0]
        num_tokens = sum(chunk.count for chunk in batch.chunks)
        shapes = self._decode_shapes if num_tokens == len(batch.chunks) else self._draft_shapes
        shape = _fitting(shapes if batch.decoding else self._prefill_shapes, num_tokens)
        inputs = self._inputs.fill(shape, batch, previous)
        if self._inputs.address != self._address:
            captured, self._graphs, self._outputs = list(self._graphs), {}, {}
            self._capture(captured)
            inputs = self._inputs.fill(shape, batch, previous)
        if inputs.embeds is None and (graph := self._graphs.get(shape)):
            graph.replay()
            hidden = self._hidden = self._outputs[shape]
        else:
            hidden = self._hidden = self._model(inputs)
        if inputs.logit_rows is None:
            return hidden
        return hidden.index_select(0, inputs.logit_rows[: _fitting(self._decode_shapes, len(batch.sampled)).num_tokens])

    def logits(self, hidden: Tensor, requests: Sequence[Request], mask: Bitmasks) -> Tensor:
        """The second half of `forward`, for rows from any steps. `mask` is as for `Head`."""
        if more := _fitting(self._decode_shapes, len(requests)).num_tokens - hidden.shape[0]:
            hidden = hidden[:more] if more < 0 else functional.pad(hidden, (0, 0, 0, more))
        return self._head(hidden, requests, mask)

    def final_hidden(self) -> Tensor:
        """The final norm's output for every token of the last step, and for its padding."""
        assert self._hidden is not None
        return self._hidden

    def shrink(self, num_pages: int, num_window_pages: int = 0, num_slots: int = 0) -> None:
        self._cache.shrink(num_pages, num_window_pages, num_slots)
        self._head.doubt()
        self._hidden = None

    def read_kv(self, pages: list[int], length: int) -> list[Tensor]:
        """Each layer's `[2, num_kv_heads, length, head_dim]` keys and values, if all have them in `pages`."""
        return self._cache.read(pages, length)

    def _build(self) -> None:
        self._cache = KvCache(self.spec, self._fp8_kv)
        self._model, self._inputs = FusedModel(self.spec, self._cache), InputBuffer(self.spec, self._cache)
        self._prompt_output = self.spec.like.new_empty(self._prefill_shapes[-1].num_tokens, len(self.spec.like))
        self._address = self._inputs.address

    def _padding(self, shape: Shape) -> Inputs:
        return self._inputs.fill(shape, Batch([], not shape.num_seqs), None)

    def _ask_for_kernels(self, shapes: list[Shape]) -> None:
        for shape in shapes:
            hidden = self._model(self._padding(shape))
            if not shape.num_seqs:
                self._head.warm(hidden)

    def _capture(self, shapes: Iterable[Shape]) -> None:
        """The graphs share their memory, so the largest goes first."""
        self._address = self._inputs.address
        for shape in sorted(set(shapes) - self._graphs.keys(), reverse=True):
            run, keep = partial(self._model, self._padding(shape)), partial(self._keep, shape)
            sibling = next(iter(self._graphs.values()), None)
            self._graphs[shape] = graphs.capture(run, keep, self.spec.device, sibling, self._model.may_wait)

    def _keep(self, shape: Shape, hidden: Tensor) -> None:
        """The many graphs of steps with prompts write to one buffer."""
        self._outputs[shape] = self._prompt_output[: len(hidden)].copy_(hidden) if shape.num_seqs else hidden


def _trial_forward(spec: ModelSpec, fp8_kv: bool) -> trial.Forward:
    runner = FusedRunner(spec, 1, _PREFILL_TOKENS[0], fp8_kv)
    runner._build()
    return runner.forward


def _sizes(usual: tuple[int, ...], most: int) -> list[int]:
    return [*(size for size in usual if size < most), most]


def _fitting(shapes: list[Shape], num_tokens: int) -> Shape:
    return next(shape for shape in shapes if shape.num_tokens >= num_tokens)
