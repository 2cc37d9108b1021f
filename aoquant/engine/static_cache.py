"""A cache that never moves: its tensors, and the views of them that a model's forward pass is given at each step."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, StaticLayer, cache_utils
from transformers.cache_utils import (
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

KV_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer}  # the kinds of cache layer that hold only keys and values
_HYBRID_LAYERS = {LinearAttentionAndFullAttentionLayer, LinearAttentionAndSlidingWindowAttentionLayer}
_KNOWN_LAYERS = {*KV_LAYERS, *_HYBRID_LAYERS, LinearAttentionLayer, getattr(cache_utils, "DummyLayer", None)}
_STATE_TABLES = ("conv_states", "recurrent_states")


class States(NamedTuple):
    """A cache's tensors, layer by layer. Each has a row for each sequence."""

    kv: list[Tensor]  # keys and values in turn, [rows, heads, columns, head_dim]
    fixed: list[Tensor]  # the states of convolutions and recurrences, whose size does not follow the length

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.kv, *self.fixed]

    def first_rows(self, count: int) -> States:
        return States(*([each[:count].detach() for each in part] for part in self))


class LayerLayout(NamedTuple):
    """Which of the `States` one layer has."""

    has_kv: bool
    slots: tuple[tuple[str, int], ...]  # the table and the key of each fixed state
    settings: dict[str, Any] | None  # the other attributes of transformers' layer of fixed states, after a prompt


def layer_kinds(config: Any) -> set[type]:
    return {type(layer) for layer in DynamicCache(config=config).layers}


def has_fixed_state(config: Any) -> bool:
    return any(issubclass(kind, LinearAttentionLayer) for kind in layer_kinds(config))


def has_only_fixed_state(config: Any) -> bool:
    return layer_kinds(config) == {LinearAttentionLayer}


def unknown_layers(config: Any) -> list[str]:
    """The names of the model's kinds of cache layer that have no view here."""
    return sorted(kind.__name__ for kind in layer_kinds(config) - _KNOWN_LAYERS)


def for_prompts(config: Any) -> DynamicCache:
    """An empty cache in which every layer keeps every token."""
    if not has_fixed_state(config):
        return DynamicCache()
    cache: Any = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if type(layer) in _HYBRID_LAYERS:
            cache.layers[index] = LinearAttentionAndFullAttentionLayer(layer.number_of_states)
        elif type(layer) in KV_LAYERS:
            cache.layers[index] = DynamicLayer()
    return cache


def take_apart(cache: Any) -> tuple[States, list[LayerLayout]]:
    """The tensors of a cache that has read a prompt, and how to make `view` of such tensors."""
    states, layout = States([], []), []
    for layer in cache.layers:
        if has_kv := getattr(layer, "keys", None) is not None:
            states.kv.extend([layer.keys, layer.values])
        if not isinstance(layer, LinearAttentionLayer):
            layout.append(LayerLayout(has_kv, (), None))
            continue
        tables = {name: getattr(layer, name) for name in _STATE_TABLES}
        slots = tuple((name, key) for name, table in tables.items() for key in table if table[key] is not None)
        states.fixed.extend(tables[name][key] for name, key in slots)
        settings = {name: value for name, value in vars(layer).items() if not isinstance(value, Tensor)}
        layout.append(LayerLayout(has_kv, slots, settings | {name: dict.fromkeys(tables[name]) for name in tables}))
    return states, layout


def view(states: States, layout: list[LayerLayout], column: Tensor, span: int) -> Cache:
    """A cache for one step, which writes keys and values at `column`, shows the first `span`, and updates in place."""
    kv, fixed = iter(states.kv), iter(states.fixed)
    count = torch.zeros_like(column)[0] if states.fixed else None
    layers: list[Any] = []
    for each in layout:
        kind = _KvLayer if each.settings is None else _HybridLayer if each.has_kv else _StateLayer
        layer: Any = kind(column, span)
        if each.settings is not None:
            layer.hold_states(each.settings, {slot: next(fixed) for slot in each.slots}, count)
        if each.has_kv:
            layer.keys, layer.values = next(kv), next(kv)
        layers.append(layer)
    return Cache(layers=layers)


class _View:
    is_compileable = True

    def __init__(self, column: Tensor, span: int) -> None:
        self.max_cache_len, self.is_initialized, self._column, self._written = span, True, column, False

    def get_seq_length(self) -> Any:
        return self._column[0] + 1 if self._written else self._column[0]


class _KvLayer(_View, StaticLayer):
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.keys, self.values
        assert keys is not None and values is not None
        keys.index_copy_(2, self._column, key_states)
        values.index_copy_(2, self._column, value_states)
        self._written = True
        return keys[:, :, : self.max_cache_len], values[:, :, : self.max_cache_len]


class _StateLayer(_View, LinearAttentionLayer):
    def hold_states(self, settings: dict[str, Any], states: dict[tuple[str, int], Tensor], count: Any) -> None:
        """Some versions of transformers add to `count`, which nothing reads here."""
        for name, value in settings.items():
            setattr(self, name, dict(value) if isinstance(value, dict) else value)
        for (name, key), state in states.items():
            getattr(self, name)[key] = state
        self.cumulative_length_linear = count

    def increase_count(self, state_idx: int) -> None:
        """The column is the count."""


class _HybridLayer(_KvLayer, _StateLayer):  # type: ignore[misc]
    """A layer with attention beside its recurrence."""
