"""Sources: readers of one parameter's values in a checkpoint, as floats or as `Weight`s, a matrix at a time."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from aoquant.core import lossless
from aoquant.core.weight import Weight
from aoquant.formats import Format, slicing
from aoquant.formats.module_tensors import FormatError
from aoquant.formats.slicing import as_slice
from aoquant.hub.tensor_files import CheckpointError, Files
from aoquant.models import key_renaming

Device = torch.device | str
Block = Tensor | Weight  # [N, K]: some or all of a matrix's rows
Strip = tuple[int, int, Block]  # its first row and first column, and the values
Region = Callable[[int, range, range], Iterator[Strip]]  # strips that cover at least an expert's rows and columns
_STRIP = 1 << 18  # elements
_UNBOUNDED = re.compile(r"(^|[._])(min|max|mask|masked_bias|logits_bias)$")  # clipping ranges and masks


@dataclass(frozen=True)
class Target:
    """The float parameter that is to be filled."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool = False

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """`[N, K]` or `[E, N, K]`."""
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape

    def check(self, key: str, shape: tuple[int, ...]) -> None:
        if tuple(shape) != self.shape:
            raise CheckpointError(
                f"{key} has shape {list(shape)}, but the model that config.json describes needs {list(self.shape)}. "
                "The tensor is damaged, or the config is not its own."
            )


class Source(ABC):
    """The checkpoint tensors that fill one parameter. The constructor checks all that the headers can show."""

    quantized = False

    def __init__(self, files: Files, target: Target, keys: list[str]) -> None:
        self.files, self.target, self.keys = files, target, keys

    @abstractmethod
    def matrices(self, device: Device) -> Iterator[list[Block]]:
        """The matrix, or each expert's, as blocks of rows."""

    def regions(self, device: Device) -> Region:
        """A reader of parts of the matrices. This default reads them all, and holds them until it is dropped."""
        whole = cache(lambda: list(self.matrices(device)))
        return lambda expert, rows, columns: iter([(0, 0, whole()[expert][0])])

    def floats(self, device: Device) -> Tensor:
        """The whole parameter, dequantized if need be."""
        out = torch.empty(self.target.shape, dtype=self.target.dtype, device=device)
        stack = (out.mT if self.target.transposed else out).view(-1, *self.target.matrix_shape[-2:])
        for matrix, blocks in zip(stack, self.matrices(device), strict=True):
            for rows, block in zip(matrix.chunk(len(blocks)), blocks, strict=True):
                rows.copy_(block.dequantize(out.dtype) if isinstance(block, Weight) else block)
        return check_stored(out, self.target.name)


class Plain(Source):
    """A float tensor as it is."""

    def __init__(self, files: Files, target: Target, key: str) -> None:
        super().__init__(files, target, [key])
        _check_float(files, key, target)
        target.check(key, files.entries[key].shape)

    def floats(self, device: Device) -> Tensor:
        return check_stored(self.files.read(self.keys[0], device, self.target.dtype), self.keys[0])

    def matrices(self, device: Device) -> Iterator[list[Block]]:
        for index in range(self.target.shape[0]) if len(self.target.shape) == 3 else [None]:
            read = self.files.read
            yield [_as_out_by_in(read(self.keys[0], device, self.target.dtype, index), self.target)]

    def regions(self, device: Device) -> Region:
        return partial(self._region, device)

    def _region(self, device: Device, expert: int, rows: range, columns: range) -> Iterator[Strip]:
        target = self.target
        read = partial(self.files.read, self.keys[0], device, target.dtype, expert if len(target.shape) == 3 else None)
        if target.transposed:  # its rows are the file's columns, so each strip would pass over all of it
            yield rows.start, columns.start, read([as_slice(columns), as_slice(rows)]).mT
            return
        for strip in slicing.strips(rows, len(columns), 1, _strip_elements(device)):
            yield strip.start, columns.start, read([as_slice(strip), as_slice(columns)])


class Converted(Source):
    """The output of a transformers `WeightConverter` on float tensors, such as the q of a fused qkv projection."""

    def __init__(self, files: Files, target: Target, model: Any, matches: dict[str, key_renaming.Match]) -> None:
        super().__init__(files, target, list(matches))
        self.model, self.matches = model, matches
        for key in matches:
            _check_float(files, key, target)
        target.check(f"{target.name} (from {', '.join(self.keys[:3])})", self.floats("meta").shape)

    @staticmethod
    def run(
        files: Files,
        model: Any,
        matches: dict[str, key_renaming.Match],
        device: Device,
        dtype: torch.dtype | None = None,
    ) -> dict[str, Tensor]:
        first = next(iter(matches.values()))
        tensors = ((key, str(match.pattern), files.read(key, device, dtype)) for key, match in matches.items())
        try:
            return key_renaming.convert(model, first.name, first.converter, tensors)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, KeyError, IndexError) as error:
            raise CheckpointError(f"{first.name} cannot be made of {', '.join(list(matches)[:3])}: {error}") from error

    def floats(self, device: Device) -> Tensor:
        converted = self.run(self.files, self.model, self.matches, device, self.target.dtype)[self.target.name]
        check_stored(converted, self.target.name)
        return converted.clone() if converted.untyped_storage().nbytes() > converted.nbytes else converted

    def matrices(self, device: Device) -> Iterator[list[Block]]:
        whole = _as_out_by_in(self.floats(device), self.target)
        yield from ([matrix] for matrix in (whole if whole.ndim == 3 else [whole]))


class Quantized(Source):
    """A module in the checkpoint's format: one matrix, or all the experts in stacked tensors."""

    quantized = True

    def __init__(self, files: Files, target: Target, format: Format, module: str, keys: dict[str, str]) -> None:
        super().__init__(files, target, list(keys.values()))
        self.format, self.module, self.suffixes = format, module, keys

    def _read(self, device: Device) -> Weight:
        place = "cpu" if torch.device(device).type == "mps" else device  # MPS has no float8 dtypes
        tensors = {suffix: self.files.read(key, place) for suffix, key in self.suffixes.items()}
        weight = self.format.read(self.module, tensors, self.target.matrix_shape)
        weight = lossless.recall(weight, self.files.metadata.get(self.module))
        return weight if place == device else weight.map(lambda tensor: tensor.to(device))

    def matrices(self, device: Device) -> Iterator[list[Block]]:
        if len(self.target.shape) == 3:
            for expert in map(self._read(device).expert, range(self.target.shape[0])):
                yield [expert]
        else:
            yield [self._read(device)]

    def regions(self, device: Device) -> Region:
        whole, shape = super().regions(device), self.target.matrix_shape
        keys = {suffix: key for suffix, key in self.suffixes.items() if not self.format.unused(key)}
        shapes = {suffix: self.files.entries[key].shape for suffix, key in keys.items()}

        def read(suffix: str, index: int | None, box: Sequence[slice]) -> Tensor:
            return self.files.read(keys[suffix], device, None, index, box)

        def region(expert: int, rows: range, columns: range) -> Iterator[Strip]:
            done = 0
            try:
                module = slicing.Module(self.format, self.module, shape, shapes, read)
                for row, column, weight in module.strips(expert, rows, columns, _strip_elements(device)):
                    yield row, column, lossless.recall(weight, self.files.metadata.get(self.module))
                    done = row + weight.out_features
            except FormatError:  # an unusual form, or damage, which only the whole tensors can describe truly
                for _, _, block in whole(expert, rows, columns):
                    assert isinstance(block, Weight)
                    yield done, 0, block.rows(slice(done, None))

        return region


class Experts(Source):
    """Stacked expert weights that the checkpoint holds as one or two modules for each expert."""

    def __init__(self, files: Files, target: Target, parts: dict[key_renaming.Slot, Source]) -> None:
        super().__init__(files, target, [key for part in parts.values() for key in part.keys])
        self.quantized = any(part.quantized for part in parts.values())
        count, blocks = target.shape[0], next(iter(parts)).blocks
        for slot, part in parts.items():
            if slot.expert >= count or slot.blocks != blocks:
                raise CheckpointError(f"{part.keys[0]} has no place among the {count} experts of {target.name}.")
        grid = [
            [key_renaming.Slot(target.name, e, position, blocks) for position in range(blocks)] for e in range(count)
        ]
        for slot in (slot for row in grid for slot in row if slot not in parts):
            like = next((other for other in parts if other.position == slot.position), None)
            if like is None:
                what = f"the {('gate', 'up')[slot.position > 0]} projection that belongs with {self.keys[0]}"
            else:
                what = f".{slot.expert}.".join(parts[like].keys[0].rsplit(f".{like.expert}.", 1))
            raise CheckpointError(f"{what} is missing from the checkpoint, so {target.name} would be random.")
        self.grid = [[parts[slot] for slot in row] for row in grid]

    @staticmethod
    def part(target: Target, slot: key_renaming.Slot) -> Target:
        _, out_features, in_features = target.matrix_shape
        return replace(target, shape=(out_features // slot.blocks, in_features), transposed=False)

    def matrices(self, device: Device) -> Iterator[list[Block]]:
        for row in self.grid:
            yield [next(part.matrices(device))[0] for part in row]

    def regions(self, device: Device) -> Region:
        def region(expert: int, rows: range, columns: range) -> Iterator[Strip]:
            for position, part in enumerate(self.grid[expert]):
                n_rows = part.target.shape[0]
                if local := range(max(rows.start - position * n_rows, 0), min(rows.stop - position * n_rows, n_rows)):
                    for row, column, block in part.regions(device)(0, local, columns):
                        yield position * n_rows + row, column, block

        return region


def check_finite(values: Tensor, name: str) -> Tensor:
    """Refuse NaN and infinity, and return the largest magnitude (amax)."""
    amax = torch.stack(torch.aminmax(values)).abs().amax()
    if not amax.isfinite():
        raise CheckpointError(f"{name} holds NaN or infinite values. The checkpoint is damaged.")
    return amax


def check_stored(values: Tensor, name: str) -> Tensor:
    """Check a tensor that is loaded unchanged. None may hold NaN, and only a clipping bound or mask may be infinite."""
    if values.is_floating_point() and values.itemsize > 1 and values.numel() and not values.is_meta:
        check_finite(values.clamp(-1, 1) if _UNBOUNDED.search(name) else values, name)
    return values


def _strip_elements(device: Device) -> int:
    return _STRIP if torch.device(device).type == "cpu" else 32 * _STRIP  # a GPU wants few launches


def _as_out_by_in(tensor: Tensor, target: Target) -> Tensor:
    return tensor.mT if target.transposed else tensor


def _check_float(files: Files, key: str, target: Target) -> None:
    dtype = files.entries[key].dtype
    if target.dtype.is_floating_point and (dtype.itemsize == 1 or not dtype.is_floating_point) and target.shape[1:]:
        raise CheckpointError(
            f"{key} holds {dtype} codes, but no scales or quantization config say how to read them. "
            "Restore the checkpoint's quantization_config in config.json."
        )
