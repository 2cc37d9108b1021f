"""Plain rounding to the nearest code. It makes no float64 tensor, since Apple's GPUs have no such dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight, encode_fp8

_LARGEST_CODE = {"int8": 127.0, "fp8": 448.0}
_FP16_STEP = 2.0**-24  # the distance between the smallest float16 numbers
_SMALLEST_SCALE = 2.0**-126
_CHUNK = 1 << 20  # elements rounded at once, which bounds the float32 temporaries
_LARGEST_REACH = torch.finfo(torch.float32).max * (1 - 2.0**-23)  # leaves room for a scale that is rounded up


def round_to_nearest(matrix: Tensor, scheme: Scheme) -> Weight:
    """Quantize a finite `[N, K]` matrix to one of the schemes that a config string names."""
    matrix = matrix.detach()
    largest = torch.stack(torch.aminmax(matrix)).abs().amax().float()
    # A GPU wants few launches more than it wants small temporaries.
    at_once = _CHUNK if matrix.is_cpu else min(16 * _CHUNK, max(_CHUNK, matrix.numel() // 4))
    chunks = matrix.split(max(1, at_once // matrix.shape[1]))
    round_rows = _round_int4 if scheme.element == "int4" else _round_8bit
    parts = [round_rows(rows.contiguous(), scheme, largest) for rows in chunks]
    return parts[0] if len(parts) == 1 else Weight.join(parts)


def _round_8bit(rows: Tensor, scheme: Scheme, largest: Tensor) -> Weight:
    reach = largest.expand(len(rows), 1) if scheme.per_tensor else rows.abs().amax(1, keepdim=True).float()
    limit = _LARGEST_CODE[scheme.element]
    scales = _divide(reach, limit)
    scales.clamp_(_SMALLEST_SCALE, _LARGEST_REACH / limit)
    steps = (rows / scales).clamp_(-limit, limit)
    if scheme.element == "fp8":
        return Weight(scheme, encode_fp8(steps), scales)
    return Weight(scheme, steps.round_().add_(128).to(torch.uint8), scales)


def _round_int4(rows: Tensor, scheme: Scheme, largest: Tensor) -> Weight:
    in_features = rows.shape[1]
    group_size = scheme.group_size or in_features
    # Every group's range takes in zero, so padding with zeros changes no scale.
    groups = torch.nn.functional.pad(rows, (0, -in_features % group_size)).unflatten(1, (-1, group_size))
    low = groups.amin(2, keepdim=True).float().clamp_(max=0)
    high = groups.amax(2, keepdim=True).float().clamp_(min=0)
    if rows.dtype == torch.float16:
        largest = largest.clamp(min=1)  # it will be multiplied in float16, where a finer scale would be rounded
    scales = round_scales_up(_fifteenth(high, -low), largest)
    zeros = (-low / scales).round_().clamp_(0, 15)
    # Rounding away from zero must not carry a weight past the largest number of its own type.
    most = (torch.full_like(scales, torch.finfo(rows.dtype).max) / scales).clamp_(max=15).floor_()
    codes = (groups / scales).round_().clamp_(-most, most).add_(zeros).clamp_(0, 15).to(torch.uint8)
    codes = codes.flatten(1)[:, :in_features].contiguous()
    return Weight(scheme, codes, scales.squeeze(2).to(torch.bfloat16), zeros.squeeze(2).to(torch.uint8))


def _divide(values: Tensor, divisor: float) -> Tensor:
    """A correctly rounded quotient. Given a plain number, a GPU would multiply by its reciprocal."""
    return values / values.new_full((), divisor)


def _fifteenth(a: Tensor, b: Tensor) -> Tensor:
    """`(a + b) / 15` for non-negative float32 numbers, with no overflow and with the sum's rounding made up for."""
    larger, smaller = torch.maximum(a, b) / 16, torch.minimum(a, b) / 16
    total = larger + smaller
    quotient = _divide(total, 15 / 16)
    remainder = (total - quotient + quotient / 16) + (smaller - (total - larger))
    return quotient + _divide(remainder, 15 / 16)


def round_scales_up(scales: Tensor, largest: Tensor) -> Tensor:
    """The next non-zero values that both bfloat16 and float16 hold exactly, so that no format or kernel rounds them.

    A matrix that is too small throughout for float16's steps keeps finer scales, which only bfloat16 holds.
    """
    coarse = (scales / _FP16_STEP).ceil_().clamp_(min=1) * _FP16_STEP
    too_small = (largest > 0) & (largest < 256 * _FP16_STEP)
    scales = torch.where(too_small | (scales > 1), scales.clamp(min=_SMALLEST_SCALE), coarse)
    return ((scales.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
