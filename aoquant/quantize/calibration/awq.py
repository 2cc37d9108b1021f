"""AWQ (arXiv 2306.00978): a column that is scaled up, with its input scaled down, is rounded more finely.

Columns that one channel of the layer before feeds, as in grouped-query attention, share a scale. `channels` `[K]`
gives each column's, and a search returns one scale a channel.
"""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.quantize.calibration.grid import grouped

_EXPONENTS = 20
_LIMIT = 16  # on a scale and its inverse, which keeps float16 activations in range
_POWER = 8  # of the norm that stands in for a group's largest weight
_ROUNDS = 8


def search_scales(rows: Tensor, scheme: Scheme, channels: Tensor, magnitudes: Tensor, hessian: Tensor) -> Tensor:
    """The paper's search: the power of the inputs' mean magnitudes that leaves the least error in the outputs."""
    rows = sample(rows, 256)
    logs = _centred(_by_channel(_floored(magnitudes), channels).log())
    candidates = torch.stack([_limited((logs * step / _EXPONENTS).exp()) for step in range(_EXPONENTS)])
    errors = (
        round_to_nearest(rows * scales, scheme).dequantize() / scales - rows for scales in candidates[:, channels]
    )
    return candidates[torch.stack([(error @ hessian * error).sum() for error in errors]).argmin()]


def balance_scales(rows: Tensor, scheme: Scheme, channels: Tensor, energies: Tensor) -> Tensor:
    """A scale for each channel on its own, from the inputs' mean squares.

    A group's expected error is the sum of its squared steps times the sum of its inputs' energies. That is least where
    each column's share of the first sum equals its share of the second, which these rounds approach.
    """
    scales = torch.ones_like(_by_channel(energies, channels))
    if not scheme.is_integer:  # a float's relative error does not depend on its scale
        return scales
    sizes = sample(rows, 2048).abs()
    powers = grouped((sizes / sizes.mean().clamp(min=1e-30)).clamp_(1e-2, 1e2).pow_(_POWER), scheme).transpose(0, 1)
    energies = _floored(energies)
    for _ in range(_ROUNDS):
        raised, inputs = grouped(scales[channels] ** _POWER, scheme), grouped(energies / scales[channels] ** 2, scheme)
        sums = (powers @ raised.unsqueeze(2)).mT  # [G, 1, N]
        steps = sums ** (2 / _POWER)
        gains = inputs * steps.sum(2)
        losses = ((steps / sums) @ powers).squeeze(1) * raised * inputs.sum(1, keepdim=True)
        gains, losses = (_by_channel(each.flatten()[: len(channels)], channels) for each in (gains, losses))
        scales = _limited(_centred(scales.log() + (gains / losses).log() / (_POWER + 2)).exp())
    return scales


def sample(rows: Tensor, most: int) -> Tensor:
    """Rows from all over a matrix."""
    count = min(len(rows), most)
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]


def _by_channel(values: Tensor, channels: Tensor) -> Tensor:
    """Sums over each channel's columns, of which all have as many. Unlike `index_add`, it is repeatable on a GPU."""
    return values[channels.argsort(stable=True)].view(int(channels.max()) + 1, -1).sum(1)


def _floored(values: Tensor) -> Tensor:
    """Relative sizes. An input that was silent in this text may not be in another."""
    values = values / values.mean().clamp(min=1e-30)
    return values + values.median() / 20 + 1e-6


def _centred(logs: Tensor) -> Tensor:
    return logs - logs.mean()


def _limited(scales: Tensor) -> Tensor:
    return scales.clamp(1 / _LIMIT, _LIMIT)
