"""Moving a matrix so that its outputs make up for the errors of earlier layers, as far as that holds on other text.

Most of those errors cannot be told from the layer's inputs. A plain least-squares fit learns them by heart, and adds
more error on new text than it takes out. So the fit is a ridge regression, whose strength is chosen on held-out rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from aoquant.quantize.calibration import awq, gptq
from aoquant.quantize.calibration.methods import Moments

_RIDGES = (1, 4, 16, 64)  # times GPTQ's damping
_ONE_IN = 4  # rows of tokens is held out
_OUTPUTS = 256  # on which the ridges are compared


@dataclass
class _Sums:
    seen: Moments
    shortfall: Tensor  # [N, K]: `DᵀX`, for inputs `X` and gaps `D`


class Comparison:
    """A layer's inputs, and the gaps between the float model's values and the present ones."""

    def __init__(self) -> None:
        self._sums: dict[bool, _Sums] = {}  # by whether they are held out
        self._rows = 0

    def add(self, inputs: Tensor, gaps: Tensor, rows: int) -> None:
        """Take the `[tokens, width]` values of so many rows. A row stays whole, since its tokens are alike."""
        for held in (False, True):
            if not (chosen := [row for row in range(rows) if ((self._rows + row + 1) % _ONE_IN == 0) == held]):
                continue
            x, d = (each.unflatten(0, (rows, -1))[chosen].flatten(0, 1) for each in (inputs, gaps))
            if sums := self._sums.get(held):
                sums.seen.add(x)
                sums.shortfall.addmm_(d.T, x)
            else:
                self._sums[held] = _Sums(Moments.of(x), d.T @ x)
        self._rows += rows

    def finish(self, matrix: Tensor | None = None) -> tuple[Moments, Tensor | None, float]:
        """The moments and shortfall of all rows, and the ridge. There is no shortfall if no fit helps.

        `matrix` is given if the gaps are those of its inputs, and not of its outputs.
        """
        kept, held = self._sums.pop(False), self._sums.pop(True, None)
        if held is None:
            return kept.seen, kept.shortfall, _RIDGES[-1]
        ridge = _best_ridge(kept, held, matrix)
        return kept.seen.merge(held.seen), kept.shortfall.add_(held.shortfall) if ridge else None, ridge


def _best_ridge(kept: _Sums, held: _Sums, matrix: Tensor | None) -> float:
    """The one whose fit to the kept rows takes most error out of the held rows, or 0 if each adds to it."""
    kept.seen.check()
    assert kept.seen.hessian is not None and held.seen.hessian is not None
    taught, asked = (
        awq.sample(sums.shortfall, _OUTPUTS) if matrix is None else awq.sample(matrix, _OUTPUTS) @ sums.shortfall
        for sums in (kept, held)
    )
    hessians, tokens = kept.seen.hessian.unsqueeze(0), taught.new_tensor([kept.seen.tokens])
    units, gains = None, dict[float, float]()
    for ridge in _RIDGES:
        move = gptq.factorize(hessians, tokens, ridge).divide(taught.unsqueeze(0))[0]
        if units is None:  # each output counts alike, or a few huge channels would choose for all
            units = (move * taught).sum(1).clamp(min=torch.finfo(move.dtype).tiny)
        gain = (((2 * asked - move @ held.seen.hessian) * move).sum(1) / units).mean().item()
        if gain < max(gains.values(), default=gain):
            break
        gains[ridge] = gain
    best = max(gains, key=gains.__getitem__)
    return best if gains[best] > 0 else 0
