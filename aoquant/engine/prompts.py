"""Token ids in the forms that callers have them, as one batch that is padded on the left."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aoquant.models.running import check_token_ids

_FORMS = "input_ids must be token ids: a [batch, length] tensor, a list of ids, or a list of such lists"


def read(input_ids: Any, attention_mask: Any, pad: int, pad_is_masked: bool) -> tuple[Tensor, Tensor]:
    """The ids as they were given, and their mask, both `[B, L]` on the CPU. Lists are padded on the left."""
    if isinstance(input_ids, Mapping):
        raise TypeError(f"{_FORMS}. Unpack what the tokenizer gave: generate(**inputs).")
    rows = _rows(input_ids, _FORMS)
    if any(len(row) and (row.is_floating_point() or row.dtype is torch.bool) for row in rows):
        raise TypeError(f"{_FORMS}, and these are not whole numbers.")
    if attention_mask is None:
        masks = [row != pad if pad_is_masked else torch.ones_like(row) for row in rows]
    else:
        masks = _rows(attention_mask, "attention_mask must hold a 0 or 1 for each of the input_ids")
        if list(map(len, masks)) != list(map(len, rows)) or any(((mask != 0) & (mask != 1)).any() for mask in masks):
            raise ValueError("attention_mask must hold a 0 or 1 for each of the input_ids")
    for index, mask in enumerate(masks):
        if not mask.any():
            raise ValueError(f"prompt {index + 1} (counting from 1) is empty, or all padding.")
    ids = pad_sequence([row.long() for row in rows], True, pad, "left")
    return ids, pad_sequence([mask.bool() for mask in masks], True, False, "left")


def align(ids: Tensor, mask: Tensor, vocabulary: int) -> tuple[Tensor, list[int]]:
    """The ids with all padding on the left, wherever the tokenizer put it, and how much each row has."""
    check_token_ids(ids[mask], vocabulary)
    outside = (ids < 0) | (ids >= vocabulary)
    order = mask.byte().argsort(dim=1, stable=True)
    return ids.masked_fill(outside, 0).gather(1, order), (~mask).sum(1).tolist()


def type_ids(name: str, value: Any, like: Tensor) -> Tensor:
    """Type ids, padded as `read` pads the ids. 0 marks plain text, which is what a model assumes without them."""
    padded = pad_sequence([row.long() for row in _rows(value, f"{name} must be numbers")], True, 0, "left")
    if padded.shape == like.shape:
        return padded
    if padded.any():
        raise ValueError(f"{name} must hold a number for each of the input_ids")
    return torch.zeros_like(like)


def _rows(value: Any, complaint: str) -> list[Tensor]:
    value = value.cpu() if isinstance(value, Tensor) else value
    try:
        nested = len(value) > 0 and torch.as_tensor(value[0]).ndim > 0
        rows = [torch.as_tensor(row).cpu() for row in (value if nested else [value])]
    except (TypeError, ValueError, RuntimeError, KeyError):
        raise TypeError(f"{complaint}, not {value!r:.60}") from None
    if any(row.ndim != 1 for row in rows):
        raise ValueError(f"{complaint}, and these have the wrong shape.")
    return rows
