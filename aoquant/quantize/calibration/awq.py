"""AWQ (arXiv 2306.00978): per-channel scales that enlarge salient weight columns and shrink their activations.

Columns that one channel of the layer before feeds, as in grouped-query attention, share a scale. `channels` `[K]`
gives each column's, and a search returns one scale a channel.
"""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.core.rounding import grouped, round_to_nearest
from aoquant.core.scheme import Scheme

_GRID_POINTS = 20
_MAX_SCALE = 16  # also bounds the inverse, which keeps float16 activations in range
_POWER = 8  # of the norm that stands in for a group's largest weight
_ITERATIONS = 8


def search_scales(rows: Tensor, scheme: Scheme, channels: Tensor, abs_sums: Tensor, hessian: Tensor) -> Tensor:
    """The paper's grid search for the exponent of the mean activation magnitudes with the least output error."""
    rows = sample_rows(rows, 256)
    logs = _centred(_by_channel(_floored(abs_sums), channels).log())
    candidates = torch.stack([_clamped((logs * step / _GRID_POINTS).exp()) for step in range(_GRID_POINTS)])
    errors = (
        round_to_nearest(rows * scales, scheme).dequantize() / scales - rows for scales in candidates[:, channels]
    )
    return candidates[torch.stack([(error @ hessian * error).sum() for error in errors]).argmin()]


def balance_scales(rows: Tensor, scheme: Scheme, channels: Tensor, square_sums: Tensor) -> Tensor:
    """A separately optimized scale for each channel, from the activations' mean squares.

    A group's expected error is the sum of its squared step sizes times the sum of its activations' mean squares. That
    is least where each column has the same fraction of both sums, which this fixed-point iteration approaches.
    """
    scales = torch.ones_like(_by_channel(square_sums, channels))
    if scheme.element == "fp8":  # a float's relative error does not depend on its scale
        return scales
    sizes = sample_rows(rows, 2048).abs()
    powers = grouped((sizes / sizes.mean().clamp(min=1e-30)).clamp_(1e-2, 1e2).pow_(_POWER), scheme).transpose(0, 1)
    square_sums = _floored(square_sums)
    for _ in range(_ITERATIONS):
        raised = grouped(scales[channels] ** _POWER, scheme)
        inputs = grouped(square_sums / scales[channels] ** 2, scheme)
        sums = (powers @ raised.unsqueeze(2)).mT  # [G, 1, N]
        step_squares = sums ** (2 / _POWER)
        gains = inputs * step_squares.sum(2)
        losses = ((step_squares / sums) @ powers).squeeze(1) * raised * inputs.sum(1, keepdim=True)
        gains, losses = (_by_channel(each.flatten()[: len(channels)], channels) for each in (gains, losses))
        scales = _clamped(_centred(scales.log() + (gains / losses).log() / (_POWER + 2)).exp())
    return scales


def sample_rows(rows: Tensor, limit: int) -> Tensor:
    """At most `limit` evenly spaced rows of a matrix."""
    count = min(len(rows), limit)
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]


def _by_channel(values: Tensor, channels: Tensor) -> Tensor:
    """Sums over each channel's columns, of which all have as many. Unlike `index_add`, it is repeatable on a GPU."""
    return values[channels.argsort(stable=True)].view(int(channels.max()) + 1, -1).sum(1)


def _floored(values: Tensor) -> Tensor:
    """Values relative to their mean, with a floor: a channel that is inactive on this text may not be on another."""
    values = values / values.mean().clamp(min=1e-30)
    return values + values.median() / 20 + 1e-6


def _centred(logs: Tensor) -> Tensor:
    return logs - logs.mean()


def _clamped(scales: Tensor) -> Tensor:
    return scales.clamp(1 / _MAX_SCALE, _MAX_SCALE)
