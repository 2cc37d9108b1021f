"""Putting a checkpoint's files into a folder all together or not at all, and leaving its other files alone."""

from __future__ import annotations

import errno
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

# Inside the folder, and so on its file system even if it is a mount point or its parent is read-only
_WORKSPACE = ".aoquant-saving"
_KEYSTONE = "config.json"  # no engine takes a folder without it for a model, so it leaves first and arrives last


def output_path(name: str | os.PathLike[str]) -> Path:
    """The folder, if it can be written or made. Nothing is changed."""
    if not os.fspath(name).strip():
        raise ValueError("the folder's name is empty. For the current folder, write '.'.")
    folder = Path(name).expanduser()
    if ".." in folder.parts or folder.is_symlink():  # which may pass through, or point to, a folder not yet made
        folder = folder.resolve()
    existing = _nearest_existing(folder)
    if not existing.is_dir():
        raise NotADirectoryError(f"{existing} is a file, and a checkpoint needs a folder.")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(f"cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    return folder


def require_room(folder: Path, nbytes: int) -> None:
    """Refuse to start writing `nbytes` to a folder, which need not exist yet, on a disk that cannot take them."""
    usage = shutil.disk_usage(_nearest_existing(folder))
    if usage.total and usage.free < nbytes:  # some network file systems report no size
        raise OSError(
            errno.ENOSPC,
            f"writing to {folder} takes at least {nbytes / 1e6:,.1f} MB, and its disk has {usage.free / 1e6:,.1f} MB "
            "of space left. Make room, or choose another folder.",
        )


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def check_save_finished(folder: Path) -> None:
    """Refuse a folder that holds parts of two checkpoints, because a save is at its last renames or died there."""
    if not _is_half_exchanged(folder):
        return
    remedy = "Save the model again."
    if (folder / _WORKSPACE / "old" / _KEYSTONE).exists():
        command = shlex.join([sys.executable, "-m", __name__, str(folder)])
        remedy = f"Save the model again, or get the old checkpoint back with: {command}"
    raise ValueError(f"a save into {folder} was cut short, unless it is still running. {remedy}")


def restore(folder: Path) -> None:
    """Put back the checkpoint that a killed save was replacing, if there is one, and delete what that save wrote."""
    if (folder / _WORKSPACE).is_dir():
        with _workspace(folder):
            pass


@contextmanager
def replacing(folder: Path, obsolete: Callable[[Path], Iterable[str]]) -> Iterator[Path]:
    """Give an empty folder to write in. Its files then move to `folder`, and those that `obsolete` names there go.

    Nothing of the old checkpoint is touched until the new one is on the disk. The exchange is a series of renames that
    is undone if it is interrupted, or by the next save or `restore` if the process was killed.
    """
    with _workspace(folder) as workspace:
        (workspace / "new").mkdir()
        yield workspace / "new"
        _exchange(folder, workspace, obsolete(workspace / "new"))


@contextmanager
def _workspace(folder: Path) -> Iterator[Path]:
    """The folder's workspace, locked, and cleared before and after."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    workspace = folder / _WORKSPACE
    with ExitStack() as cleanup:
        for path in reversed(created):
            cleanup.callback(_remove_if_empty, path)
        workspace.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(workspace / "lock", timeout=0)
            lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(f"another save is writing to {folder}. Wait for it, or choose another.") from None
        cleanup.callback(_remove_if_empty, workspace)
        cleanup.callback((workspace / "lock").unlink, missing_ok=True)
        cleanup.callback(lock.release)
        _settle(folder, workspace)
        cleanup.callback(_settle, folder, workspace)
        yield workspace


def _exchange(folder: Path, workspace: Path, obsolete: Iterable[str]) -> None:
    new, old = workspace / "new", workspace / "old"
    arriving = _files(new)
    leaving = [name for name in dict.fromkeys([_KEYSTONE, *arriving, *obsolete]) if os.path.lexists(folder / name)]
    if in_the_way := [name for name in leaving if (folder / name).is_dir()]:
        raise IsADirectoryError(f"{folder / in_the_way[0]} is a folder, where the checkpoint needs a file.")
    (workspace / "arriving").write_text(json.dumps(arriving))
    for path in (*(new / name for name in arriving), workspace / "arriving"):
        with path.open("rb+") as file:  # a full disk may show only now
            os.fsync(file.fileno())
    old.mkdir()
    for name in leaving:
        _move(folder / name, old / name)
    for name in arriving:
        _move(new / name, folder / name)


def _is_half_exchanged(folder: Path) -> bool:
    workspace = folder / _WORKSPACE
    began = os.path.isdir(workspace / "old") and os.path.exists(workspace / "new" / _KEYSTONE)
    return began and not os.path.lexists(folder / _KEYSTONE)


def _settle(folder: Path, workspace: Path) -> None:
    """Undo an exchange that began and did not end, and clear the workspace. It can itself be interrupted."""
    new, old, journal = workspace / "new", workspace / "old", workspace / "arriving"
    if _is_half_exchanged(folder):
        if journal.exists():
            for name in json.loads(journal.read_text()):
                if not (new / name).exists():
                    (folder / name).unlink(missing_ok=True)
            journal.unlink()
        for name in _files(old):
            _move(old / name, folder / name)
    for path in (old, new):
        if path.exists():
            shutil.rmtree(path)
    journal.unlink(missing_ok=True)


def _files(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    return sorted(names, key=lambda name: (name == _KEYSTONE, name))


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, destination)


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()


if __name__ == "__main__":
    restore(Path(sys.argv[1]).resolve(strict=True))
