"""Views without values, through which an engine's own loading code shows how it cuts and joins weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aoquant.core.weight import Weight
from aoquant.utils.compat.torch import TorchDispatchMode, aten_to_copy, make_wrapper_subclass, tree_map_only

_COPIES = torch.ops.aten.clone, torch.ops.aten.contiguous, torch.ops.aten.to, aten_to_copy


class Box(NamedTuple):
    """A part of one matrix of a stack."""

    matrix: int
    rows: range
    columns: range


def boxes(view: Tensor, shape: tuple[int, ...]) -> list[Box] | None:
    """Where the matrices of a view lie in a contiguous `[..., N, K]` tensor, or None if they are not such parts."""
    (height, width), found = shape[-2:], []
    if view.ndim < 2:
        return None
    for matrix in _matrices(view):
        index, rest = divmod(int(matrix.storage_offset()), height * width)
        (row, column), (rows, columns) = divmod(rest, width), matrix.shape
        is_upright = (rows == 1 or matrix.stride(0) == width) and (columns == 1 or matrix.stride(1) == 1)
        if not is_upright or row + rows > height or column + columns > width:
            return None
        found.append(Box(index, range(row, row + rows), range(column, column + columns)))
    return found


def _matrices(view: Tensor) -> Iterator[Tensor]:
    if view.ndim == 2:
        yield view
    else:
        for part in view.unbind():
            yield from _matrices(part)


def is_view_of(view: Tensor, base: Tensor) -> bool:
    return view.untyped_storage() is base.untyped_storage()


class CopyRecorder(TorchDispatchMode):
    """Notes each write to two meta tensors, as the view that it changes and, for a copy into `target`, its source."""

    def __init__(self, target: Tensor, source: Tensor) -> None:
        super().__init__()
        self.target, self.source = target, source
        self.writes: list[tuple[Tensor, Tensor | None]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first is not None and func.overloadpacket in _COPIES and is_view_of(first, self.source):
            return first  # a copy in another place or dtype holds the same part of the weight
        is_in_place = func.overloadpacket.__name__.endswith("_")
        if first is not None and is_in_place and is_view_of(first, self.source):
            self.writes.append((first, None))
        if first is not None and is_in_place and is_view_of(first, self.target):
            if first.numel():
                self.writes.append((first, args[1] if func.overloadpacket is torch.ops.aten.copy_ else None))
            return first
        return func(*args, **(kwargs or {}))


class CheckpointWeight(Tensor):
    """A checkpoint's quantized weight, posing as the float tensor that an engine expects.

    Its views are of the same kind, and a `ShardLoader` takes their codes. Any other operation gets its float values.
    """

    weight: Weight
    window: Tensor  # the same view of a contiguous meta tensor

    def __new__(cls, weight: Weight, window: Tensor) -> Any:
        self = make_wrapper_subclass(cls, window.shape, window.stride(), dtype=window.dtype, device=torch.device("cpu"))
        self.weight, self.window = weight, window
        return self

    def floats(self) -> Tensor:
        whole, window = self.weight.dequantize(self.dtype).cpu(), self.window
        return whole.as_strided(window.shape, window.stride(), window.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func.is_view and isinstance(first, cls) and func.overloadpacket not in _COPIES:
            result = func(first.window, *args[1:], **kwargs)
            windows = [result] if isinstance(result, Tensor) else result
            if all(is_view_of(each, first.window) and each.dtype == first.dtype for each in windows):
                return tree_map_only(Tensor, lambda window: cls(first.weight, window), result)
        if func.overloadpacket.__name__.endswith("_") and isinstance(first, cls):
            raise NotImplementedError(f"this model changes a quantized weight in place as it loads it, with {func}")
        args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs))
        return func(*args, **kwargs)
