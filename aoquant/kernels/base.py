"""The `Kernel` interface, with plain-torch defaults for what a backend has no faster way to do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.core.elements import ELEMENTS
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight


class Packed(NamedTuple):
    """A weight's tensors in one kernel's own layout. Stacked experts add a leading axis to each."""

    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None

    def expert(self, index: int) -> Packed:
        return Packed._make(None if tensor is None else tensor[index] for tensor in self)

    def rows(self, ids: Tensor) -> Packed:
        """Some rows, where the layout stores one row after another."""
        codes, scales, zeros = (None if tensor is None else tensor[ids] for tensor in self[:3])
        return Packed._make([codes, scales, zeros, self.order])


def pack_row_major(weight: Weight) -> Packed:
    """The plainest layout, at the scheme's own size: a `Weight`'s tensors, with 4-bit codes two to a byte.

    e4m3 scales are bytes. Such a weight has no zero points, and its row scales take their place.
    """
    weight = weight.map(Tensor.contiguous)
    codes = weight.codes
    if weight.scheme.bits == 4:
        codes = torch.nn.functional.pad(codes, (0, weight.in_features % 2))
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    if weight.scheme.has_tensor_scale:
        return Packed(codes, ELEMENTS["fp8"].encode(weight.scales), weight.row_scales, weight.order)
    return Packed(codes, weight.scales, weight.zeros, weight.order)


def unpack_row_major(packed: Packed, spec: Spec) -> Weight:
    assert packed.scales is not None
    codes = packed.codes
    if spec.scheme.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[:, : spec.in_features]
    if spec.scheme.has_tensor_scale:
        scales = ELEMENTS["fp8"].decode(packed.scales, spec.scale_dtype)
        return Weight(spec.scheme, codes, scales, None, packed.order, packed.zeros)
    return Weight(spec.scheme, codes, packed.scales, packed.zeros, packed.order)


def why_not_element(spec: Spec, elements: Collection[str]) -> str | None:
    return None if spec.scheme.element in elements else f"it takes {', '.join(elements)} weights, not {spec.scheme}"


class Kernel(ABC):
    """One backend. `pack`, `unpack`, `dequantize` and `linear` take a single matrix."""

    name: str
    device_types: tuple[str, ...] | None = None  # where it is a candidate; None is everywhere

    @abstractmethod
    def why_not(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        """None if the kernel can run this weight with activations of `dtype`, or else the reason."""

    def caveat(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> str | None:
        """How the kernel departs from the scheme when it does run it, for the report."""
        return None

    @abstractmethod
    def pack(self, weight: Weight) -> Packed:
        """Contiguous tensors on the weight's device, whose shapes depend on its `Spec` alone."""

    @abstractmethod
    def unpack(self, packed: Packed, spec: Spec) -> Weight:
        """Exactly the weight that was packed."""

    @abstractmethod
    def linear(self, x: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias` as a new contiguous tensor, for `x` of shape `[..., K]` with any strides."""

    def bind_linear(self, packed: Packed, spec: Spec, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """`linear` for one layer and `[M, K]` inputs, with whatever does not depend on the input worked out once."""
        return partial(self.linear, packed=packed, spec=spec, bias=bias)

    def rows(self, packed: Packed, spec: Spec, ids: Tensor) -> Weight:
        """The rows that a vector of valid ids names, without touching the others or waiting for the device.

        This one is for layouts that store one row after another.
        """
        return self.unpack(packed.rows(ids), spec.with_rows(len(ids)))

    def dequantize(self, packed: Packed, spec: Spec, dtype: torch.dtype) -> Tensor:
        return self.unpack(packed, spec).dequantize(dtype)

    def written(self, packed: Packed) -> None:  # noqa: B027
        """Called after the packed tensors were filled or overwritten, before they are next used."""

    def experts(self, x: Tensor, ids: Tensor, packed: Packed, spec: Spec, bias: Tensor | None) -> Tensor:
        """Each token times each of its experts, as `[T, top_k, N]`.

        `ids` is `[T, top_k]`; `x` is `[T, K]`, or `[T, top_k, K]` with a row for each choice; `bias` is `[E, N]`.
        An id that names no expert gives a row of zeros.
        """
        flat = ids.flatten()
        rows = x.flatten(0, -2)
        choices_per_row = ids.shape[1] if x.ndim == 2 else 1
        out = x.new_zeros(len(flat), spec.out_features)
        for expert in flat.unique().tolist():
            if 0 <= expert < len(packed.codes):
                slots = (flat == expert).nonzero().squeeze(1)
                own_bias = None if bias is None else bias[expert]
                out[slots] = self.linear(rows[slots // choices_per_row], packed.expert(expert), spec, own_bias)
        return out.view(*ids.shape, spec.out_features)

    def swiglu_experts(
        self, x: Tensor, ids: Tensor, topk_weights: Tensor, gate_up: tuple[Packed, Spec], down: tuple[Packed, Spec]
    ) -> Tensor:
        """The usual MoE block, `sum(topk_weights * down(silu(gate(x)) * up(x)))`, from `[T, K]` to `[T, N]`.

        `gate_up` holds the gate's rows and then the up projection's. `topk_weights` is `[T, top_k]` floats.
        """
        gate, up = self.experts(x, ids, *gate_up, None).chunk(2, -1)
        out = self.experts(torch.nn.functional.silu(gate) * up, ids, *down, None)
        return (out.float() * topk_weights.unsqueeze(-1)).sum(1).to(x.dtype)
