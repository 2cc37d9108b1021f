"""The tensors in a checkpoint's safetensors files, read one at a time.

safetensors' own readers either map the file, whose pages then count as resident until it is closed, or read a whole
tensor for one slice of it. Neither says which tensor a truncated file has lost.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import torch
from torch import Tensor

from aoquant.formats import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"(.+)-\d+-of-\d+\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_LONGEST_HEADER = 100_000_000  # the format's own limit
_CHUNK = 1 << 22  # elements that pass through the host at once, on their way to another dtype or device
_GAP = 512  # bytes; a shorter one is read and dropped, which is quicker than seeking past it
_AGAIN = "Download or copy the checkpoint again."
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class CheckpointError(ValueError):
    """Files that do not hold the model that their config describes."""


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Files:
    """Every tensor of some safetensors files, by key. Opening reads and checks the headers only."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        for path in map(Path, paths):
            if path.suffix != ".safetensors":
                raise _pickled(path.name)
            self._add(path)

    def _add(self, path: Path) -> None:
        size = path.stat().st_size
        with path.open("rb") as file:
            lead = file.read(8)
            if lead == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
            start = 8 + int.from_bytes(lead, "little")
            if start > min(size, _LONGEST_HEADER):
                raise CheckpointError(f"{path} is truncated within its header, or is no safetensors file. {_AGAIN}")
            text = file.read(start - 8)
        try:
            header = json.loads(text)
            self.metadata |= header.pop("__metadata__", None) or {}
            for key, row in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                begin, end = map(int, row["data_offsets"])
                if row["dtype"] not in _DTYPES:
                    raise CheckpointError(f"{key} in {path} is of type {row['dtype']}, which aoquant does not read.")
                entry = Entry(path, start + begin, tuple(map(int, row["shape"])), _DTYPES[row["dtype"]])
                if start + end > size:
                    raise CheckpointError(f"{path} is truncated: it ends before the end of {key}. {_AGAIN}")
                if begin < 0 or end - begin != entry.nbytes:
                    raise CheckpointError(f"{key} in {path} has not the size of its shape. {_AGAIN}")
                if key in self.entries:
                    raise CheckpointError(f"{key} is in both {self.entries[key].path} and {path}. {_AGAIN}")
                self.entries[key] = entry
        except CheckpointError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CheckpointError(f"{path} has a damaged header, or is no safetensors file. {_AGAIN}") from None

    def read(
        self,
        key: str,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        index: int | None = None,
        box: Sequence[slice] = (),
    ) -> Tensor:
        """A tensor in memory of its own, or only entry `index` of its first axis. `box` cuts its next one or two."""
        entry = self.entries[key]
        shape = entry.shape[index is not None :]
        runs = [range(length)[cut] for length, cut in zip(shape, box, strict=False)]
        out = torch.empty([*map(len, runs), *shape[len(runs) :]], dtype=dtype or entry.dtype, device=device)
        if out.is_meta or not out.numel():
            return out
        first = (index or 0) * math.prod(shape)
        first += sum(run.start * math.prod(shape[axis + 1 :]) for axis, run in enumerate(runs))
        stride = 0 if out.shape[1:] == shape[1:] else math.prod(shape[1:])  # between the rows of a box
        parts = out.flatten(1).split(max(1, _CHUNK // 16 // stride)) if stride else out.view(1, -1).split(_CHUNK, 1)
        direct = out.is_cpu and out.dtype == entry.dtype
        with entry.path.open("rb", buffering=0) as file:
            for part in parts:
                raw = part if direct else torch.empty(part.shape, dtype=entry.dtype, device="cpu")
                if not _fill(file, entry.offset + first * raw.itemsize, stride * raw.itemsize, raw):
                    raise CheckpointError(f"{entry.path} was truncated while {key} was read from it. {_AGAIN}")
                first += stride * len(part) or part.numel()
                if not direct:
                    part.copy_(raw)
                if part.dtype == torch.float16 != raw.dtype and part.isinf().sum().item() > raw.isinf().sum().item():
                    raise CheckpointError(f"{key} holds values too large for float16. Load it in bfloat16 or float32.")
        return out


def _fill(file: FileIO, offset: int, stride: int, raw: Tensor) -> bool:
    """Read rows that lie `stride` bytes apart, and say whether the file had them all."""
    rows = raw.view(-1).view(torch.uint8).view(len(raw), -1)
    count, width = rows.shape
    if count > 1 and stride - width < _GAP:
        span = torch.empty(1, stride * (count - 1) + width, dtype=torch.uint8, device="cpu")
        found = _fill(file, offset, 0, span)
        rows.copy_(span.as_strided(rows.shape, (stride, 1)))
        return found
    for number, row in enumerate(rows.numpy()):
        file.seek(offset + number * stride)
        rest = row.data
        while rest:
            if not (read := file.readinto(rest)):
                return False
            rest = rest[read:]
    return True


def main_file(names: Iterable[str], where: str) -> str:
    """Which of a folder's files holds the weights, or lists their shards. Older tools named it after the model."""
    names = sorted(name for name in names if "/" not in name and not name.startswith((".", "adapter_model.")))
    if usual := [name for name in (SINGLE, INDEX) if name in names]:
        return usual[0]
    found = [name for name in names if name.endswith(".safetensors.index.json")]
    found = found or [name for name in names if name.endswith(".safetensors")]
    if found and SHARD.fullmatch(found[0]):
        raise CheckpointError(f"{where} has shards such as {found[0]}, but no {INDEX}. {_AGAIN}")
    if len(found) > 1:
        raise CheckpointError(f"{where} has several sets of weights ({', '.join(found)}). Name one of them {SINGLE}.")
    if found:
        return found[0]
    if pickles := [name for name in names if name.endswith(_PICKLES) and name != "training_args.bin"]:
        raise _pickled(f"{where}/{pickles[0]}")
    raise CheckpointError(f"{where} has no safetensors file, so no weights to load.")


def shards(main: Path) -> dict[str, str | None]:
    """The names of the weight files beside `main`, each with a tensor that the index says it holds."""
    if main.suffix != ".json":
        return {main.name: None}
    weight_map = read_json(main).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise CheckpointError(f"{main} has no weight_map. {_AGAIN}")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{main} names {name!r:.80}, which is no file in its folder.")
    return {name: key for key, name in weight_map.items()}


def open_folder(main: Path) -> Files:
    names = shards(main)
    for name, key in names.items():
        if not (main.parent / name).is_file():
            raise CheckpointError(f"{main.parent / name} is missing, and with it {key or 'the weights'}. {_AGAIN}")
    return Files(main.parent / name for name in sorted(names))


def _pickled(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is a pickle, which can run code, and aoquant reads safetensors only. If you trust it, load it with "
        "transformers and call save_pretrained, or apply_quant."
    )
