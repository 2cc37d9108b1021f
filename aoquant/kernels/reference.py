"""The kernel that runs everywhere: unpack to floats, then multiply in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.core.elements import ELEMENTS, has_fp8
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.kernels.base import Kernel, Packed, pack_row_major, unpack_row_major


def quantize_activations(x: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """What a `dq` scheme makes of `[M, K]` activations: int8 or e4m3 values, and float32 scales `[M, 1]`."""
    limit = ELEMENTS[scheme.activation or "fp8"].qmax
    reach = x.abs().amax(1, keepdim=True).float()
    if scheme.per_tensor and len(x):
        reach = reach.amax().expand_as(reach)
    scales = (reach * (1 / limit)).clamp(min=2.0**-126)
    steps = (x * scales.reciprocal()).clamp_(-limit, limit)
    if scheme.activation == "int8":
        return steps.round_().to(torch.int8), scales
    return steps.to(torch.float8_e4m3fn) if has_fp8(x.device) else ELEMENTS["fp8"].round_(steps), scales


class Reference(Kernel):
    name = "reference"
    pack = staticmethod(pack_row_major)
    unpack = staticmethod(unpack_row_major)

    def why_not(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        return None

    def linear(self, x: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        if spec.scheme.activation is None:
            return torch.nn.functional.linear(x, self.dequantize(packed, spec, x.dtype), bias).contiguous()
        values, scales = quantize_activations(x.reshape(-1, spec.in_features), spec.scheme)
        out = values.float() @ self.dequantize(packed, spec, torch.float32).T * scales
        return (out if bias is None else out + bias).to(x.dtype).view(*x.shape[:-1], spec.out_features)
