"""Token ids in the forms that callers have them, as one batch that is padded on the left."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aoquant.models.running import check_token_ids

_FORMS = "input_ids must be token ids: a [batch, length] tensor, a list of ids, or a list of such lists"


class Prompts(NamedTuple):
    ids: Tensor  # [B, L], with any valid id as padding
    starts: Tensor  # [B], the column of each row's first token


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


def align(ids: Tensor, mask: Tensor, vocabulary: int, device: torch.device) -> Prompts:
    """Move the padding to the left, wherever the tokenizer put it, and drop the columns that hold nothing else."""
    check_token_ids(ids[mask], vocabulary)
    lengths = mask.sum(1)
    longest = int(lengths.max())
    order = mask.byte().argsort(dim=1, stable=True)[:, -longest:]
    return Prompts((ids * mask).gather(1, order).to(device), (longest - lengths).to(device))


def _rows(value: Any, complaint: str) -> list[Tensor]:
    try:
        nested = len(value) > 0 and torch.as_tensor(value[0]).ndim > 0
        rows = [torch.as_tensor(row).cpu() for row in (value if nested else [value])]
    except (TypeError, ValueError, RuntimeError, KeyError):
        raise TypeError(f"{complaint}, not {value!r:.60}") from None
    if any(row.ndim != 1 for row in rows):
        raise ValueError(f"{complaint}, and these have the wrong shape.")
    return rows
