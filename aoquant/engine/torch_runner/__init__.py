"""The plain-torch runner: a `ModelSpec` on a paged KV cache, in few operations. It serves the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import Tensor

from aoquant.engine import trial
from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.head import Head
from aoquant.engine.pages import PAGE_SIZE
from aoquant.engine.spec import Attention, GatedDelta, LatentAttention, ModelSpec
from aoquant.engine.torch_runner.attention import AttentionMixer, LatentMixer
from aoquant.engine.torch_runner.cache import Fp8KvCache, KvCache
from aoquant.engine.torch_runner.layer import Layer
from aoquant.engine.torch_runner.ops import rms_norm
from aoquant.engine.torch_runner.recurrent import RecurrentMixer
from aoquant.engine.torch_runner.rope import RopeTables
from aoquant.engine.torch_runner.step import Step

_MEMORY_SHARE = 0.5  # of what is free, for the KV cache


def why_not(spec: ModelSpec, fp8_kv: bool) -> str | None:
    if fp8_kv and any(isinstance(mixer, LatentAttention) for mixer in spec.paged_mixers):
        return "latent attention has no fp8 KV cache; leave the cache in the model's dtype"
    return None


class TorchRunner:
    path, paged, runs_ahead = "paged", True, False

    def __init__(self, spec: ModelSpec, fp8_kv: bool = False) -> None:
        if reason := why_not(spec, fp8_kv):
            raise ValueError(reason)
        self.spec, self.needs, self._fp8_kv = spec, spec.needs, fp8_kv
        self._caches: dict[int, KvCache] = {}  # by the layer that writes it
        self._in_pages: list[KvCache] = []
        self._in_window_pages: list[KvCache] = []
        self._in_slots: list[RecurrentMixer] = []
        self._layers = [Layer(layer, self._mixer(index, layer.mixer)) for index, layer in enumerate(spec.layers)]
        self._page_bytes = _page_bytes(self._in_pages)
        self.needs = self.needs._replace(
            slot_cost=self.needs.slot_cost * spec.page_bytes / self._page_bytes,
            window_cost=_page_bytes(self._in_window_pages) / self._page_bytes,
        )
        self._head, self._ropes, self._aliases = Head(spec), RopeTables(spec.like), dict(spec.id_aliases)
        self._num_pages = self._num_window_pages = self._num_slots = 0
        self._residual = spec.like[None][:0]  # of the last step, before the final norm

    def prepare(self, model: Any) -> None:
        trial.check(model, lambda spec: TorchRunner(spec).forward)

    def warm_up(self, num_pages: int) -> None:
        """Pages are made as they are needed."""

    def affordable_pages(self) -> int | None:
        if self.spec.is_split:  # every rank must schedule alike, whatever its own memory
            return None
        needs = self.needs
        held = self._num_pages + self._num_window_pages * needs.window_cost + self._num_slots * needs.slot_cost
        return int(held + psutil.virtual_memory().available * _MEMORY_SHARE / self._page_bytes)

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        return self._run(batch).clone()  # what was made in inference mode could not be changed outside it

    def final_hidden(self) -> Tensor:
        """The final norm's output for every token of the last step."""
        return rms_norm(self._residual.clone(), self.spec.norm)

    def shrink(self, num_pages: int, num_window_pages: int = 0, num_slots: int = 0) -> None:
        self._residual = self._residual[:0].clone()
        if num_pages < self._num_pages:
            self._resize(num_pages)
        if num_window_pages < self._num_window_pages:
            self._resize_window_pages(num_window_pages)
        if num_slots < self._num_slots:
            self._resize_slots(num_slots)

    def read_kv(self, pages: list[int], length: int) -> list[Tensor]:
        """Each layer's `[2, num_kv_heads, length, head_dim]` keys and values of a request that has only `pages`."""
        slots = torch.tensor([page * PAGE_SIZE + offset for page in pages for offset in range(PAGE_SIZE)][:length])
        return [cache.read(slots)[0].unflatten(0, (2, -1)) for cache in self._in_pages]

    @torch.inference_mode()
    def _run(self, batch: Batch) -> Tensor:
        self._grow(batch)
        step = Step(batch.chunks, self._ropes, bool(self.needs.window), self.spec.device)
        hidden, per_layer_inputs = self._embed(step)
        for layer, per_layer_input in zip(self._layers, per_layer_inputs, strict=False):
            hidden = layer(hidden, step, per_layer_input)
        self._residual = hidden
        wanted = [row for chunk, rows in step.parts for row in _logit_rows(chunk, rows)]
        return self._head(rms_norm(hidden[wanted], self.spec.norm), batch.sampled)

    def _embed(self, step: Step) -> tuple[Tensor, Sequence[Tensor | None]]:
        """The residual stream at its start, and each layer's own input."""
        spec, aliases = self.spec, self._aliases
        tokens = [token for chunk in step.chunks for token in chunk.ids]
        ids = torch.tensor(list(map(aliases.get, tokens, tokens)), device=spec.device)
        hidden = spec.embed(ids)
        for chunk, rows in step.parts:
            if replaced := chunk.embeds:
                hidden[rows][replaced[0]] = replaced[1].to(hidden)
        if spec.embed_scale != 1:
            hidden = hidden * spec.embed_scale
        if (table := spec.per_layer_table) is None:
            return hidden, [None] * len(self._layers)
        assert table.norm.weight is not None
        width = len(table.norm.weight)
        projected = rms_norm((table.projection(hidden) * table.projection_scale).view(-1, width), table.norm)
        inputs = (projected + table.table(ids).reshape(-1, width)) * table.scale
        return hidden, inputs.view(len(ids), -1, width).unbind(1)

    def _mixer(
        self, index: int, mixer: Attention | LatentAttention | GatedDelta
    ) -> AttentionMixer | LatentMixer | RecurrentMixer:
        like = self.spec.like
        if isinstance(mixer, GatedDelta):
            self._in_slots.append(RecurrentMixer(mixer, like))
            return self._in_slots[-1]
        if isinstance(mixer, LatentAttention):
            self._in_pages.append(KvCache(1, mixer.cached_values, like))
            return LatentMixer(mixer, self._in_pages[-1])
        if mixer.kv_source is not None:
            return AttentionMixer(mixer, self._caches[mixer.kv_source])
        cache = self._caches[index] = (Fp8KvCache if self._fp8_kv else KvCache)(
            2 * mixer.num_kv_heads, mixer.head_dim, like
        )
        (self._in_window_pages if mixer.window and self.needs.window else self._in_pages).append(cache)
        return AttentionMixer(mixer, cache)

    def _grow(self, batch: Batch) -> None:
        if batch.num_pages > self._num_pages:
            self._resize(max(batch.num_pages, self._num_pages * 5 // 4))
        if batch.num_window_pages > self._num_window_pages:
            self._resize_window_pages(max(batch.num_window_pages, self._num_window_pages * 5 // 4))
        if batch.num_slots > self._num_slots:
            self._resize_slots(batch.num_slots)

    def _resize(self, num_pages: int) -> None:
        for cache in self._in_pages:
            cache.resize(num_pages * PAGE_SIZE)
        self._num_pages = num_pages

    def _resize_window_pages(self, num_pages: int) -> None:
        for cache in self._in_window_pages:
            cache.resize(num_pages * PAGE_SIZE)
        self._num_window_pages = num_pages

    def _resize_slots(self, num_slots: int) -> None:
        for mixer in self._in_slots:
            mixer.resize(num_slots)
        self._num_slots = num_slots


def _page_bytes(caches: list[KvCache]) -> int:
    return sum(cache.slot_bytes for cache in caches) * PAGE_SIZE


def _logit_rows(chunk: Chunk, rows: slice) -> range:
    return range(rows.stop - chunk.num_logits * chunk.wants_logits, rows.stop)
