"""Dropping and joining the rows of transformers' own caches."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from aoquant.engine.static_cache import KV_LAYERS


def keep_rows(cache: Any, rows: list[int]) -> bool:
    """Drop the other rows as beam search does, and say whether the cache is of a kind that can."""
    if able := type(cache) is DynamicCache:
        cache.reorder_cache(torch.LongTensor(rows))
    return able


def can_join(cache: Any, columns: int) -> bool:
    """Whether the cache holds nothing but the keys and values of these columns."""
    layers: list[Any] = cache.layers if type(cache) is DynamicCache else []
    return bool(layers) and all(type(layer) in KV_LAYERS and layer.get_seq_length() == columns for layer in layers)


def join(caches: list[Any], columns: int) -> Any:
    """The first cache, with the rows of all in turn, each padded or cut on the left to `columns`."""
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        first = layers[0]
        width = min(columns, max(layer.keys.shape[2] for layer in layers))  # a sliding window keeps only the last
        for name in ("keys", "values"):
            states = [getattr(layer, name) for layer in layers]
            setattr(first, name, torch.cat([pad(state, (0, 0, width - state.shape[2], 0)) for state in states]))
        if first.is_sliding:
            first.cumulative_length = columns
    return caches[0]
