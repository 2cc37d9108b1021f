"""One module's tensors in a checkpoint, with checks of their shapes, dtypes and values."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MAX_JSON = 4096  # bytes


class FormatError(ValueError):
    """A checkpoint that cannot be read as it is, or a model that a format cannot hold."""


class ModuleTensors:
    def __init__(self, module: str, tensors: Mapping[str, Tensor]) -> None:
        self.module = module
        self._tensors = tensors
        self._taken: set[str] = set()

    def __contains__(self, suffix: str) -> bool:
        return suffix in self._tensors

    def error(self, suffix: str, problem: str) -> FormatError:
        return FormatError(f"{self.module}.{suffix} {problem}")

    def peek(self, suffix: str, min_ndim: int = 0) -> Tensor:
        if suffix not in self._tensors:
            raise self.error(
                suffix,
                f"is missing from the checkpoint, which has only {', '.join(sorted(self._tensors))} for that module. "
                "The files are incomplete, or the quantization config names the wrong format.",
            )
        tensor = self._tensors[suffix]
        if tensor.ndim < min_ndim:
            raise self.error(suffix, f"has shape {list(tensor.shape)}, but needs at least {min_ndim} axes")
        return tensor

    def take(self, suffix: str, shape: Sequence[int], dtypes: Sequence[torch.dtype], layout: str) -> Tensor:
        """A finite tensor of this shape and one of these dtypes, marked as used. `layout` is a phrase for errors."""
        tensor = self.peek(suffix)
        if tensor.shape != tuple(shape) or tensor.dtype not in dtypes:
            raise self.error(
                suffix,
                f"is {_name(tensor.dtype)} {list(tensor.shape)}, but {layout} needs "
                f"{' or '.join(map(_name, dtypes))} {list(shape)}. It is damaged, or the config is wrong.",
            )
        if tensor.is_floating_point() and not _finite(tensor):
            raise self.error(suffix, "holds NaN or infinite values. The checkpoint is damaged: get or make it again.")
        self._taken.add(suffix)
        return tensor

    def take_bytes(self, suffix: str, count: int, layout: str) -> Tensor:
        """The `count` bytes of a tensor of any shape and dtype, marked as used."""
        tensor = self.peek(suffix)
        if tensor.nbytes != count:
            raise self.error(
                suffix, f"has {tensor.nbytes} bytes, but {layout} needs {count}. It is damaged, or the config is wrong."
            )
        self._taken.add(suffix)
        return tensor.flatten().view(torch.uint8)

    def take_json(self, suffix: str) -> dict[str, Any]:
        """The small JSON object that a tensor holds as bytes, marked as used."""
        size = min(self.peek(suffix).numel(), _MAX_JSON)
        data = self.take(suffix, (size,), (torch.uint8,), "a layer's description")
        try:
            found = json.loads(bytes(data.tolist()))
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise self.error(suffix, "does not hold a JSON object. The checkpoint is damaged: get or make it again.")
        return found

    def halves(self, axis: int) -> list[ModuleTensors]:
        """The two halves of every tensor, which marks all as used, or an empty list if one cannot be split."""
        if any(
            tensor.ndim <= axis or tensor.shape[axis] % 2 or not tensor.numel() for tensor in self._tensors.values()
        ):
            return []
        self._taken.update(self._tensors)
        parts = ({suffix: tensor.chunk(2, axis)[half] for suffix, tensor in self._tensors.items()} for half in (0, 1))
        return [ModuleTensors(self.module, part) for part in parts]

    def check_all_taken(self) -> None:
        if extra := sorted(self._tensors.keys() - self._taken):
            raise self.error(
                extra[0],
                "belongs to a quantized layer, but the layout that the config describes has no such tensor. "
                "Leaving it out could change the model's answers: check the quantization config.",
            )


def json_tensor(values: Mapping[str, object]) -> Tensor:
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8, device="cpu")


def _finite(tensor: Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:  # NaN is 0x7F or 0xFF: the largest byte, read signed or unsigned
        return bool(tensor.view(torch.int8).max() < 0x7F) and bool(tensor.view(torch.uint8).max() < 0xFF)
    return bool((tensor.float() if tensor.itemsize == 1 else tensor).isfinite().all())


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
