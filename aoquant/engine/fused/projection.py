"""Linear layers with what comes before and after them, in as few launches as their weights and the rows allow."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from aoquant.core.spec import Spec
from aoquant.kernels.cuda.gemm.matmul import FusedInputs, Matmul, pack_matrices
from aoquant.kernels.cuda.gemm.packing import TILE_N
from aoquant.kernels.cuda.gemm.problem import AHEAD, MAX_MATRICES
from aoquant.kernels.cuda.marlin import Marlin
from aoquant.kernels.cuda.norm.act_and_mul import act_and_mul
from aoquant.kernels.cuda.norm.activation import Activation
from aoquant.kernels.cuda.norm.rms_norm import Norm, NormForm, Residual, add_rms_norm
from aoquant.models.hooks import is_split
from aoquant.nn.tensor import QuantTensor


class Projection:
    """One to four layers that read the same input. Their weights stay where they are, and one launch reads them all.

    Where that cannot be (float weights, mixed schemes, a sum across ranks), the layers are called as they are.
    `hidden_size` is the model's, which is needed only where it is not the shorter side of the stacked weights.
    """

    def __init__(self, layers: Sequence[nn.Linear], hidden_size: int = 0) -> None:
        self._layers, self._hidden_size = layers, hidden_size
        weights: list[Any] = [layer.weight for layer in layers]
        self._widths = [weight.shape[0] for weight in weights]
        self._biases = [layer.bias for layer in layers]
        self._biased = any(bias is not None for bias in self._biases)
        spec = None if any(map(is_split, layers)) or len(layers) > MAX_MATRICES else _stacked(weights)
        self._key = spec.key if spec else None
        self.ahead = b""  # what its spread GEMM asks L2 for, from a later projection's `first_records`
        if self._key:
            self._marlin, self._packed = weights[0].plan.kernel, weights[0].packed
            later = zip(weights[1:], self._biases[1:], accumulate(self._widths), strict=False)
            self._later = pack_matrices([(weight.packed, bias, first) for weight, bias, first in later])

    def first_records(self, total_bytes: int) -> bytes:
        """The `AHEAD` with which an earlier launch fetches about this much of what `gated` reads first."""
        if not self._key or sum(self._widths) % (2 * TILE_N):
            return b""
        weights: list[Any] = [layer.weight for layer in self._layers]
        halves = [each.packed.codes for each in weights] if len(weights) == 2 else self._packed.codes.chunk(2)
        tiles, k_tiles, record_bytes = halves[0].shape
        head_bytes = min(k_tiles, total_bytes // (2 * tiles * record_bytes)) * record_bytes
        return AHEAD.pack(codes=halves, tiles=tiles, tile_bytes=k_tiles * record_bytes, head_bytes=head_bytes)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        matmul = self._matmul(x)
        return self._apart(self._run(matmul, x)) if matmul else [layer(x) for layer in self._layers]

    def after_norm(self, residual: Residual, norm: Norm | None) -> tuple[Residual, Sequence[Tensor]]:
        """The residual with its pending terms added, and the outputs for its norm or, without one, for its values."""
        if (norm or residual.pending) and (matmul := self._matmul(residual.base, norm=NormForm.of(residual, norm))):
            total, pending = residual.pack(norm)
            return total, self._apart(self._run(matmul, residual.base, pending=pending))
        residual, x = add_rms_norm(residual, norm)
        return residual, self(x)

    def gated(self, x: Tensor, activation: Activation = Activation.SILU) -> Tensor:
        """`activation(first(x), second(x))`, or that of the two halves of one layer's output."""
        if matmul := self._gated_matmul(x, activation):
            return self._run(matmul, x)
        outputs = self(x)
        return act_and_mul(activation, *(outputs[0].chunk(2, 1) if len(outputs) == 1 else outputs))

    def gated_after_norm(
        self, residual: Residual, norm: Norm, activation: Activation = Activation.SILU
    ) -> tuple[Residual, Tensor]:
        if matmul := self._gated_matmul(residual.base, activation, norm=NormForm.of(residual, norm)):
            total, pending = residual.pack(norm)
            return total, self._run(matmul, residual.base, pending=pending)
        residual, x = add_rms_norm(residual, norm)
        return residual, self.gated(x, activation)

    def onto(self, residual: Residual, x: Tensor, row_weights: Tensor | None = None) -> Residual:
        """The residual with the one layer's output as a term, each row of which is multiplied by its float32 weight."""
        weighted = row_weights is not None
        if residual.takes_sums and not (weighted and self._biased):
            fused = {"residual": True, "scale": residual.scale, "weighted": weighted, "fp32_topk_weights": weighted}
            if matmul := self._matmul(x, **fused):
                return residual._replace(base=self._run(matmul, x, residual=residual.base, topk_weights=row_weights))
        return residual.plus(self(x)[0].contiguous(), row_weights)

    def _apart(self, y: Tensor) -> Sequence[Tensor]:
        return y.split_with_sizes(self._widths, 1) if len(self._widths) > 1 else [y]

    def _gated_matmul(self, x: Tensor, activation: Activation, **fused: Any) -> Matmul | None:
        if sum(self._widths) % (2 * TILE_N):  # a tile would hold rows of both halves
            return None
        return self._matmul(x, gated=True, activation=activation, biased=self._biased, **fused)

    def _matmul(self, x: Tensor, **fused: Any) -> Matmul | None:
        """The one matmul with these fields of `Problem`, or None if there is none."""
        if not self._key:
            return None
        own = {"merged": len(self._layers) > 1, "model_hidden_size": self._hidden_size}
        return self._marlin.fused(self._key, x.dtype, x.get_device(), len(x), **own, **fused)

    def _run(self, matmul: Matmul, x: Tensor, **fused: Any) -> Tensor:
        inputs = FusedInputs(more_matrices=self._later, ahead=self.ahead, **fused)
        return matmul(x, self._packed, self._biases[0], inputs)


def on_marlin(weight: Any, transposed: bool = False) -> bool:
    return type(weight) is QuantTensor and isinstance(weight.plan.kernel, Marlin) and weight.transposed == transposed


def _stacked(weights: list[Any]) -> Spec | None:
    """The spec of the weights one above the other, if their records are alike and no tile would hold rows of two."""
    if not all(map(on_marlin, weights)) or any(weight.out_features % TILE_N for weight in weights[:-1]):
        return None
    rows = sum(weight.out_features for weight in weights)
    first, *rest = (weight.spec.with_rows(rows) for weight in weights)
    if any(spec != first for spec in rest):
        return None
    return None if first.reordered and not all(weights[0].order.equal(each.order) for each in weights[1:]) else first
