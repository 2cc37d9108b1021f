"""A step's token bitmasks on the device, and what they do to its logits."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from aoquant.engine.sampler import has_kernels
from aoquant.kernels.cuda.sampling.mask import mask_logits
from aoquant.kernels.cuda.sampling.sample import MAX_ROWS


class Bitmasks:
    """`masks` has some rows' allowed tokens, with token 0 in bit 0. Tokens past a mask's end are forbidden.

    Nothing here waits for a GPU.
    """

    def __init__(self, masks: Mapping[int, bytes], logits: Tensor) -> None:
        words = -(-logits.shape[1] // 32)
        table = torch.empty(len(masks), 1 + words, dtype=torch.int32, device="cpu", pin_memory=logits.is_cuda)
        entries = table.numpy()
        entries[:, 0] = list(masks)
        for entry, mask in zip(entries[:, 1:].view("uint8"), masks.values(), strict=True):
            entry.data[:] = mask[: 4 * words].ljust(4 * words, b"\0")
        self._table = table.to(logits.device, non_blocking=logits.is_cuda)
        self._has_kernel = has_kernels(logits) and len(masks) <= MAX_ROWS

    def apply(self, logits: Tensor, value: float) -> None:
        """Set the forbidden tokens' logits to `value`. NaN and +inf stay, for the sampler to report."""
        if self._has_kernel and logits.stride(1) == 1:
            return mask_logits(logits, self._table, value)
        rows, bits = self._table[:, 0].long(), 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
        own, forbidden = logits[rows], (self._table.view(torch.uint8)[:, 4:, None] & bits == 0).flatten(1)
        logits[rows] = own.masked_fill_(forbidden[:, : own.shape[1]] & (own < math.inf), value)
