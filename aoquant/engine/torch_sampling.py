"""Sampling in plain torch, for any device. It is also the reference for the CUDA kernel, which draws the same noise.

A token is drawn by Gumbel-max: the kept token with the largest `logit / temperature + noise` wins. The noise is a hash
of the seed, the position and the token id, so a row draws the same in any batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from aoquant.engine.request import NOT_FINITE
from aoquant.kernels.cuda.sampling.sample import END, SEEN, Row, upload

_LARGEST = torch.finfo(torch.float32).max


def sample(logits: Tensor, rows: Sequence[Row], positions: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A valid token for each row, and the same with `NOT_FINITE` where the logits are broken."""
    logits = logits.float()
    finite = logits.amax(1).isfinite()
    flagged = {index: row.flags for index, row in enumerate(rows) if row.flags is not None}
    if flagged:
        unflagged = logits.new_zeros(logits.shape[1], dtype=torch.uint8)
        flags = torch.stack([flagged.get(index, unflagged)[: len(unflagged)] for index in range(len(rows))])
        logits = _penalize(logits, flags, rows, positions)
        finite &= logits.amax(1).isfinite()
    if any(row.scale for row in rows):
        tokens = _draw(logits.masked_fill(~finite[:, None], 0), rows, positions)
    else:
        tokens = logits.argmax(1)
    if flagged:
        marked = flags.gather(1, tokens[:, None]) | SEEN
        for index, own in flagged.items():
            own.scatter_(0, tokens[index : index + 1], marked[index])
    return tokens, tokens.masked_fill(~finite, NOT_FINITE)


def _columns(values: Sequence[tuple[float, ...]], dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    return upload(torch.tensor(values, dtype=dtype, device="cpu"), device).split(1, dim=1)


def _penalize(logits: Tensor, flags: Tensor, rows: Sequence[Row], positions: Sequence[int]) -> Tensor:
    values = [(row.penalty, position < row.ends_from) for row, position in zip(rows, positions, strict=True)]
    penalty, too_early = _columns(values, torch.float32, logits.device)
    penalized = torch.where(logits < 0, logits * penalty, logits / penalty).clamp(max=_LARGEST)
    logits = torch.where((flags & SEEN).bool(), penalized, logits)
    return logits.masked_fill((flags & END).bool() & too_early.bool(), -math.inf)


def _draw(logits: Tensor, rows: Sequence[Row], positions: Sequence[int]) -> Tensor:
    device, best = logits.device, logits.amax(1, keepdim=True)
    values = [(row.scale, row.top_p, row.min_gap if row.scale else 0) for row in rows]
    scale, top_p, min_gap = _columns(values, torch.float32, device)
    kept = logits >= _floor(logits, best, rows, scale, top_p).maximum(best - min_gap).clamp(min=-_LARGEST)
    if device.type == "cpu":  # where a shape may depend on values, and most tokens then need no noise
        ids = kept.any(0).nonzero()[:, 0]
        logits, kept = logits[:, ids], kept[:, ids]
    else:
        ids = torch.arange(logits.shape[1], device=device)
    scores = (logits - best) * scale + gumbel([row.seed for row in rows], positions, ids) * (scale > 0)
    return ids[scores.masked_fill(~kept, -math.inf).argmax(1)]


def _floor(logits: Tensor, best: Tensor, rows: Sequence[Row], scale: Tensor, top_p: Tensor) -> Tensor:
    """Each row's lowest logit that top-k and then top-p keep."""
    vocabulary, floor = logits.shape[1], torch.full_like(best, -math.inf)
    count = max(row.top_k for row in rows)
    if count:
        ranked = logits.topk(count).values
        (top_k,) = _columns([(row.top_k,) for row in rows], torch.long, logits.device)
        floor = ranked.gather(1, (top_k - 1).clamp(min=0)).where(top_k > 0, floor)
    if all(row.top_p >= 1 for row in rows):
        return floor
    weights = ((logits - best) * scale).exp() * (logits >= floor)
    total = weights.sum(1, keepdim=True)
    if any(row.top_p < 1 and not row.top_k for row in rows):
        count = vocabulary
        if logits.device.type == "cpu":  # tokens this light cannot add up to what top-p leaves out, so need no sorting
            count = int(((weights >= (1 - top_p) * total / vocabulary) & (top_p < 1)).sum(1).max().clamp(min=1))
        ranked = logits.topk(count).values
    last = (((ranked - best) * scale).exp().cumsum(1) < top_p * total).sum(1, keepdim=True).clamp(max=count - 1)
    return ranked.gather(1, last).maximum(floor).where(top_p < 1, floor)


def gumbel(seeds: Sequence[int], positions: Sequence[int], ids: Tensor) -> Tensor:
    """The `[len(seeds), len(ids)]` standard Gumbel noise. The products wrap, and the masks make the shifts unsigned."""
    keys = [_mix(_mix(seed) + position) for seed, position in zip(seeds, positions, strict=True)]
    first, second = _columns([(_int32(key), _int32(key >> 32)) for key in keys], torch.int32, ids.device)
    bits = ids.int() * _int32(0x9E3779B1) + first
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15 & 0x1FFFF) ^ second) * _int32(0x846CA68B)
    # Rare tokens win where the uniform number is near 0, which is where floats are dense.
    uniform = (((bits >> 1 & 0x7FFFFFFF).float() + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return -(-(-uniform).log1p()).log()


def _mix(value: int) -> int:
    """SplitMix64."""
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
