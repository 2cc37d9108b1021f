"""A step's chunks as rows that are padded on the left, so that all of them write the same column of a KV cache."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.request import Request
from aoquant.engine.settings import UnsupportedError


def continuing(batch: Batch, held: Container[Request | None]) -> dict[Request, Chunk]:
    """The chunks that add one token to a row which the runner holds. Every other chunk is read from its beginning."""
    return {each.request: each for each in batch.chunks if each.start and each.count == 1 and each.request in held}


def prompts(requests: Sequence[Request], device: torch.device) -> tuple[Tensor, list[int]]:
    """The `[rows, columns]` ids, and the column of each row's first token."""
    if any(request.media for request in requests):
        raise UnsupportedError("only the fused and paged steps read images and sounds. Use model.generate.")
    ids = pad_sequence([torch.tensor(request.tokens, device="cpu") for request in requests], True, 0, "left")
    return ids.to(device), [ids.shape[1] - len(request.tokens) for request in requests]


def upload(values: list[Any], device: torch.device) -> Tensor:
    """Whole numbers on the device. A GPU gets them from pinned memory, for which the host does not wait."""
    pinned = device.type == "cuda"
    return torch.tensor(values, dtype=torch.long, device="cpu", pin_memory=pinned).to(device, non_blocking=pinned)


def in_order(batch: Batch, parts: list[Tensor], requests: Sequence[Request | None]) -> Tensor:
    """The batch's logits, from parts whose rows belong to `requests` in turn."""
    logits, wanted = parts[0] if len(parts) == 1 else torch.cat(parts), batch.sampled
    if list(requests[: len(wanted)]) == wanted:
        return logits[: len(wanted)]
    rows = {request: row for row, request in enumerate(requests)}
    return logits.index_select(0, upload([rows[request] for request in wanted], logits.device))
