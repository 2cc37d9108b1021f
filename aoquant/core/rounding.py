"""Round-to-nearest (RTN) quantization. It makes no float64 tensor, since MPS has no such dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.core.elements import ScaleFormat
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight

_FP16_STEP = 2.0**-24  # the distance between the smallest float16 numbers
_SMALLEST_SCALE = 2.0**-126
_CHUNK = 1 << 20  # elements rounded at once, which bounds the float32 temporaries
_LARGEST_ABSMAX = torch.finfo(torch.float32).max * (1 - 2.0**-23)  # leaves room for a scale that is rounded up


def round_to_nearest(matrix: Tensor, scheme: Scheme) -> Weight:
    """Quantize a finite `[N, K]` matrix to one of the schemes that a config string names."""
    if scheme.symmetric == scheme.element_type.asymmetric or scheme.element_type.scale_format is ScaleFormat.E8M0:
        raise ValueError(f"{scheme} is only read from checkpoints: aoquant cannot quantize a float weight to it")
    matrix = matrix.detach()
    absmax = torch.stack(torch.aminmax(matrix)).abs().amax().float()
    # A GPU wants few launches more than it wants small temporaries.
    at_once = _CHUNK if matrix.is_cpu else min(16 * _CHUNK, max(_CHUNK, matrix.numel() // 4))
    chunks = matrix.split(max(1, at_once // matrix.shape[1]))
    round_rows = _round_symmetric if scheme.symmetric else _round_asymmetric
    parts = [round_rows(rows.contiguous(), scheme, absmax) for rows in chunks]
    return parts[0] if len(parts) == 1 else Weight.join(parts)


def _round_symmetric(rows: Tensor, scheme: Scheme, absmax: Tensor) -> Weight:
    """Absmax quantization, with one scale for each row or for the whole matrix."""
    qmax = scheme.element_type.qmax
    row_absmax = absmax.expand(len(rows), 1) if scheme.per_tensor else rows.abs().amax(1, keepdim=True).float()
    scales = _divide(row_absmax, qmax).clamp_(_SMALLEST_SCALE, _LARGEST_ABSMAX / qmax)
    return Weight(scheme, scheme.element_type.encode((rows / scales).clamp_(-qmax, qmax)), scales)


def _round_asymmetric(rows: Tensor, scheme: Scheme, absmax: Tensor) -> Weight:
    """Min-max quantization, with a scale and a zero point for each group."""
    in_features, max_code = rows.shape[1], scheme.element_type.max_code
    # Every group's range takes in zero, so padding with zeros changes no scale.
    groups = grouped(rows, scheme)
    low = groups.amin(2, keepdim=True).float().clamp_(max=0)
    high = groups.amax(2, keepdim=True).float().clamp_(min=0)
    if rows.dtype == torch.float16:
        absmax = absmax.clamp(min=1)  # it will be multiplied in float16, where a finer scale would be rounded
    scales = round_scales_up(_min_max_scale(high, -low, max_code), absmax)
    zeros = (-low / scales).round_().clamp_(0, max_code)
    # Rounding away from zero must not carry a weight past the largest number of its own dtype.
    limit = (torch.full_like(scales, torch.finfo(rows.dtype).max) / scales).clamp_(max=max_code).floor_()
    codes = (groups / scales).round_().clamp_(-limit, limit).add_(zeros).clamp_(0, max_code).to(torch.uint8)
    codes = codes.flatten(1)[:, :in_features].contiguous()
    return Weight(scheme, codes, scales.squeeze(2).to(scale_dtype(scheme)), zeros.squeeze(2).to(torch.uint8))


def grouped(values: Tensor, scheme: Scheme) -> Tensor:
    """`[..., K]` as `[..., G, group_size]`, with the last group padded with zeros."""
    size = scheme.group_size or values.shape[-1]
    missing = -values.shape[-1] % size
    return (torch.nn.functional.pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, size))


def scale_dtype(scheme: Scheme) -> torch.dtype:
    """The dtype of the scales that aoquant chooses for a scheme."""
    return torch.float32 if scheme.element_type.scale_format is ScaleFormat.FLOAT32 else torch.bfloat16


def _divide(values: Tensor, divisor: float) -> Tensor:
    """A correctly rounded quotient. Given a plain number, a GPU would multiply by its reciprocal."""
    return values / values.new_full((), divisor)


def _min_max_scale(a: Tensor, b: Tensor, max_code: int) -> Tensor:
    """`(a + b) / max_code` for non-negative float32 numbers, with no overflow and with a compensated sum."""
    levels = max_code + 1  # a power of two, so dividing by it is exact
    larger, smaller = torch.maximum(a, b) / levels, torch.minimum(a, b) / levels
    total = larger + smaller
    quotient = _divide(total, max_code / levels)
    remainder = (total - quotient + quotient / levels) + (smaller - (total - larger))
    return quotient + _divide(remainder, max_code / levels)


def round_scales_up(scales: Tensor, absmax: Tensor) -> Tensor:
    """Scales rounded up to non-zero values that bfloat16 and float16 both hold, so that nothing rounds them later.

    A matrix that is too small throughout for float16's steps keeps finer scales, which only bfloat16 holds.
    """
    coarse = (scales / _FP16_STEP).ceil_().clamp_(min=1) * _FP16_STEP
    too_small = (absmax > 0) & (absmax < 256 * _FP16_STEP)
    scales = torch.where(too_small | (scales > 1), scales.clamp(min=_SMALLEST_SCALE), coarse)
    return ((scales.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
