"""Round-to-nearest (RTN) quantization. It makes no float64 tensor, since MPS has no such dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.core.elements import ELEMENTS, Codebook, ScaleFormat
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight

_FP16_STEP = 2.0**-24  # the distance between the smallest float16 numbers
_SMALLEST_SCALE = 2.0**-126
_CHUNK = 1 << 20  # elements rounded at once, which bounds the float32 temporaries
_LARGEST_ABSMAX = torch.finfo(torch.float32).max * (1 - 2.0**-23)  # leaves room for a scale that is rounded up
_E4M3_SMALLEST, _E4M3_LARGEST = 2.0**-9, 448.0
_USUAL_TENSOR_SCALE = 2.0**-8


def round_to_nearest(matrix: Tensor, scheme: Scheme) -> Weight:
    """Quantize a finite `[N, K]` matrix to one of the schemes that a config string names."""
    if not (scheme.symmetric or scheme.element_type.asymmetric):
        raise ValueError(f"{scheme} is only read from checkpoints: aoquant cannot quantize a float weight to it")
    matrix = matrix.detach()
    absmax = torch.stack(torch.aminmax(matrix)).abs().amax().float()
    # A GPU wants few launches more than it wants small temporaries.
    at_once = _CHUNK if matrix.is_cpu else min(16 * _CHUNK, max(_CHUNK, matrix.numel() // 4))
    chunks = matrix.split(max(1, at_once // matrix.shape[1]))
    round_rows = _round_asymmetric if not scheme.symmetric else _round_groups if scheme.bits == 4 else _round_symmetric
    parts = [round_rows(rows.contiguous(), scheme, absmax) for rows in chunks]
    return parts[0] if len(parts) == 1 else Weight.join(parts)


def _round_symmetric(rows: Tensor, scheme: Scheme, absmax: Tensor) -> Weight:
    """Absmax quantization, with one scale for each row or for the whole matrix."""
    qmax = scheme.element_type.qmax
    row_absmax = absmax.expand(len(rows), 1) if scheme.per_tensor else rows.abs().amax(1, keepdim=True).float()
    scales = _divide(row_absmax, qmax).clamp_(_SMALLEST_SCALE, _LARGEST_ABSMAX / qmax)
    return Weight(scheme, scheme.element_type.encode((rows / scales).clamp_(-qmax, qmax)), scales)


def _round_groups(rows: Tensor, scheme: Scheme, absmax: Tensor) -> Weight:
    """Absmax quantization to 4 bits, with a scale for each group."""
    element, groups = scheme.element_type, grouped(rows, scheme)
    limit = torch.finfo(rows.dtype).max * 7 / 8  # a scale that is rounded up must not carry a weight out of its dtype
    if rows.dtype == torch.float16 and not scheme.has_tensor_scale:
        absmax = absmax.clamp(min=1)  # it will be multiplied in float16, where a finer scale would be rounded
    tops = peaks(groups).clamp_(-limit, limit)
    scales = symmetric_scales(tops, scheme, absmax)
    codes = element.encode((groups / scales).clamp_(element.qmin, element.qmax)).flatten(1)[:, : rows.shape[1]]
    if isinstance(element, Codebook) and 0 not in element.values:
        scales = scales.where(tops != 0, 0)
    return symmetric_weight(scheme, codes.contiguous(), scales.squeeze(2), absmax)


def peaks(groups: Tensor) -> Tensor:
    """The value of the largest magnitude along the last axis, which is kept, with its sign and in float32."""
    low, high = groups.amin(-1, keepdim=True).float(), groups.amax(-1, keepdim=True).float()
    return high.where(high > -low, low)


def symmetric_scales(tops: Tensor, scheme: Scheme, absmax: Tensor) -> Tensor:
    """The scales, never zero, that map groups' `peaks` onto the end of a 4-bit range. `absmax` is the matrix's."""
    element = scheme.element_type
    if element.scale_format is ScaleFormat.E8M0:
        # A peak may lie half a step beyond the last value, as it may anywhere else.
        return _power_of_two_above(_divide(tops.abs(), element.qmax + 1))
    scales = _divide(tops.abs(), -element.qmin)
    if scheme.has_tensor_scale:
        unit = tensor_scale(absmax)
        return round_to_e4m3(scales / unit) * unit
    scales = round_scales_up(scales, absmax)
    return scales.where(tops <= 0, -scales) if element.signed_scales else scales


def symmetric_weight(scheme: Scheme, codes: Tensor, scales: Tensor, absmax: Tensor) -> Weight:
    """The weight of these codes and `symmetric_scales`."""
    if not scheme.has_tensor_scale:
        return Weight(scheme, codes, scales.to(scale_dtype(scheme)))
    row_scales = tensor_scale(absmax).expand(*codes.shape[:-1], 1).contiguous()
    return Weight(scheme, codes, (scales / row_scales).half(), row_scales=row_scales)


def tensor_scale(absmax: Tensor) -> Tensor:
    """NVFP4's scale for a matrix: a power of two, so that it rounds nothing and its reciprocal is exact.

    e4m3 has range to spare, so all matrices of an ordinary size take the same. vLLM has one for q, k and v together.
    """
    least = _power_of_two_above(_divide(absmax, ELEMENTS["nvfp4"].qmax * _E4M3_LARGEST)).clamp_(min=2.0**-110)
    is_usual = (absmax == 0) | ((least <= _USUAL_TENSOR_SCALE) & (least >= _USUAL_TENSOR_SCALE / 512))
    return least.where(~is_usual, _USUAL_TENSOR_SCALE)


def round_to_e4m3(scales: Tensor) -> Tensor:
    """The nearest positive e4m3 numbers. Subnormal ones are too far apart to round down, which would clip."""
    subnormal = (scales / _E4M3_SMALLEST).ceil_().clamp_(min=1) * _E4M3_SMALLEST
    normal = ((scales.clamp(max=_E4M3_LARGEST).view(torch.int32) + 0x80000) & -0x100000).view(torch.float32)
    return normal.where(scales >= 8 * _E4M3_SMALLEST, subnormal)


def _power_of_two_above(values: Tensor) -> Tensor:
    return ((values.clamp(min=_SMALLEST_SCALE).view(torch.int32) + 0x7FFFFF) & -0x800000).view(torch.float32)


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
    dtypes = {ScaleFormat.FLOAT32: torch.float32, ScaleFormat.E4M3: torch.float16}
    return dtypes.get(scheme.element_type.scale_format, torch.bfloat16)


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
