"""The tensors in a checkpoint's safetensors files, read one at a time.

safetensors' own readers either map the file, whose pages then count as resident until it is closed, or read a whole
tensor for one slice of it. Neither says which tensor a truncated file has lost.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import torch
from torch import Tensor

from aoquant.hub import file_stamps, limits

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"(.+)-\d+-of-\d+\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CHUNK = 1 << 22  # elements that pass through the host at once, on their way to another dtype or device
_GAP = 512  # bytes; a shorter one is read and dropped, which is quicker than seeking past it
_REMEDY = "Download or copy the checkpoint again."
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
    """A tensor's file, byte offset, shape and dtype."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Files:
    """Every tensor of some safetensors files, by key. Opening reads and checks the headers only.

    `index` has the file that each tensor is to come from. A shard that was reused from another checkpoint holds more.
    """

    def __init__(self, paths: Iterable[str | Path], index: Mapping[str, Path] | None = None) -> None:
        self.entries: dict[str, Entry] = {}
        self.unlisted: dict[str, list[Entry]] = {}  # what the shards hold, but the index does not take from them
        self.metadata: dict[str, str] = {}
        self.stamps: dict[Path, file_stamps.Stamp] = {}
        index = index or {}
        indexed = set(index.values())
        for path in map(Path, paths):
            if path.suffix != ".safetensors":
                raise _pickle_error(path.name)
            self.stamps[path] = file_stamps.stamp(path)
            for key, entry in self._read_header(path).items():
                if path in indexed and index.get(key) != path:
                    self.unlisted.setdefault(key, []).append(entry)
                elif self.entries.setdefault(key, entry) is not entry:
                    raise CheckpointError(f"{key} is in both {self.entries[key].path} and {path}. {_REMEDY}")
        self._check_index(index)

    def _check_index(self, index: Mapping[str, Path]) -> None:
        """Refuse a shard that has other tensors in place of its own: it is the wrong file, and not a reused one."""
        lacking = {path: key for key, path in index.items() if key not in self.entries}
        for key, others in self.unlisted.items():
            if key in index and key not in self.entries:
                raise CheckpointError(f"the index puts {key} in {index[key]}, but it is in {others[0].path}. {_REMEDY}")
            if key in self.entries and (path := next((each.path for each in others if each.path in lacking), None)):
                raise CheckpointError(
                    f"{key} is in both {self.entries[key].path} and {path}, which lacks {lacking[path]}. {_REMEDY}"
                )

    def _read_header(self, path: Path) -> dict[str, Entry]:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            if prefix == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
            start = 8 + int.from_bytes(prefix, "little")
            if start > min(size, _MAX_HEADER_BYTES):
                raise CheckpointError(f"{path} is truncated within its header, or is not a safetensors file. {_REMEDY}")
            text = file.read(start - 8)
        limits.check_nesting(path, text.decode(errors="replace"))
        entries, filled, last, where = {}, start, "its header", ""
        try:
            header = json.loads(text)
            metadata = header.pop("__metadata__", None) or {}
            if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
                raise CheckpointError(f"__metadata__ in {path} holds something other than text. {_REMEDY}")
            self.metadata |= metadata
            rows = []
            for key, row in header.items():
                where = f" (at {key:.200})"
                if row["dtype"] not in _DTYPES:
                    raise CheckpointError(f"{key} in {path} is of type {row['dtype']}, which aoquant does not read.")
                begin, end = map(int, row["data_offsets"])
                shape = tuple(map(int, row["shape"]))
                rows.append((start + begin, start + end, key, shape, _DTYPES[row["dtype"]]))
        except CheckpointError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            raise CheckpointError(f"{path} has a damaged header{where}, or is not safetensors. {_REMEDY}") from None
        for begin, end, key, shape, dtype in sorted(rows):
            entries[key] = Entry(path, begin, shape, dtype)
            if end > size:
                raise CheckpointError(f"{path} is truncated: it ends before the end of {key}. {_REMEDY}")
            if min(shape, default=0) < 0 or end - begin != entries[key].nbytes:
                raise CheckpointError(f"{key} in {path} has a byte size that does not match its shape. {_REMEDY}")
            if begin != filled:
                raise CheckpointError(f"the data_offsets of {key} in {path} do not begin where {last} ends. {_REMEDY}")
            filled, last = end, key
        if filled < size:
            raise CheckpointError(f"{path} has {size - filled:,} bytes after its last tensor, {last}. {_REMEDY}")
        return entries

    def read(
        self,
        key: str,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        index: int | None = None,
        box: Sequence[slice] = (),
    ) -> Tensor:
        """Read a tensor, or only entry `index` of its first axis, into new memory. `box` slices the next 1-2 axes."""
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
        with self._opened(entry.path) as file:
            for part in parts:
                raw = part if direct else torch.empty(part.shape, dtype=entry.dtype, device="cpu")
                if not _fill(file, entry.offset + first * raw.itemsize, stride * raw.itemsize, raw):
                    raise CheckpointError(f"{entry.path} was truncated while {key} was read from it. {_REMEDY}")
                first += stride * len(part) or part.numel()
                if not direct:
                    part.copy_(raw)
                if part.dtype == torch.float16 != raw.dtype and part.isinf().sum().item() > raw.isinf().sum().item():
                    raise CheckpointError(f"{key} holds values too large for float16. Load it in bfloat16 or float32.")
        return out

    @contextmanager
    def _opened(self, path: Path) -> Iterator[FileIO]:
        """The open file. Its stamp is checked afterwards, so the data is from the file that the header describes."""
        try:
            with path.open("rb", buffering=0) as file:
                yield file
        except FileNotFoundError:
            raise file_stamps.changed_error(path) from None
        if file_stamps.stamp(path) != self.stamps[path]:
            raise file_stamps.changed_error(path)


def _fill(file: FileIO, offset: int, stride: int, raw: Tensor) -> bool:
    """Read rows that lie `stride` bytes apart, and say whether the file had them all."""
    rows = raw.view(-1).view(torch.uint8).view(len(raw), -1)
    count, row_bytes = rows.shape
    if count > 1 and stride - row_bytes < _GAP:
        span = torch.empty(1, stride * (count - 1) + row_bytes, dtype=torch.uint8, device="cpu")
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
    """The name of a folder's weights file or shard index. Older tools named it after the model."""
    names = sorted(name for name in names if "/" not in name and not name.startswith((".", "adapter_model.")))
    if usual := [name for name in (SINGLE, INDEX) if name in names]:
        return usual[0]
    found = [name for name in names if name.endswith(".safetensors.index.json")]
    found = found or [name for name in names if name.endswith(".safetensors")]
    if found and SHARD.fullmatch(found[0]):
        raise CheckpointError(f"{where} has shards such as {found[0]}, but no {INDEX}. {_REMEDY}")
    if len(found) > 1:
        raise CheckpointError(f"{where} has several sets of weights ({', '.join(found)}). Name one of them {SINGLE}.")
    if found:
        return found[0]
    if pickles := [name for name in names if name.endswith(_PICKLES) and name != "training_args.bin"]:
        raise _pickle_error(f"{where}/{pickles[0]}")
    raise CheckpointError(f"{where} has no safetensors file, so no weights to load.")


def weight_map(main: Path) -> dict[str, str]:
    """Each tensor's file, as an index gives it, or nothing if `main` is itself the weights."""
    if main.suffix != ".json":
        return {}
    found = limits.read_json(main).get("weight_map")
    if not found or not isinstance(found, dict):
        raise CheckpointError(f"{main} has no weight_map. {_REMEDY}")
    for name in found.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{main} names {name!r:.80}, which is not a file in its folder.")
    return found


def shards(main: Path) -> dict[str, str | None]:
    """The names of the weight files beside `main`, each with a tensor that the index says it holds."""
    return {name: key for key, name in weight_map(main).items()} or {main.name: None}


def open_folder(main: Path) -> Files:
    index = weight_map(main)
    names = {name: key for key, name in index.items()} or {main.name: "the weights"}
    for name, key in names.items():
        if not (main.parent / name).is_file():
            raise CheckpointError(f"{main.parent / name} is missing, and with it {key}. {_REMEDY}")
    return _open({name: main.parent / name for name in sorted(names)}, index)


def open_paths(paths: Sequence[Path]) -> Files:
    """The files that transformers has found, by the index that lists them if there is one."""
    folder = paths[0].parent
    by_name = {os.path.relpath(path, folder): path for path in paths}
    mains = sorted(folder.glob("*.safetensors.index*.json")) if paths[0].name != SINGLE else []
    indexes = (weight_map(main) for main in mains)
    return _open(by_name, next((index for index in indexes if by_name.keys() >= {*index.values()}), {}))


def _open(paths: Mapping[str, Path], index: Mapping[str, str]) -> Files:
    return Files(dict.fromkeys(paths.values()), {key: paths[name] for key, name in index.items()})


def _pickle_error(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is a pickle, which can run code, and aoquant reads safetensors only. If you trust it, load it with "
        "transformers and call save_pretrained, or apply_quant."
    )
