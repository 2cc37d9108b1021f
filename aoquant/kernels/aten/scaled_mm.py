"""The `dq` schemes on a GPU's own 8-bit arithmetic, through `torch._int_mm` and `torch._scaled_mm`."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.kernels.aten import operands
from aoquant.kernels.aten.operands import finish, has_row_scales, padded, round_up, stored_order
from aoquant.kernels.base import Kernel, Packed
from aoquant.kernels.reference import quantize_activations
from aoquant.utils.compat import torch as compat

FIRST_CAPABILITY = {"int8": (8, 0), "fp8": (8, 9)}  # the elements that tensor cores multiply, from which GPU on
_ALIGNMENT = 16  # of N and K


class ScaledMM(Kernel):
    name = "scaled_mm"
    device_types = ("cuda",)

    def why_not(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        scheme = spec.scheme
        if scheme.activation != scheme.element or scheme.element not in FIRST_CAPABILITY:
            return f"it takes int8dq and fp8dq, not {scheme}"
        if not scheme.symmetric or not has_row_scales(spec):
            return f"it takes one scale a row and no zero point, not {scheme}"
        if scheme.element == "int8" and spec.in_features > operands.INT32_COLUMNS:
            return f"its int32 sums could overflow beyond {operands.INT32_COLUMNS} input features"
        return operands.why_not_dtype(dtype)

    def caveat(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        element = spec.scheme.element
        if has_arithmetic(element, device):
            reason = element == "fp8" and dtype == torch.bfloat16 and why_no_rowwise(device)
            return f"{spec.scheme} applies its scales in a second pass, which is slower: {reason}" if reason else None
        major, minor = FIRST_CAPABILITY[element]
        return f"{spec.scheme} runs weight-only: {element} matmuls need an NVIDIA GPU of sm_{major}{minor} or later"

    def pack(self, weight: Weight) -> Packed:
        return operands.pack_bytes(
            weight, round_up(weight.out_features, _ALIGNMENT), round_up(weight.in_features, _ALIGNMENT)
        )

    def unpack(self, packed: Packed, spec: Spec) -> Weight:
        return operands.unpack_bytes(packed, spec)

    def linear(self, x: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        assert packed.scales is not None
        if not x.numel() or not has_arithmetic(spec.scheme.element, x.device):
            return torch.nn.functional.linear(x, self.dequantize(packed, spec, x.dtype), bias).contiguous()
        values, scales = quantize_activations(stored_order(x, packed, spec), spec.scheme)
        count, (rows, columns) = len(values), packed.codes.shape
        if spec.scheme.element == "int8":
            product = compat.int_mm(padded(values, round_up(count, 32), columns), packed.codes.T)  # over 16 rows
            return finish(product[:count] * scales, packed.scales, bias, x, spec)
        values = padded(values.view(torch.int8), count, columns).view(torch.float8_e4m3fn)
        codes = packed.codes.view(torch.float8_e4m3fn).T
        if x.dtype == torch.bfloat16 and not why_no_rowwise(x.device):  # not all builds have other output types
            row_scales = padded(packed.scales.float(), rows, 1).view(1, rows)
            return finish(compat.scaled_mm(values, codes, scales, row_scales, out_dtype=x.dtype), None, bias, x, spec)
        one = scales.new_ones(())
        product = compat.scaled_mm(values, codes, one, one, out_dtype=torch.float32)
        return finish(product.mul_(scales), packed.scales, bias, x, spec)


def has_arithmetic(element: str, device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= FIRST_CAPABILITY[element]


@cache
def why_no_rowwise(device: torch.device) -> str | None:
    """Why `torch._scaled_mm` must not be given a scale for each row on this GPU, or None if it can be."""
    if torch.cuda.get_device_capability(device) == (8, 9) and torch.__version__ < "2.12":  # pytorch issue 177651
        return "on sm_89, the row-wise torch._scaled_mm ignores the current CUDA stream before torch 2.12"
    codes = torch.zeros(256, 256, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    scales = torch.ones(256, dtype=torch.float32, device=device)
    try:
        compat.scaled_mm(codes, codes.T, scales[:, None], scales[None], out_dtype=torch.bfloat16)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # as on Windows, where torch is built without the kernel
        if not is_refused_shape(error):
            return f"this build of torch has no row-wise torch._scaled_mm ({str(error).partition(chr(10))[0]})"
    return None


def is_refused_shape(error: RuntimeError) -> bool:
    """cuBLAS has no algorithm for some shapes, and says so only when asked."""
    return "CUBLAS_STATUS_NOT_SUPPORTED" in str(error)
