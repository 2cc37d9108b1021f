"""What the kernels that call aten's matmuls share: shaping operands on the way in, and results on the way out."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from aoquant.kernels.base import Packed, Spec
from aoquant.weight import Weight


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def has_row_scales(spec: Spec) -> bool:
    return (spec.scheme.group_size or spec.in_features) >= spec.in_features


def weight_only(spec: Spec) -> Spec:
    return replace(spec, scheme=replace(spec.scheme, activation=None))


def padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """`matrix`, contiguous and filled out with zeros, at an address that suits aligned vector loads."""
    if matrix.shape != (rows, columns):
        whole = matrix.new_zeros(rows, columns)
        whole[: matrix.shape[0], : matrix.shape[1]] = matrix
        return whole
    if not matrix.is_contiguous() or matrix.data_ptr() % 32:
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
