"""`ShardLoader`: one parameter of an engine's layer, quantized shard by shard as the engine loads it.

The engine's own weight loader runs on meta tensors, which shows what it would copy where. The same cut is then made
of the codes. So no layer is ever held in float, and every rank has a slice of the same quantized weight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.core import lossless
from aoquant.core.scheme import parse
from aoquant.core.weight import Weight
from aoquant.formats.slicing import as_slice
from aoquant.hosting.packed import PackedWeight, assemble, rounded
from aoquant.hosting.views import Box, CheckpointWeight, CopyRecorder, boxes, is_view_of


class ShardLoader:
    """Register its `parameter` in place of the float one, and call `finish` once the checkpoint has been read.

    `shape` is this rank's `[N, K]` or `[E, N, K]`. `weight_loader(param, loaded_weight, ...)` is the engine's, and
    `attributes` are set on the parameter for it. Float shards are quantized to `config`, and those from
    `read_checkpoint` stay as they are. With `dummy`, no shard is expected and the weight is random.
    """

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        config: str | None,
        weight_loader: Callable[..., Any],
        *,
        dummy: bool = False,
        **attributes: Any,
    ) -> None:
        self._name, self._shape, self._scheme, self._dummy = name, tuple(shape), parse(config), dummy
        self._weight_loader = weight_loader
        self._packed: PackedWeight | None = None
        self._pieces: list[dict[int, Tensor | Weight]] = [{} for _ in range(shape[0] if len(shape) == 3 else 1)]
        self._missing_rows = len(self._pieces) * shape[-2]
        # It takes no memory, cannot be written, and gives NaN to a model that reads it.
        hollow = torch.empty(0, dtype=dtype) if dummy else torch.full((), torch.nan, dtype=dtype).expand(*shape)
        self.parameter = nn.Parameter(hollow, requires_grad=False)
        vars(self.parameter).update(attributes, weight_loader=self.load)

    def load(self, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The parameter's `weight_loader`, which takes and returns what the engine's does."""
        if not loaded_weight.is_floating_point() or loaded_weight.itemsize == 1:
            raise ValueError(
                f"aoquant cannot load {self._name}: it comes as {loaded_weight.dtype} codes without their scales. A "
                "quantized checkpoint needs its quantization config, and the engine's default --load-format."
            )
        target = nn.Parameter(torch.empty(self._shape, dtype=param.dtype, device="meta"), requires_grad=False)
        vars(target).update(vars(param))
        source = torch.empty(loaded_weight.shape, dtype=loaded_weight.dtype, device="meta")
        with CopyRecorder(target, source) as recorder:
            result = self._weight_loader(target, source, *args, **kwargs)
        for written, copied in recorder.writes:
            places = boxes(written, self._shape)
            parts = boxes(copied, source.shape) if copied is not None and is_view_of(copied, source) else None
            if not places or not parts or copied is None or copied.shape != written.shape:
                raise self._error("the engine pads, transposes or computes it as it loads it")
            for place, part in zip(places, parts, strict=True):
                self._put(place, self._cut(loaded_weight, part))
        if not self._missing_rows:
            self._pack()
        return result

    def finish(self) -> PackedWeight:
        """The packed weight, or an error if a shard never came. The parameter is left empty."""
        if self._dummy and self._missing_rows:
            rows, columns = self._shape[-2:]
            values = torch.randn(rows, columns, dtype=self.parameter.dtype, device=self.parameter.device) / 1000
            piece = self._cut(values, Box(0, range(rows), range(columns)))
            for index in range(len(self._pieces)):
                self._put(Box(index, range(rows), range(columns)), piece)
        if self._missing_rows:
            raise self._error(f"{self._missing_rows} of its rows were not in the checkpoint, or bypassed its loader")
        packed = self._pack()
        self.parameter.data = self.parameter.new_empty(0)
        return packed

    def _cut(self, loaded: Tensor, part: Box) -> Tensor | Weight:
        matrix = loaded.view(-1, *loaded.shape[-2:])[part.matrix] if loaded.ndim > 2 else loaded
        rows, columns = part.rows, part.columns
        if isinstance(matrix, CheckpointWeight):
            weight = matrix.weight
            if found := boxes(matrix.window[as_slice(rows), as_slice(columns)], weight.codes.shape):
                (index, rows, columns), weight = found[0], weight.to(self.parameter.device)
                return _slice(weight.expert(index) if weight.codes.ndim == 3 else weight, rows, columns)
            matrix = matrix.floats()
        if self._scheme is None:
            return matrix[as_slice(rows), as_slice(columns)].to(self.parameter, copy=True)
        # Only the rows and groups that this rank needs are rounded, unless a scale spans the whole matrix.
        if not (self._scheme.per_tensor or self._scheme.has_tensor_scale):
            group = self._scheme.group_size or matrix.shape[1]
            first, end = columns.start // group * group, -(-columns.stop // group) * group
            matrix = matrix[as_slice(rows), first:end]
            rows, columns = range(len(rows)), range(columns.start - first, columns.stop - first)
        return _slice(rounded(matrix.to(self.parameter), self._scheme, self._name), rows, columns)

    def _put(self, place: Box, piece: Tensor | Weight) -> None:
        if self._packed is not None:
            raise self._error("it is already packed, and cannot be loaded again or updated")
        pieces = self._pieces[place.matrix]
        taken = (range(first, first + _height(each)) for first, each in pieces.items())
        if any(each.start < place.rows.stop and place.rows.start < each.stop for each in taken):
            raise self._error("some of its rows come twice")
        if len(place.columns) != self._shape[-1]:
            raise self._error("the engine fills only some of its columns")
        pieces[place.rows.start] = piece
        self._missing_rows -= len(place.rows)

    def _pack(self) -> PackedWeight:
        if self._packed is None:
            matrices = [[pieces[first] for first in sorted(pieces)] for pieces in self._pieces]
            try:
                self._packed = assemble(self._shape, self.parameter, matrices)
            except lossless.Unfit as error:
                raise self._error(str(error)) from None
            self._pieces = []
        return self._packed

    def _error(self, problem: str) -> ValueError:
        return ValueError(
            f"aoquant cannot load {self._name}: {problem}. Run this model without --quantization aoquant."
        )


def _height(piece: Tensor | Weight) -> int:
    return piece.out_features if isinstance(piece, Weight) else len(piece)


def _slice(weight: Weight, rows: range, columns: range) -> Weight:
    """A part of a weight that does not keep the rest alive."""
    if len(rows) < weight.out_features:
        weight = weight.rows(as_slice(rows)).map(Tensor.clone)
    return weight.columns(as_slice(columns)) if len(columns) < weight.in_features else weight
