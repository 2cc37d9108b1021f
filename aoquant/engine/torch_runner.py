"""The plain-torch runner: a `ModelSpec` on a paged KV cache, in few operations. It serves the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional

from aoquant.engine import trial
from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.pages import PAGE_SIZE
from aoquant.engine.spec import LayerSpec, Mlp, ModelSpec
from aoquant.kernels.cuda.norm.rms_norm import Norm
from aoquant.models.hooks import is_split
from aoquant.nn.tensor import QuantTensor

_MEMORY_SHARE = 0.5  # of what is free, for the KV cache
_ZERO = torch.zeros((), dtype=torch.bool, device="cpu")  # a dtype that changes no result's


class _Span(NamedTuple):
    """What one chunk attends to."""

    rows: slice  # its own tokens, among the batch's
    slots: range | Tensor  # the cache's rows for the tokens that it sees
    mask: Tensor | None
    causal: bool


class TorchRunner:
    path, paged, runs_ahead = "paged", True, False

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._layers = [_Layer(layer) for layer in spec.layers]
        self._head = _linear(spec.head)
        self._cos_sin_cache = torch.empty(0)
        self._num_pages = 0

    def prepare(self, model: Any) -> None:
        trial.check(*trial.run(model, lambda spec: TorchRunner(spec).forward))

    def warm_up(self, num_pages: int) -> None:
        """Pages are made as they are needed."""

    def affordable_pages(self) -> int | None:
        if self._spec.is_split:  # every rank must schedule alike, whatever its own memory
            return None
        free = psutil.virtual_memory().available * _MEMORY_SHARE
        return self._num_pages + int(free / (self._spec.kv_bytes_per_token * PAGE_SIZE))

    @torch.inference_mode()
    def _run(self, batch: Batch) -> Tensor:
        spec, chunks, device = self._spec, batch.chunks, self._spec.device
        if batch.num_pages > self._num_pages:
            self._resize(max(batch.num_pages, self._num_pages * 5 // 4))
        positions = torch.tensor([at for chunk in chunks for at in range(chunk.start, chunk.end)], device=device)
        cos, sin = self._rope(positions, max(chunk.end for chunk in chunks))
        written = torch.tensor([slot for chunk in chunks for slot in _slots(chunk, chunk.start)], device=device)
        windows = {layer.mixer.window for layer in spec.layers}
        spans = {window: _spans(chunks, window, device) for window in windows}

        hidden = spec.embed(torch.tensor([token for chunk in chunks for token in chunk.ids], device=device))
        for layer in self._layers:
            hidden = layer(hidden, cos, sin, written, spans[layer.attention.window])
        ends = (span.rows.stop - 1 for span in spans[windows.pop()])
        last = [end for end, chunk in zip(ends, chunks, strict=True) if chunk.wants_logits]
        return self._head(_rms_norm(hidden[last], spec.norm))

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        return self._run(batch).clone()  # what was made in inference mode could not be changed outside it

    def shrink(self, num_pages: int) -> None:
        if num_pages < self._num_pages:
            self._resize(num_pages)

    def read_kv(self, pages: list[int], length: int) -> list[Tensor]:
        """Each layer's `[2, num_kv_heads, length, head_dim]` keys and values of one request."""
        slots = [page * PAGE_SIZE + offset for page in pages for offset in range(PAGE_SIZE)][:length]
        return [layer.read_kv(slots) for layer in self._layers]

    def _resize(self, num_pages: int) -> None:
        for layer in self._layers:
            layer.resize(num_pages * PAGE_SIZE)
        self._num_pages = num_pages

    def _rope(self, positions: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Factors for q, k and v as `[tokens, heads, 2, head_dim / 2]`, and for the same with the halves swapped."""
        if length > len(self._cos_sin_cache):
            self._cos_sin_cache = self._spec.layers[0].mixer.rope.cos_sin(torch.arange(2 * length), self._spec.like)
        own, (cos, sin) = self._spec.layers[0].mixer, self._cos_sin_cache[positions, None, None].unbind(4)
        cos, sin = (
            torch.cat(halves, 2).repeat(1, own.num_heads + 2 * own.num_kv_heads, 1, 1)
            for halves in ((cos, cos), (-sin, sin))
        )
        cos[:, -own.num_kv_heads :], sin[:, -own.num_kv_heads :] = 1, 0  # values are not turned
        return cos, sin


class _Layer:
    def __init__(self, spec: LayerSpec) -> None:
        own = self.attention = spec.mixer
        self._attention_norm, self._mlp_norm = spec.mixer_norm, spec.mlp_norm
        self._qkv, self._output = [_linear(layer) for layer in own.qkv], _linear(own.output)
        self._heads, self._kv_heads = own.num_heads, own.num_kv_heads
        self._mlp = _mlp(spec.mlp) if isinstance(spec.mlp, Mlp) else partial(_own_forward, spec.mlp.module)
        self._cache = spec.mixer_norm.weight.new_empty(1, 2 * self._kv_heads, 0, own.head_dim)  # keys, then values

    def resize(self, slots: int) -> None:
        old, kept = self._cache, min(self._cache.shape[2], slots)
        self._cache = old.new_empty(*old.shape[:2], slots, old.shape[3])
        self._cache[:, :, :kept] = old[:, :, :kept]

    def read_kv(self, slots: list[int]) -> Tensor:
        return self._cache[0, :, slots].unflatten(0, (2, -1))

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, written: Tensor, spans: list[_Span]) -> Tensor:
        own, x = self.attention, _rms_norm(hidden, self._attention_norm)
        parts = [project(x) for project in self._qkv]
        for index, norm in enumerate(filter(None, (own.q_norm, own.k_norm))):
            parts[index] = _rms_norm(parts[index].reshape(-1, own.head_dim), norm).view_as(parts[index])
        qkv = torch.cat(parts, 1).view(cos.shape)
        qkv = (qkv * cos).addcmul_(qkv.flip(2), sin).view(1, hidden.shape[0], -1, own.head_dim).transpose(1, 2)
        q, kv = qkv.split_with_sizes([self._heads, 2 * self._kv_heads], 1)
        self._cache.index_copy_(2, written, kv)
        if len(spans) == 1:
            attended = self._attend(q, spans[0])
        else:
            attended = torch.cat([self._attend(q[:, :, span.rows], span) for span in spans])
        hidden = hidden + self._output(attended)
        return hidden.add_(self._mlp(_rms_norm(hidden, self._mlp_norm)))

    def _attend(self, q: Tensor, span: _Span) -> Tensor:
        """`[1, heads, tokens, head_dim]` queries to `[tokens, heads * head_dim]`."""
        slots, scale, (_, _, count, head_dim) = span.slots, self.attention.scale, q.shape
        if isinstance(slots, range):
            keys, values = self._cache.narrow(2, slots.start, len(slots)).chunk(2, 1)
        else:
            keys, values = self._cache.index_select(2, slots).chunk(2, 1)
        if count == 1:  # the heads that share their keys pass as rows of one head
            q = q.view(1, self._kv_heads, -1, head_dim)
            return functional.scaled_dot_product_attention(q, keys, values, scale=scale).reshape(1, -1)
        out = functional.scaled_dot_product_attention(
            q, keys, values, span.mask, is_causal=span.causal, scale=scale, enable_gqa=True
        )
        return out.transpose(1, 2).reshape(count, -1)


def _slots(chunk: Chunk, first: int) -> list[int]:
    pages = chunk.request.pages
    return [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(first, chunk.end)]


def _spans(chunks: list[Chunk], window: int, device: torch.device) -> list[_Span]:
    spans, row = [], 0
    for chunk in chunks:
        first = max(0, chunk.start + 1 - window) if window else 0
        pages = chunk.request.pages[first // PAGE_SIZE : (chunk.end - 1) // PAGE_SIZE + 1]
        offset, seen = first % PAGE_SIZE, chunk.end - first
        slots: range | Tensor
        if pages == list(range(pages[0], pages[0] + len(pages))):
            slots = range(pages[0] * PAGE_SIZE + offset, pages[0] * PAGE_SIZE + offset + seen)
        else:
            whole = torch.tensor(pages, device=device)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)
            slots = whole.flatten()[offset : offset + seen]
        causal, mask = chunk.start == 0 and not 0 < window < chunk.count, None
        if chunk.count > 1 and not causal:
            mask = torch.ones(chunk.count, seen, dtype=torch.bool, device=device).tril_(chunk.start - first)
            mask = mask.triu_(chunk.start - first + 1 - window) if window else mask
        spans.append(_Span(slice(row, row + chunk.count), slots, mask, causal))
        row += chunk.count
    return spans


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    rows, size = x.shape
    if rows > 1 or x.dtype is torch.float64:
        return torch.rms_norm(x, [size], None, norm.eps).mul_(norm.weight)
    # For one row this takes a third of the operations, each of which costs more than its arithmetic.
    mean_square = torch.linalg.vector_norm(x.float()).item() ** 2 / size + norm.eps
    return torch.addcmul(_ZERO, x, norm.weight, value=mean_square**-0.5 if mean_square else math.nan)


def _linear(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    """The layer without the checks of each call, which cost a small model more than its arithmetic."""
    weight = layer.weight
    if type(weight) is not QuantTensor or is_split(layer):
        return layer
    kernel, packed, spec, *_ = weight.plan
    return kernel.bind_linear(packed, spec, layer.bias)


def _mlp(mlp: Mlp) -> Callable[[Tensor], Tensor]:
    gate, up, down = map(_linear, (*mlp.gate_up, mlp.down))
    return lambda x: down(functional.silu(gate(x), inplace=True).mul_(up(x)))


def _own_forward(module: nn.Module, x: Tensor) -> Tensor:
    return module(x[None])[0]
