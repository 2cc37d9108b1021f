"""`Weight`: a quantized matrix in a layout that belongs to no kernel and no file format."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme

FINEST_GROUP = 32  # the smallest group size that every fast kernel takes
TENSORS = ("codes", "scales", "zeros", "order", "row_scales")  # a `Weight`'s fields after its scheme


@dataclass(frozen=True, eq=False)
class Weight:
    """Codes with their scales and zero points. Leading axes are experts.

    The value at row n and stored column j is `(decode(codes[n, j]) - zeros[n, g]) * scales[n, g]`, where
    `g = j // group_size`. The last group may be short. `decode` is the element type's. Integer codes are unsigned,
    and a symmetric scheme's zero point is half their range. Float codes have no zero point. Scales may be negative.

    A scheme with a tensor scale has e4m3 numbers as its scales, in float16, and multiplies by `row_scales[n]` as well.
    That is the tensor scale repeated for each row, so that matrices which are joined keep their own.
    """

    scheme: Scheme
    codes: Tensor  # [..., N, K] uint8, one code per byte
    scales: Tensor  # [..., N, G] float16, bfloat16 or float32
    zeros: Tensor | None = None  # [..., N, G] uint8, unless the scheme is symmetric
    order: Tensor | None = None  # [..., K] int32, the act-order permutation: stored column j multiplies input order[j]
    row_scales: Tensor | None = None  # [..., N, 1] float32, if the scheme has a tensor scale

    def __post_init__(self) -> None:
        if self.codes.ndim < 2 or self.codes.dtype != torch.uint8:
            raise ValueError(f"codes must be uint8 [..., N, K], not {self.codes.dtype} {list(self.codes.shape)}")
        if (self.zeros is None) != self.scheme.symmetric:
            raise ValueError(f"{self.scheme} {'takes no' if self.scheme.symmetric else 'needs'} zero points")
        if (self.row_scales is not None) != (two_levels := self.scheme.has_tensor_scale):
            raise ValueError(f"{self.scheme} {'needs' if two_levels else 'takes no'} row scales")
        groups = (*self.codes.shape[:-1], -(-self.in_features // self.group_size))
        for name, shape, dtypes in (
            ("scales", groups, (torch.float16,) if two_levels else (torch.float16, torch.bfloat16, torch.float32)),
            ("row_scales", (*self.codes.shape[:-1], 1), (torch.float32,)),
            ("zeros", groups, (torch.uint8,)),
            ("order", (*self.codes.shape[:-2], self.in_features), (torch.int32,)),
        ):
            tensor = getattr(self, name)
            if tensor is not None and (tensor.shape != shape or tensor.dtype not in dtypes):
                raise ValueError(
                    f"{self.scheme} codes of shape {list(self.codes.shape)} need {name} of shape {list(shape)} in "
                    f"{' or '.join(map(str, dtypes))}, not {list(tensor.shape)} in {tensor.dtype}"
                )

    @property
    def out_features(self) -> int:
        return self.codes.shape[-2]

    @property
    def in_features(self) -> int:
        return self.codes.shape[-1]

    @property
    def group_size(self) -> int:
        return self.scheme.group_size or self.in_features

    def map(self, fn: Callable[[Tensor], Tensor]) -> Weight:
        """The weight with `fn` applied to each of its tensors."""
        others = (None if tensor is None else fn(tensor) for tensor in (self.zeros, self.order, self.row_scales))
        return Weight(self.scheme, fn(self.codes), fn(self.scales), *others)

    def to(self, device: torch.device | str) -> Weight:
        return self.map(lambda tensor: tensor.to(device))

    def expert(self, index: int) -> Weight:
        return self.map(lambda tensor: tensor[index])

    def rows(self, index: slice | Tensor) -> Weight:
        """The weight of some of the output channels."""
        zeros, row_scales = (None if each is None else each[..., index, :] for each in (self.zeros, self.row_scales))
        return Weight(self.scheme, self.codes[..., index, :], self.scales[..., index, :], zeros, self.order, row_scales)

    def columns(self, index: slice | Tensor) -> Weight:
        """The part of a matrix that multiplies some of the inputs, in their given order, with no value changed.

        A group that is cut becomes smaller groups with its scale. Where those would be too small for a kernel, as when
        an act-order weight is cut by input, they are padded with zeros: the result then has more inputs than were
        asked for. The extra ones come last, and must be given zeros, since iq4 has only a value near zero.
        """
        if self.codes.ndim != 2:
            raise ValueError("each expert may have its own column order, so cut them one at a time")
        stored = (
            torch.arange(self.in_features, device=self.codes.device) if self.order is None else self.order.argsort()
        )
        stored, order = stored[index].sort()
        if not len(stored):
            raise ValueError(f"none of the {self.in_features} columns was chosen")
        groups, counts = (stored // self.group_size).unique_consecutive(return_counts=True)
        size = math.gcd(self.group_size, *counts[:-1].tolist())
        if size % math.gcd(self.group_size, FINEST_GROUP):
            return self._padded_columns(stored, order, groups, counts)
        source = stored[::size] // self.group_size
        return Weight(
            replace(self.scheme, group_size=size) if self.scheme.group_size else self.scheme,
            self.codes[:, stored],
            self.scales[:, source],
            None if self.zeros is None else self.zeros[:, source],
            None if (order.diff() > 0).all() else order.int(),
            self.row_scales,
        )

    def _padded_columns(self, stored: Tensor, order: Tensor, groups: Tensor, counts: Tensor) -> Weight:
        def bits(size: int) -> int:
            return int((-(-counts // size)).sum()) * (size * self.scheme.bits + 8 * self.scales.itemsize + 8)

        size = min((FINEST_GROUP << doublings for doublings in range(3)), key=bits)
        pieces = -(-counts // size)
        source, padding = groups.repeat_interleave(pieces), pieces * size - counts
        positions = torch.arange(len(stored), device=stored.device) + (padding.cumsum(0) - padding).repeat_interleave(
            counts
        )
        neutral = self.zeros
        if neutral is None:
            neutral = self.scheme.element_type.encode(torch.zeros_like(self.scales, dtype=torch.float32))
        codes = neutral[:, source].repeat_interleave(size, 1)
        codes[:, positions] = self.codes[:, stored]
        inputs = order.new_full(codes.shape[1:], -1).index_copy_(0, positions, order)
        inputs[inputs < 0] = torch.arange(len(stored), len(inputs), device=inputs.device)
        zeros = None if self.zeros is None else self.zeros[:, source]
        scheme = replace(self.scheme, group_size=size)
        return Weight(scheme, codes, self.scales[:, source], zeros, inputs.int(), self.row_scales)

    def regroup(self, group_size: int) -> Weight:
        """The same values with a smaller group size, which repeats the scales."""
        if self.group_size < self.in_features and self.group_size % group_size:
            raise ValueError(f"groups of {self.group_size} cannot be cut into groups of {group_size}")
        source = torch.arange(0, self.in_features, group_size, device=self.codes.device) // self.group_size
        scheme = replace(self.scheme, group_size=group_size, per_tensor=False)
        zeros = None if self.zeros is None else self.zeros[..., source]
        return replace(self, scheme=scheme, scales=self.scales[..., source], zeros=zeros)

    def zero_points(self) -> Tensor:
        """The zero points, also where a symmetric scheme only implies them. Those of float codes are 0."""
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, self.scheme.element_type.midpoint, dtype=torch.uint8)

    def full_scales(self) -> Tensor:
        """Each group's scale in float32, with the tensor scale in it."""
        return self.scales.float() if self.row_scales is None else self.scales * self.row_scales

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The float matrix, with its columns in input order, rounded once to `dtype`."""
        exact = torch.promote_types(dtype, torch.float32)
        codes = torch.nn.functional.pad(self.codes, (0, -self.in_features % self.group_size))
        values = self.scheme.element_type.decode(codes, exact).unflatten(-1, (-1, self.group_size))
        if self.scheme.is_integer:
            values -= self.zero_points().unsqueeze(-1)
        values *= self.scales.unsqueeze(-1)
        if self.row_scales is not None:
            values *= self.row_scales.unsqueeze(-1)
        values = values.flatten(-2)[..., : self.in_features].to(dtype)
        if self.order is None:
            return values.contiguous()
        return values.new_empty(values.shape).scatter_(-1, self.order.long().unsqueeze(-2).expand_as(values), values)

    def same_as(self, other: Weight) -> bool:
        """Whether both hold the same codes, scales, zero points and column order."""
        pairs = [(getattr(self, name), getattr(other, name)) for name in TENSORS]
        return self.scheme == other.scheme and all(_equal(mine, theirs) for mine, theirs in pairs)

    @staticmethod
    def join(parts: Sequence[Weight]) -> Weight:
        """One weight with the output rows of all the parts, such as gate and up."""
        if not all(_equal(part.order, parts[0].order) for part in parts):
            raise ValueError("weights with different column orders cannot be joined")
        return _combine(parts, lambda tensors: torch.cat(tensors, -2), parts[0].order)

    @staticmethod
    def stack(experts: Sequence[Weight]) -> Weight:
        """The experts' weights, stacked along a new leading axis."""
        order = None
        if any(expert.order is not None for expert in experts):
            plain = torch.arange(experts[0].in_features, dtype=torch.int32, device=experts[0].codes.device)
            order = torch.stack([plain if expert.order is None else expert.order for expert in experts])
        return _combine(experts, torch.stack, order)


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b.to(a.device))


def _combine(parts: Sequence[Weight], concatenate: Callable[[list[Tensor]], Tensor], order: Tensor | None) -> Weight:
    if len(schemes := {str(part.scheme) for part in parts}) > 1:
        raise ValueError(f"weights of different schemes cannot be combined: {', '.join(sorted(schemes))}")
    zeros = [part.zeros for part in parts if part.zeros is not None]
    codes, scales = concatenate([part.codes for part in parts]), concatenate([part.scales for part in parts])
    rows = [part.row_scales for part in parts if part.row_scales is not None]
    row_scales = concatenate(rows) if rows else None
    return Weight(parts[0].scheme, codes, scales, concatenate(zeros) if zeros else None, order, row_scales)
