"""Linear layers with what comes before and after them, in as few launches as their weights and the rows allow."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from aoquant.engine import anatomy
from aoquant.kernels.base import Spec
from aoquant.kernels.marlin import Marlin
from aoquant.kernels.marlin.multiply import Routing, address_of
from aoquant.kernels.marlin.packing import TILE
from aoquant.kernels.marlin.stream import Norm, Stream, StreamKernels
from aoquant.tensor import QuantTensor

_NO_MATRIX = 0, 0, 0, 2**31


class Projection:
    """One to three layers that read the same input. Their weights stay where they are, and one launch reads them all.

    Where that cannot be (float weights, mixed schemes, a sum across ranks), the layers are called as they are.
    """

    def __init__(self, layers: Sequence[nn.Linear], kernels: StreamKernels) -> None:
        self._layers, self._kernels = layers, kernels
        weights: list[Any] = [layer.weight for layer in layers]
        self._widths = [weight.shape[0] for weight in weights]
        self._biases = [layer.bias for layer in layers]
        self._unbiased = all(bias is None for bias in self._biases)
        spec = None if any(map(anatomy.is_split, layers)) else _stacked(weights)
        self._key = spec.key if spec else None
        # A launch reads the first matrix's column order alone, so these pairs must stay equal.
        self.same_orders = [(weights[0].order, each.order) for each in weights[1:] if spec and spec.reordered]
        if self._key:
            self._marlin, self._packed = weights[0].plan.kernel, weights[0].packed
            later = zip(weights[1:], self._biases[1:], accumulate(self._widths), strict=False)
            matrices = [(*map(address_of, (w.codes, w.scales, bias)), first // TILE) for w, bias, first in later]
            self._later = tuple(word for matrix in [*matrices, _NO_MATRIX, _NO_MATRIX][:2] for word in matrix)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        y = self._fused(x)
        return [layer(x) for layer in self._layers] if y is None else self._apart(y)

    def after_norm(self, stream: Stream, norm: Norm) -> tuple[Stream, Sequence[Tensor]]:
        if not stream.terms and (y := self._fused(stream.base, norm)) is not None:
            return stream, self._apart(y)
        stream, x = self._kernels.norm(stream, norm)
        return stream, self(x)

    def gated(self, x: Tensor) -> Tensor:
        """`silu(first(x)) * second(x)`"""
        y = self._fused(x, gated=True)
        return self._kernels.gate(*self(x)) if y is None else y

    def gated_after_norm(self, stream: Stream, norm: Norm) -> tuple[Stream, Tensor]:
        if not stream.terms and (y := self._fused(stream.base, norm, gated=True)) is not None:
            return stream, y
        stream, x = self._kernels.norm(stream, norm)
        return stream, self.gated(x)

    def onto(self, stream: Stream, x: Tensor, shares: Tensor | None = None) -> Stream:
        """The stream plus the one layer's output, each row of which is multiplied by its float32 share."""
        y = self._fused(x, residual=stream.base, shares=shares)
        return stream.plus(self(x)[0], shares) if y is None else stream._replace(base=y)

    def _apart(self, y: Tensor) -> Sequence[Tensor]:
        return y.split_with_sizes(self._widths, 1) if len(self._widths) > 1 else [y]

    def _fused(
        self,
        x: Tensor,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
        shares: Tensor | None = None,
    ) -> Tensor | None:
        """The result of one product that does all this, or None if there is no such product."""
        weighted = shares is not None
        if not self._key or ((gated or weighted) and not self._unbiased):
            return None
        multiply = self._marlin.fused(
            self._key,
            x.dtype,
            x.get_device(),
            len(x),
            merged=len(self._layers) > 1,
            epsilon=norm and norm.epsilon,
            gated=gated,
            residual=residual is not None,
            weighted=weighted,
            float_shares=weighted,
        )
        if multiply is None:
            return None
        fused = address_of(norm.weight if norm else None), address_of(residual), *self._later
        return multiply(x, self._packed, self._biases[0], Routing(shares=address_of(shares)), fused)


def on_marlin(weight: Any) -> bool:
    return type(weight) is QuantTensor and isinstance(weight.plan.kernel, Marlin) and not weight.transposed


def _stacked(weights: list[Any]) -> Spec | None:
    """The spec of the weights one above the other, if their records are alike and no tile would hold rows of two."""
    if not all(map(on_marlin, weights)) or any(weight.out_features % TILE for weight in weights[:-1]):
        return None
    rows = sum(weight.out_features for weight in weights)
    first, *rest = (weight.spec.with_rows(rows) for weight in weights)
    if any(spec != first for spec in rest):
        return None
    return None if first.reordered and not all(weights[0].order.equal(each.order) for each in weights[1:]) else first
