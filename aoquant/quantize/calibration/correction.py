"""Error correction: a weight update that compensates for the quantization error of earlier layers.

Most of that error cannot be predicted from the layer's inputs. Plain least squares overfits it, and adds more error on
new text than it removes. So the fit is a ridge regression, whose strength is chosen on held-out sequences.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from aoquant.quantize.calibration import awq, gptq
from aoquant.quantize.calibration.methods import InputStats

_RIDGES = (1, 4, 16, 64)  # times GPTQ's damping
_FOLDS = 4  # one sequence in this many is held out
_OUTPUTS = 256  # on which the ridges are compared


@dataclass
class _Sums:
    stats: InputStats
    cross_term: Tensor  # [N, K]: `DᵀX`, for inputs `X` and errors `D`


class ErrorCorrection:
    """The statistics of a layer's inputs and of its errors against the float model, in train and held-out parts."""

    def __init__(self) -> None:
        self._sums: dict[bool, _Sums] = {}  # by whether they are held out
        self._rows = 0

    def add(self, inputs: Tensor, errors: Tensor, rows: int) -> None:
        """Add the `[tokens, features]` values of `rows` sequences. Each stays whole, as its tokens are correlated."""
        for held in (False, True):
            if not (chosen := [row for row in range(rows) if ((self._rows + row + 1) % _FOLDS == 0) == held]):
                continue
            x, d = (each.unflatten(0, (rows, -1))[chosen].flatten(0, 1) for each in (inputs, errors))
            if sums := self._sums.get(held):
                sums.stats.add(x)
                sums.cross_term.addmm_(d.T, x)
            else:
                self._sums[held] = _Sums(InputStats.of(x), d.T @ x)
        self._rows += rows

    def finish(self, matrix: Tensor | None = None) -> tuple[InputStats, Tensor | None, float]:
        """The input statistics and cross term of all sequences, and the ridge. The cross term is None if no fit helps.

        `matrix` is given if the errors are those of its inputs, and not of its outputs.
        """
        train, held = self._sums.pop(False), self._sums.pop(True, None)
        if held is None:
            return train.stats, train.cross_term, _RIDGES[-1]
        ridge = _best_ridge(train, held, matrix)
        return train.stats.merge(held.stats), train.cross_term.add_(held.cross_term) if ridge else None, ridge


def _best_ridge(train: _Sums, held: _Sums, matrix: Tensor | None) -> float:
    """The ridge whose fit to the train part removes most held-out error, or 0 if every one adds error."""
    train.stats.check()
    assert train.stats.hessian is not None and held.stats.hessian is not None
    train_cross, held_cross = (
        awq.sample_rows(each, _OUTPUTS) if matrix is None else awq.sample_rows(matrix, _OUTPUTS) @ each
        for each in (train.cross_term, held.cross_term)
    )
    hessians, tokens = train.stats.hessian.unsqueeze(0), train_cross.new_tensor([train.stats.tokens])
    units, gains = None, dict[float, float]()
    for ridge in _RIDGES:
        update = gptq.factorize(hessians, tokens, ridge).divide(train_cross.unsqueeze(0))[0]
        if units is None:  # each output counts alike, or a few outlier channels would decide for all
            units = (update * train_cross).sum(1).clamp(min=torch.finfo(update.dtype).tiny)
        gain = (((2 * held_cross - update @ held.stats.hessian) * update).sum(1) / units).mean().item()
        if gain < max(gains.values(), default=gain):
            break
        gains[ridge] = gain
    best = max(gains, key=gains.__getitem__)
    return best if gains[best] > 0 else 0
