"""Linear layers with what comes before and after them, in as few launches as their weights and the rows allow."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from aoquant.core.spec import Spec
from aoquant.kernels.cuda.gemm.matmul import FusedInputs, pack_matrices
from aoquant.kernels.cuda.gemm.packing import TILE_N
from aoquant.kernels.cuda.marlin import Marlin
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual, add_rms_norm
from aoquant.kernels.cuda.norm.silu_and_mul import silu_and_mul
from aoquant.models.hooks import is_split
from aoquant.nn.tensor import QuantTensor


class Projection:
    """One to three layers that read the same input. Their weights stay where they are, and one launch reads them all.

    Where that cannot be (float weights, mixed schemes, a sum across ranks), the layers are called as they are.
    """

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._layers = layers
        weights: list[Any] = [layer.weight for layer in layers]
        self._widths = [weight.shape[0] for weight in weights]
        self._biases = [layer.bias for layer in layers]
        self._unbiased = all(bias is None for bias in self._biases)
        spec = None if any(map(is_split, layers)) else _stacked(weights)
        self._key = spec.key if spec else None
        if self._key:
            self._marlin, self._packed = weights[0].plan.kernel, weights[0].packed
            later = zip(weights[1:], self._biases[1:], accumulate(self._widths), strict=False)
            self._later = pack_matrices([(weight.packed, bias, first) for weight, bias, first in later])

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        y = self._fused(x)
        return [layer(x) for layer in self._layers] if y is None else self._apart(y)

    def after_norm(self, residual: Residual, norm: Norm) -> tuple[Residual, Sequence[Tensor]]:
        if not residual.pending and (y := self._fused(residual.base, norm)) is not None:
            return residual, self._apart(y)
        residual, x = add_rms_norm(residual, norm)
        return residual, self(x)

    def gated(self, x: Tensor) -> Tensor:
        """`silu(first(x)) * second(x)`"""
        y = self._fused(x, gated=True)
        return silu_and_mul(*self(x)) if y is None else y

    def gated_after_norm(self, residual: Residual, norm: Norm) -> tuple[Residual, Tensor]:
        if not residual.pending and (y := self._fused(residual.base, norm, gated=True)) is not None:
            return residual, y
        residual, x = add_rms_norm(residual, norm)
        return residual, self.gated(x)

    def onto(self, residual: Residual, x: Tensor, row_weights: Tensor | None = None) -> Residual:
        """The residual plus the one layer's output, each row of which is multiplied by its float32 weight."""
        y = self._fused(x, base=residual.base, row_weights=row_weights)
        return residual.plus(self(x)[0], row_weights) if y is None else residual._replace(base=y)

    def _apart(self, y: Tensor) -> Sequence[Tensor]:
        return y.split_with_sizes(self._widths, 1) if len(self._widths) > 1 else [y]

    def _fused(
        self,
        x: Tensor,
        norm: Norm | None = None,
        gated: bool = False,
        base: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> Tensor | None:
        """The result of one matmul that does all this, or None if there is none."""
        weighted = row_weights is not None
        if not self._key or ((gated or weighted) and not self._unbiased):
            return None
        matmul = self._marlin.fused(
            self._key,
            x.dtype,
            x.get_device(),
            len(x),
            merged=len(self._layers) > 1,
            norm_eps=norm and norm.eps,
            gated=gated,
            residual=base is not None,
            weighted=weighted,
            fp32_topk_weights=weighted,
        )
        if matmul is None:
            return None
        fused = FusedInputs(None, None, row_weights, norm.weight if norm else None, base, self._later)
        return matmul(x, self._packed, self._biases[0], fused)


def on_marlin(weight: Any) -> bool:
    return type(weight) is QuantTensor and isinstance(weight.plan.kernel, Marlin) and not weight.transposed


def _stacked(weights: list[Any]) -> Spec | None:
    """The spec of the weights one above the other, if their records are alike and no tile would hold rows of two."""
    if not all(map(on_marlin, weights)) or any(weight.out_features % TILE_N for weight in weights[:-1]):
        return None
    rows = sum(weight.out_features for weight in weights)
    first, *rest = (weight.spec.with_rows(rows) for weight in weights)
    if any(spec != first for spec in rest):
        return None
    return None if first.reordered and not all(weights[0].order.equal(each.order) for each in weights[1:]) else first
