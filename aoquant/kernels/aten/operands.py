"""The padding of operands and the epilogue that the kernels on aten's matmuls share."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.kernels.base import Packed

SMALL = 1 << 16  # weights in a matrix
INT32_COLUMNS = (1 << 31) // (127 * 128)  # the longest sum of int8 products that cannot overflow


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def has_row_scales(spec: Spec) -> bool:
    return (spec.scheme.group_size or spec.in_features) >= spec.in_features


def why_not_dtype(dtype: torch.dtype) -> str | None:
    if dtype in (torch.float32, torch.float16, torch.bfloat16):
        return None
    return f"it takes float32, float16 or bfloat16 activations, not {dtype}"


def may_use_bfloat16(spec: Spec, dtype: torch.dtype) -> bool:
    """aten's packed matmuls are quick only in bfloat16. A small matrix gains too little to give up precision for."""
    return dtype == torch.bfloat16 or spec.out_features * spec.in_features > SMALL


def bfloat16_loss(spec: Spec, dtype: torch.dtype) -> str | None:
    """What a packed matmul rounds that the float layer would not, for the report."""
    rounded = [] if dtype == torch.bfloat16 else ["activations"]
    if not has_row_scales(spec) and spec.scale_dtype != torch.bfloat16:
        rounded.append("scales")
    if not rounded or not may_use_bfloat16(spec, dtype):
        return None
    return f"rounds {' and '.join(rounded)} to bfloat16"


def padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """`matrix`, contiguous and filled out with zeros, at an address that suits aligned vector loads."""
    if matrix.shape != (rows, columns):
        whole = matrix.new_zeros(rows, columns)
        whole[: matrix.shape[0], : matrix.shape[1]] = matrix
        return whole
    if matrix.stride() != (columns, 1) or matrix.data_ptr() % 32:
        return matrix.clone(memory_format=torch.contiguous_format)
    return matrix


def pack_bytes(weight: Weight, rows: int, columns: int) -> Packed:
    """8-bit codes as aten reads them, padded to `[rows, columns]`: two's complement integers, or the bits of fp8."""
    codes = weight.codes ^ 0x80 if weight.scheme.is_integer else weight.codes
    weight = weight.map(Tensor.contiguous)
    return Packed(padded(codes.view(torch.int8), rows, columns), weight.scales, weight.zeros, weight.order)


def unpack_bytes(packed: Packed, spec: Spec) -> Weight:
    assert packed.scales is not None
    codes = packed.codes[: spec.out_features, : spec.in_features].view(torch.uint8)
    codes = codes ^ 0x80 if spec.scheme.is_integer else codes.contiguous()
    return Weight(spec.scheme, codes, packed.scales, packed.zeros, packed.order)


def stored_order(x: Tensor, packed: Packed, spec: Spec) -> Tensor:
    """`x` as `[M, K]`, with its columns in the order of the weight's."""
    rows = x.reshape(-1, spec.in_features)
    return rows if packed.order is None else rows.index_select(1, packed.order)


def finish(product: Tensor, scales: Tensor | None, bias: Tensor | None, x: Tensor, spec: Spec) -> Tensor:
    """The layer's output for `x`, from a padded `product` that may still lack the `[N, 1]` scales of the rows."""
    if product.shape[1] != spec.out_features:
        product = product[:, : spec.out_features]
    if scales is not None:
        product = product.float().mul_(scales.view(-1))
    if bias is not None:
        product = product + bias
    return product.to(x.dtype).contiguous().view(*x.shape[:-1], spec.out_features)
