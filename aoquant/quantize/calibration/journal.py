"""The journal of a calibration: its finished steps on disk, from which the same call resumes.

An entry's key is a hash of all that its result depends on: the model's tensors, config and code, and the step's own
inputs. Its file opens with a checksum of the key and the contents. So a torn file, or another call's, is never read.
"""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import filelock
import torch
from torch import Tensor, nn

from aoquant.quantize.calibration.blocks import work_device
from aoquant.version import __version__

FOLDER = ".aoquant-calibrating"
_LOCK = "lock"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CURRENT: ContextVar[Journal | None] = ContextVar("journal", default=None)
T = TypeVar("T")


class Journal:
    """The entries for one model, in a folder inside `output`. Nothing is made there until the journal is used."""

    def __init__(self, output: Path, say: Callable[[str], None]) -> None:
        self.folder, self.say = output / FOLDER, say
        self._created: list[Path] = []
        self._lock: filelock.BaseFileLock | None = None
        self._model_digest = ""
        self._keys: set[str] = set()

    def key(self, model: nn.Module, *inputs: object) -> str:
        """The key of a step. The model is hashed at the first call, which must come before it is changed."""
        self._open()
        self._model_digest = self._model_digest or _digest(_identity(model))
        self._keys.add(key := _digest([self._model_digest, *inputs])[:32])
        return key

    def read(self, key: str, name: str) -> Any:
        """An entry, or None if it is missing or damaged."""
        try:
            with self._path(key, name).open("rb") as file:
                checksum, contents = file.read(_CHECKSUM_BYTES), file.read()
        except FileNotFoundError:
            return None
        if checksum != _checksum(key, name, contents):
            return None
        return torch.load(io.BytesIO(contents), map_location="cpu", weights_only=True)

    def write(self, key: str, name: str, value: object) -> None:
        """Store tensors and plain data."""
        buffer, path = io.BytesIO(), self._path(key, name)
        torch.save(value, buffer)
        try:
            with path.open("wb") as file:
                file.write(_checksum(key, name, buffer.getbuffer()))
                file.write(buffer.getbuffer())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            path.unlink(missing_ok=True)
            raise OSError(f"cannot write to {self.folder}: {error.strerror}. Make room, and run it again.") from error

    def drop(self, key: str, name: str) -> None:
        self._path(key, name).unlink(missing_ok=True)

    def require_room(self, size: int, keys_known: bool = True) -> None:
        """Refuse to go on if the disk lacks so many bytes, counting those that this call's entries already take.

        Until all of the call's keys are known, any entry may be its own.
        """
        self._open()
        size -= sum(path.stat().st_size for path in self._entries() if self._is_own(path) or not keys_known)
        usage = shutil.disk_usage(self.folder)
        if usage.total and usage.free < size:  # some network file systems report no size
            raise OSError(
                f"there is not enough space for {self.folder.parent}: the checkpoint and the calibrated blocks need "
                f"{size / 1e6:,.1f} MB, and {usage.free / 1e6:,.1f} MB is free. Make room, or write to another disk."
            )

    def has_foreign_entries(self) -> bool:
        return not all(map(self._is_own, self._entries()))

    def _is_own(self, path: Path) -> bool:
        return path.name.partition("-")[0] in self._keys

    def _entries(self) -> list[Path]:
        return list(self.folder.glob("*.entry"))

    def _path(self, key: str, name: str) -> Path:
        return self.folder / f"{key}-{name}.entry"

    def _open(self) -> None:
        if self._lock:
            return
        self._created = [path for path in self.folder.parents if not path.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / _LOCK, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(
                f"another command is calibrating for {self.folder.parent}. Wait for it, or choose another folder."
            ) from None
        self._lock = lock

    def close(self, finished: bool) -> None:
        if not self._lock:
            return
        for path in self._entries() if finished else ():
            path.unlink()
        self._lock.release()
        if self._entries():
            self.say(f"The work so far is kept in {self.folder}, and the same command continues from it.")
            return
        (self.folder / _LOCK).unlink(missing_ok=True)
        with suppress(OSError):  # at the first folder that is not empty
            for path in (self.folder, *self._created):
                path.rmdir()


@contextmanager
def keeping(output: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Keep a journal of the calibration that runs inside. It is removed if the body ends without an exception."""
    journal, finished = Journal(output, say), False
    token = _CURRENT.set(journal)
    try:
        yield
        finished = True
    finally:
        _CURRENT.reset(token)
        journal.close(finished)


def current() -> Journal | None:
    return _CURRENT.get()


def remember(name: str, model: nn.Module, inputs: list[object], compute: Callable[[], T]) -> T:
    """The result of a step on the float model, from the journal if there is one and it holds it."""
    if (journal := current()) is None:
        return compute()
    key = journal.key(model, name, *inputs)
    if (value := journal.read(key, name)) is None:
        journal.write(key, name, value := compute())
    return value


def _identity(model: nn.Module) -> Iterator[object]:
    yield from (__version__, torch.__version__, work_device(model).type)
    # A version number misses a checkout's own edits, and the code that a checkpoint brings.
    classes = {getattr(sys.modules.get(type(module).__module__), "__file__", None) for module in model.modules()}
    sources = [*Path(__file__).parent.glob("*.py"), *map(Path, filter(None, classes))]
    yield from sorted(_digest([path.read_bytes()]) for path in sources if path.is_file())
    if (config := getattr(model, "config", None)) is not None:
        yield config.to_json_string()
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        yield from (name, tensor)


def _digest(values: Iterator[object] | list[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(f"{value.dtype}{list(value.shape)}".encode())
            digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(f"{value!r}\n".encode())
    return digest.hexdigest()


def _checksum(key: str, name: str, contents: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(f"{key}-{name}".encode())
    digest.update(contents)
    return digest.digest()
