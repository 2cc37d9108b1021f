"""The number format of the fp8 KV cache, in plain torch. `fp8_cache.cuh` gives the same bits.

Each token's key and value of each head is stored as e4m3 codes with a scale of its own, which maps its largest
magnitude to 448. So nothing is clipped, and nothing needs calibration.
"""

from __future__ import annotations

import torch
from torch import Tensor

_LARGEST_CODE, _LEAST_SCALE = 448, 2.0**-100


def quantize(states: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of `[..., head_dim]` keys or values, and their `[..., 1]` float32 scales, rounded to bfloat16."""
    states = states.float()
    scales = (states.abs().amax(-1, keepdim=True) * (1 / _LARGEST_CODE)).clamp_min(_LEAST_SCALE).bfloat16().float()
    return (states / scales).to(torch.float8_e4m3fn), scales


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes.float() * scales).to(dtype)


def round_trip(states: Tensor) -> Tensor:
    """`[..., head_dim]` keys (after their norm and RoPE) or values as attention sees them in the fp8 cache."""
    return dequantize(*quantize(states), states.dtype)
