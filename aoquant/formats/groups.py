"""Scale granularity and `g_idx`: per-tensor, per-channel, group and block scales, to and from those of `Weight`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from aoquant.core.weight import Weight
from aoquant.formats.module_tensors import FLOATS, ModuleTensors

SMALLEST_GROUP = 32  # engines' kernels take multiples of this
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def count(in_features: int, group_size: int | None) -> int:
    return -(-in_features // (group_size or in_features))


def describe(shape: Sequence[int], bits: int, group_size: int | None) -> str:
    groups = f"groups of {group_size}" if group_size else "one group per row"
    return f"a {list(shape)} weight of {bits} bits in {groups}"


def common_size(pairs: Iterable[tuple[int, int | None]]) -> int:
    """The largest group size that fits every pair of a weight's in_features and own group size."""
    return math.gcd(*(math.gcd(k, size) if size and size < k else k for k, size in pairs))


def read_scales(stored: ModuleTensors, suffix: str, shape: Sequence[int], layout: str) -> Tensor:
    """Float scales as they are, and E8M0 scales, 2 ** (byte - 127), as bfloat16, which holds them all."""
    if stored.peek(suffix).dtype not in EXPONENTS:
        return stored.take(suffix, shape, FLOATS, layout)
    exponents = stored.take(suffix, shape, EXPONENTS, layout).view(torch.uint8)
    if exponents.max() == 0xFF:
        raise stored.error(suffix, "holds the exponent 255, which is NaN. The checkpoint is damaged.")
    return (exponents.to(torch.int16) << 7).clamp_(min=0x40).view(torch.bfloat16)  # 2 ** -127 is subnormal


def channelwise_shape(tensor: Tensor, shape: Sequence[int], per_tensor: bool) -> tuple[int, ...]:
    """The expected shape of per-channel or per-tensor scales. Tools differ in which axes of length 1 they keep."""
    full = (*shape[:-2], 1 if per_tensor else shape[-2], 1)
    return tuple(tensor.shape) if [n for n in tensor.shape if n != 1] == [n for n in full if n != 1] else full


def repeat_rows(values: Tensor, block_rows: int, out_features: int) -> Tensor:
    """Block-wise values expanded to `[..., N, G]`, each repeated for `block_rows` rows."""
    if block_rows == 1:
        return values
    return values.index_select(-2, torch.arange(out_features, device=values.device) // block_rows)


def apply_g_idx(stored: ModuleTensors, suffix: str, weight: Weight) -> Weight:
    """The weight, whose codes are in input order, with its columns sorted by the group that each belongs to."""
    shape = (*weight.codes.shape[:-2], weight.in_features)
    g_idx = stored.take(suffix, shape, (torch.int32, torch.int64), f"a weight with {weight.in_features} inputs")
    plain = (torch.arange(weight.in_features, device=g_idx.device) // weight.group_size).expand(shape)
    if (g_idx == plain).all():
        return weight
    groups, order = g_idx.sort(stable=True)
    if (groups != plain).any():
        raise stored.error(
            suffix,
            f"does not put {weight.group_size} inputs in each of {weight.scales.shape[-1]} groups. "
            "The tensor is damaged, or the config's group_size is wrong.",
        )
    codes = weight.codes.gather(-1, order.unsqueeze(-2).expand_as(weight.codes))
    return replace(weight, codes=codes, order=order.int())


def split_g_idx(weight: Weight) -> tuple[Tensor, Tensor]:
    """A matrix's codes in input order, and its `g_idx`."""
    if weight.order is None:
        return weight.codes, (torch.arange(weight.in_features, device=weight.codes.device) // weight.group_size).int()
    inverse = weight.order.argsort()
    return weight.codes.gather(-1, inverse.expand_as(weight.codes)), (inverse // weight.group_size).int()


def unsigned(stored: ModuleTensors, suffix: str, signed: Tensor, num_bits: int) -> Tensor:
    """Two's complement integers as a `Weight`'s codes."""
    codes = signed.view(torch.uint8) + (1 << num_bits - 1)
    if num_bits < 8 and codes.max() >> num_bits:
        raise stored.error(suffix, f"holds values that do not fit the {num_bits} bits that the config gives it")
    return codes
