"""A step's token bitmasks on the device, and what they do to its logits."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from aoquant.engine.request import Bitmask, Request
from aoquant.engine.sampler import has_kernels
from aoquant.kernels.cuda.sampling.mask import mask_logits
from aoquant.kernels.cuda.sampling.sample import MAX_ROWS


class Bitmasks:
    """Some rows' masks, each with its request. Tokens past a mask's end are forbidden. Nothing here waits for a GPU.

    A request whose grammar has failed is told why, and is allowed only its end tokens.
    """

    def __init__(self, masks: Sequence[tuple[int, Request, Bitmask | ValueError]]) -> None:
        self._masks = masks
        self._table: Tensor | None = None

    def __bool__(self) -> bool:
        return bool(self._masks)

    def __call__(self, logits: Tensor, value: float) -> None:
        """Set the forbidden tokens' logits to `value`. NaN and +inf stay, for the sampler to report."""
        if not self._masks:
            return
        if self._table is None:
            self._table, self._has_kernel = self._upload(logits), has_kernels(logits) and len(self._masks) <= MAX_ROWS
        if self._has_kernel and logits.stride(1) == 1:
            return mask_logits(logits, self._table, value)
        rows, bits = self._table[:, 0].long(), 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
        own, forbidden = logits[rows], (self._table.view(torch.uint8)[:, 4:, None] & bits == 0).flatten(1)
        logits[rows] = own.masked_fill_(forbidden[:, : own.shape[1]] & (own < math.inf), value)

    def _upload(self, logits: Tensor) -> Tensor:
        """The table that mask_logits.cu describes."""
        vocabulary = logits.shape[1]
        words = -(-vocabulary // 32)
        table = torch.empty(len(self._masks), 1 + words, dtype=torch.int32, device="cpu", pin_memory=logits.is_cuda)
        entries, size = table.numpy(), 4 * words
        entries[:, 0] = [row for row, _, _ in self._masks]
        data = entries.data.cast("B")  # unlike numpy's, its copies do not give up the GIL
        for start, (_, request, mask) in zip(range(4, len(data), 4 + size), self._masks, strict=True):
            if isinstance(mask, ValueError):
                request.grammar_error = request.grammar_error or str(mask)
                ends = (token for token in request.eos_token_ids if 0 <= token < vocabulary)
                mask = sum(1 << token for token in ends).to_bytes(size, "little")
            data[start : start + size] = mask[:size] if len(mask) >= size else bytes(mask).ljust(size, b"\0")
        return table.to(logits.device, non_blocking=logits.is_cuda)
