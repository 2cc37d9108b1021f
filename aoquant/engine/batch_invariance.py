"""The rows of a padded batch: whether a causal model gives each what it gives it alone, and moving them in a cache."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from aoquant.engine import causal

_ROUNDING = 0.05  # of the logits' spread: above what bfloat16 does to them


@torch.no_grad()
def why_not_batched(model: Any, max_length: int) -> str | None:
    if reason := why_rows_interact(model, max_length):
        return reason
    text = model.config.get_text_config()
    if getattr(text, "attn_temperature_tuning", False) and max_length > text.floor_scale:
        return f"past {text.floor_scale} tokens, the model's attention temperature counts the padding"
    # Some families take a mask and ignore it, or count positions from the padding. Only a trial can tell.
    forward, length = causal.OwnCacheForward(model), min(16, max_length)
    ids = torch.linspace(0, causal.vocabulary(model) // 2, length, device=model.device).long()[None]
    start = torch.tensor([length - 2], device=model.device)
    padded, alone = forward(ids, start, None)[0].float(), forward(ids[:, -2:], start * 0, None)[0].float()
    return "padding changes the model's answers" if (padded - alone).std() > _ROUNDING * alone.std() else None


def why_rows_interact(model: Any, max_length: int) -> str | None:
    text = model.config.get_text_config()
    given = getattr(text, "rope_parameters", None) or {}
    for rope in (given, *(each for each in given.values() if isinstance(each, dict))):  # some vary by kind of layer
        if rope.get("rope_type") in ("dynamic", "longrope"):
            steady = rope.get("original_max_position_embeddings") or text.max_position_embeddings
            if max_length > steady:
                return f"past {steady} tokens, the model's rotary frequencies follow the longest row of a batch"
    return None


def keep_rows(cache: Any, rows: list[int]) -> bool:
    """Drop the other rows as beam search does, and say whether the cache is of a kind that can."""
    if able := type(cache) is DynamicCache:
        cache.reorder_cache(torch.LongTensor(rows))
    return able


def can_join(cache: Any, columns: int) -> bool:
    """Whether the cache holds nothing but the keys and values of these columns."""
    layers: list[Any] = cache.layers if type(cache) is DynamicCache else []
    return bool(layers) and all(
        type(layer) in causal.KV_LAYERS and layer.get_seq_length() == columns for layer in layers
    )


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
