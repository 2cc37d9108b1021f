"""Whether a causal model gives each row of a padded batch what it gives that row alone."""

from __future__ import annotations

from typing import Any

import torch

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
