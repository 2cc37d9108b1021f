"""Partial reads of a quantized weight: some rows and columns, from only the slices of its tensors that hold them.

Those parts are a smaller module in the same layout, which the format reads and checks as it would any other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.core.weight import Weight
from aoquant.formats.awq import Awq
from aoquant.formats.base import Format
from aoquant.formats.compressed_tensors import CompressedTensors
from aoquant.formats.fp8 import Fp8
from aoquant.formats.gptq import Gptq
from aoquant.formats.groups import count
from aoquant.formats.module_tensors import FormatError
from aoquant.formats.nvfp4 import NVFP4

_ROWS, _COLUMNS = 0, 1
_ALIGNMENT = 128  # holds whole words and tiles of every layout
_PACK_FACTORS = (1, 2, 4, 8)
_MXFP4_BLOCK = 32

# What each axis of a tensor runs along: n, the rows; k, the columns; g, the columns' groups. K is the columns where
# they are padded or shuffled, and so cannot be cut.
_GEMM = {"qweight": "kn", "qzeros": "gn", "scales": "gn", "g_idx": "k"}
_AWQ = {
    "gemm": _GEMM,
    "gemv": {"qweight": "nK", "qzeros": "nK", "scales": "nK"},
    "gemv_fast": {"qweight": "nK", "qzeros": "Kn", "scales": "Kn"},
}
_ROW_MAJOR = {
    **dict.fromkeys(("weight", "weight_packed", "blocks"), "nk"),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "weight_zero_point", "scales", "scale"), "ng"),
    "weight_g_idx": "k",
    **dict.fromkeys(("weight_global_scale", "weight_scale_2"), ""),
}


class _Axis(NamedTuple):
    along: int  # _ROWS or _COLUMNS
    unit: int  # how many of them one index covers


class Module:
    """A quantized module to slice. Its tensors have `shapes` by suffix, and come from `read(suffix, expert, box)`.

    A dimension is cut only if each axis's length leaves no doubt of its unit. A `FormatError` means that the module is
    damaged or unusual, and must be read whole to find out which.
    """

    def __init__(
        self,
        format: Format,
        name: str,
        shape: Sequence[int],
        shapes: Mapping[str, Sequence[int]],
        read: Callable[[str, int | None, Sequence[slice]], Tensor],
    ) -> None:
        self._format, self._name, self._read = format, name, read
        self._stack, self._matrix = list(shape[:-2]), list(shape[-2:])
        if self._stack and format.stacks_are_transposed:
            raise FormatError(f"{name} has a layout that cannot be sliced")
        self._has_shape = "weight_shape" in shapes
        plain = (self._matrix, list(shape), [self._matrix] * sum(self._stack))
        if self._has_shape and read("weight_shape", None, ()).tolist() not in plain:
            raise FormatError(f"{name}.weight_shape does not match the weight's shape")
        self._axes: dict[str, list[_Axis | None]] = {}
        self._sliceable, self._group_size = [True, True], self._matrix[_COLUMNS]
        axis_labels, block_rows, group_sizes = _layout(format.for_module(name))
        units = {"g": group_sizes, "n": block_rows.union(_PACK_FACTORS)}
        units["k"] = {*_PACK_FACTORS, _MXFP4_BLOCK}
        for suffix in shapes.keys() - {"weight_shape"}:
            stack, lengths = list(shapes[suffix][: len(self._stack)]), shapes[suffix][len(self._stack) :]
            if stack != self._stack or suffix not in axis_labels or len(lengths) > 3:
                raise FormatError(f"{name}.{suffix} has a layout that cannot be sliced")
            self._axes[suffix] = [
                self._axis(label, length, units.get(label, ()))
                for label, length in zip(axis_labels[suffix], lengths, strict=False)
            ]
        if isinstance(format, CompressedTensors):
            halves = self._stack and name.endswith("gate_up_proj") and not self._has_shape  # each packed by itself
            blocks_share_words = "weight_zero_point" in shapes and block_rows - {None, 1}
            self._sliceable[_ROWS] &= not (halves or blocks_share_words)

    def _axis(self, label: str, length: int, units: Iterable[int | None]) -> _Axis | None:
        along = _ROWS if label == "n" else _COLUMNS
        size = self._matrix[along]
        candidates = {min(unit or size, size) for unit in units if count(size, unit) == length}
        if len(candidates) != 1:
            self._sliceable[along] = False
            return None
        [unit] = candidates
        if label == "g":
            self._group_size = unit
        return _Axis(along, unit) if unit < size else None

    def strips(self, expert: int, rows: range, columns: range, elements: int) -> Iterator[tuple[int, int, Weight]]:
        """The rows in chunks of about `elements` weights, each a multiple of `step` long."""
        index = expert if self._stack else None
        g_idx = {suffix: self._read(suffix, index, ()) for suffix in self._axes if suffix.endswith("g_idx")}
        if any(groups.ndim != 1 or (groups.diff() < 0).any() for groups in g_idx.values()):
            self._sliceable[_COLUMNS] = False  # under act-order, a group's columns lie anywhere
        rows, columns = self._aligned(_ROWS, rows), self._aligned(_COLUMNS, columns)
        # A strip's rows may be a few bytes of each of the file's, so the packed window is read at once.
        data = {suffix: self._read(suffix, index, self._box(suffix, rows, columns)) for suffix in self._axes}
        for suffix in g_idx:  # compressed-tensors may hold -1 throughout
            data[suffix] = data[suffix].where(data[suffix] < 0, data[suffix] - columns.start // self._group_size)
        for strip in strips(range(len(rows)), len(columns), self._step(_ROWS), elements):
            shape = (*[1] * len(self._stack), len(strip), len(columns))
            tensors = {suffix: tensor[*self._box(suffix, strip, None)].contiguous() for suffix, tensor in data.items()}
            tensors = {suffix: tensor[None] if self._stack else tensor for suffix, tensor in tensors.items()}
            if self._has_shape:
                tensors["weight_shape"] = torch.tensor(shape)
            weight = self._format.read(self._name, tensors, shape)
            yield rows.start + strip.start, columns.start, weight.expert(0) if self._stack else weight

    def _step(self, along: int) -> int:
        """The alignment of a slice: it starts and ends at a multiple of this, or at the matrix's edge."""
        units = (axis.unit for axes in self._axes.values() for axis in axes if axis and axis.along == along)
        return math.lcm(_ALIGNMENT, *units) if self._sliceable[along] else self._matrix[along]

    def _aligned(self, along: int, span: range) -> range:
        step = self._step(along)
        return range(span.start // step * step, min(count(span.stop, step) * step, self._matrix[along]))

    def _box(self, suffix: str, rows: range, columns: range | None) -> list[slice]:
        """A slice of each of the tensor's first axes. None is all the columns."""
        found = []
        for axis in self._axes[suffix]:
            span = columns if axis and axis.along == _COLUMNS else rows
            found.append(slice(span.start // axis.unit, count(span.stop, axis.unit)) if axis and span else slice(None))
        return found


def strips(rows: range, width: int, step: int, elements: int) -> Iterator[range]:
    """The rows in runs of about so many elements, each a multiple of `step` long."""
    height = max(1, elements // width // step) * step
    return (rows[start : start + height] for start in range(0, len(rows), height))


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


def _layout(format: Format) -> tuple[Mapping[str, str], set[int | None], set[int | None]]:
    """A format's axis labels, and the rows and columns that its config lets share a scale. None is all."""
    block_rows: list[int | None] = []
    group_sizes: list[int | None] = [_MXFP4_BLOCK]
    axis_labels = _ROW_MAJOR
    if isinstance(format, Awq):
        axis_labels, group_sizes = _AWQ.get(format.version, {}), [format.scheme.group_size]
    elif isinstance(format, Gptq):
        axis_labels, group_sizes = _GEMM, [format.group_size]
    elif isinstance(format, CompressedTensors):
        block_rows, group_sizes = [g.block_rows for g in format.groups], [g.scheme.group_size for g in format.groups]
    elif isinstance(format, Fp8):
        block_rows, group_sizes = ([size] for size in format.block or (None, None))
        group_sizes.append(NVFP4.group_size)
    elif format.method != "mxfp4":
        axis_labels = {}
    return axis_labels, set(block_rows), set(group_sizes)
