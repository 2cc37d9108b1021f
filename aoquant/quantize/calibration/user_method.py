"""A user's function as a method: the `Matrix` that it is given, and the checks of what it returns.

The function returns float values and the `MatrixGrid` that they lie on. It never sees codes, zero points or the
formats of scales, so one function serves every scheme, and whatever passes the checks can be packed and saved.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.quantize.calibration import grid, method_name
from aoquant.quantize.calibration.methods import InputStats

_TOLERANCE = 4 * torch.finfo(torch.float32).eps  # relative: a level times a scale may be rounded in another order


class MatrixGrid:
    """The values that each weight of a matrix can take, once its group's scale and zero point are fixed."""

    def __init__(self, stack: grid.Grid, shape: torch.Size) -> None:
        self._stack, self._shape = stack, shape

    @property
    def scales(self) -> Tensor:
        """A copy of the scales, `[N, groups]`."""
        return self._stack.scales[0].clone()

    def round(self, values: Tensor, columns: int | slice | Tensor = slice(None)) -> Tensor:
        """The grid's nearest values. `values` stands for `weight[:, columns]`, and has its shape."""
        device = self._stack.scales.device
        chosen = torch.arange(self._shape[1], device=device)[columns]
        _require_shape("the values to round", values, (self._shape[0], *chosen.shape))
        scales, qmin, qmax = (each[0].T.reshape(values.shape) for each in self._stack.for_columns(chosen.view(1, -1)))
        return self._stack.round_(values.detach().to(scales) / scales, qmin, qmax).mul_(scales)

    def _encode(self, values: Tensor) -> Weight:
        return self._stack.weight(self._stack.nearest(values.unsqueeze(0))).expert(0)


@dataclass(frozen=True, eq=False)
class Matrix:
    """One matrix to quantize, and the statistics of its inputs `X`. The tensors are float32, and are copies."""

    name: str  # of the parameter
    expert: int | None  # its index in a stack of experts
    scheme: str  # the config string
    group_size: int  # consecutive columns that share a scale
    tokens: int  # the rows of `X`
    weight: Tensor = field(repr=False)  # [N, K], outputs by inputs
    hessian: Tensor = field(repr=False)  # [K, K]: `XᵀX / tokens`
    abs_mean: Tensor = field(repr=False)  # [K]: the mean of `|X|`
    _scheme: Scheme = field(repr=False)

    def grid(self, values: Tensor | None = None) -> MatrixGrid:
        """The grid that plain rounding would choose for `values`, or for the weight. Smaller values clip it."""
        values = self.weight if values is None else values
        values = _finite_matrix("the values for a grid", values, self.weight.shape, self.weight.device)
        return MatrixGrid(grid.min_max(values.unsqueeze(0), self._scheme), values.shape)


@dataclass(frozen=True)
class UserMethod:
    """A user's function, at work inside the module that `prefix` names."""

    function: Callable[[Matrix], Any]
    prefix: str = ""

    def quantize(
        self, name: str, weight: Tensor, scheme: Scheme, stats: InputStats, expert: int | None = None
    ) -> Weight:
        """Call the function on one `[N, K]` matrix, and encode its answer exactly."""
        stats.check()
        assert stats.hessian is not None
        matrix = Matrix(
            name=self.prefix + name,
            expert=expert,
            scheme=str(scheme),
            group_size=scheme.group_size or weight.shape[1],
            tokens=stats.tokens,
            weight=weight.detach().clone(memory_format=torch.contiguous_format),
            hessian=stats.hessian / stats.tokens,
            abs_mean=stats.abs_sums / stats.tokens,
            _scheme=scheme,
        )
        where = matrix.name if expert is None else f"expert {expert} of {matrix.name}"
        failed = f"method {method_name(self.function)} failed on {where}"
        try:
            with torch.enable_grad():  # for a method that learns its rounding
                answer = self.function(matrix)
        except Exception as error:
            raise ValueError(f"{failed} with {type(error).__name__}: {str(error).rstrip('.')}") from error
        try:
            return _checked(answer, weight, scheme)
        except ValueError as error:
            raise ValueError(f"{failed}: {error}") from None


def within(method: str | UserMethod, path: str) -> str | UserMethod:
    """The method for a submodule. A user's function is told each matrix's full name."""
    return method if isinstance(method, str) else replace(method, prefix=f"{method.prefix}{path}.")


def _checked(answer: object, weight: Tensor, scheme: Scheme) -> Weight:
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], MatrixGrid)):
        parts = answer if isinstance(answer, tuple) else (answer,)
        raise ValueError(
            f"it returned ({', '.join(type(part).__name__ for part in parts[:4])}), and must return (values, grid). "
            "Take grid = matrix.grid(), and return grid.round(values), grid"
        )
    values, chosen = _finite_matrix("the values that it returned", answer[0], weight.shape, weight.device), answer[1]
    if chosen._shape != weight.shape or chosen._stack.scheme != scheme:
        raise ValueError("the grid that it returned is for another shape or scheme. Make one with matrix.grid()")
    encoded = chosen._encode(values)
    stored = encoded.dequantize()
    if (off := ~torch.isclose(values, stored, rtol=_TOLERANCE, atol=0)).any():
        row, column = divmod(int(off.flatten().byte().argmax()), off.shape[1])
        raise ValueError(
            f"{int(off.sum()):,} of the {off.numel():,} values that it returned are off the grid. The one at "
            f"[{row}, {column}] is {values[row, column]:.8g}, and the grid's nearest is {stored[row, column]:.8g}. "
            "Return what grid.round gives, in float32, with that same grid"
        )
    return encoded


def _require_shape(what: str, values: object, shape: tuple[int, ...]) -> None:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        kind = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"{what} must be a float tensor, not {kind}")
    if values.shape != shape:
        raise ValueError(f"{what} must have the shape {list(shape)}, not {list(values.shape)}")


def _finite_matrix(what: str, values: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    _require_shape(what, values, shape)
    values = values.detach().to(device, torch.float32)
    if not values.isfinite().all():
        raise ValueError(f"{what} hold NaN or infinity")
    return values
