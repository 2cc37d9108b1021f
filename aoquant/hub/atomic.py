"""Atomic saving: a checkpoint's files enter a folder all together or not at all, and its other files are left alone."""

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
_COMMIT_FILE = "config.json"  # no engine loads a folder without it, so it is moved out first and in last


def output_path(name: str | os.PathLike[str]) -> Path:
    """The output folder, checked to be writable or creatable. Nothing is changed."""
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
    if not _is_half_committed(folder):
        return
    remedy = "Save the model again."
    if (folder / _WORKSPACE / "old" / _COMMIT_FILE).exists():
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
    """An empty staging folder. On exit its files move to `folder`, and those that `obsolete` names there are deleted.

    Nothing of the old checkpoint is touched until the new one is on the disk. The commit is a series of renames that
    is rolled back if it is interrupted, or by the next save or `restore` if the process was killed.
    """
    with _workspace(folder) as workspace:
        (workspace / "new").mkdir()
        yield workspace / "new"
        _commit(folder, workspace, obsolete(workspace / "new"))


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` on exit, once it is whole and on the disk."""
    with _workspace(path.parent) as workspace:
        (workspace / "new").mkdir()
        yield (draft := workspace / "new" / path.name)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(draft, path)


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
        _roll_back(folder, workspace)
        cleanup.callback(_roll_back, folder, workspace)
        yield workspace


def _commit(folder: Path, workspace: Path, obsolete: Iterable[str]) -> None:
    new, old = workspace / "new", workspace / "old"
    incoming = _files(new)
    outgoing = [name for name in dict.fromkeys([_COMMIT_FILE, *incoming, *obsolete]) if os.path.lexists(folder / name)]
    if in_the_way := [name for name in outgoing if (folder / name).is_dir()]:
        raise IsADirectoryError(f"{folder / in_the_way[0]} is a folder, where the checkpoint needs a file.")
    (workspace / "arriving").write_text(json.dumps(incoming))
    for path in (*(new / name for name in incoming), workspace / "arriving"):
        with path.open("rb+") as file:  # a full disk may show only now
            os.fsync(file.fileno())
    old.mkdir()
    for name in outgoing:
        _move(folder / name, old / name)
    for name in incoming:
        _move(new / name, folder / name)


def _is_half_committed(folder: Path) -> bool:
    workspace = folder / _WORKSPACE
    began = os.path.isdir(workspace / "old") and os.path.exists(workspace / "new" / _COMMIT_FILE)
    return began and not os.path.lexists(folder / _COMMIT_FILE)


def _roll_back(folder: Path, workspace: Path) -> None:
    """Roll back an unfinished commit, and clear the workspace. It is safe to interrupt."""
    new, old, manifest = workspace / "new", workspace / "old", workspace / "arriving"
    if _is_half_committed(folder):
        if manifest.exists():
            for name in json.loads(manifest.read_text()):
                if not (new / name).exists():
                    (folder / name).unlink(missing_ok=True)
            manifest.unlink()
        for name in _files(old):
            _move(old / name, folder / name)
    for path in (old, new):
        if path.exists():
            shutil.rmtree(path)
    manifest.unlink(missing_ok=True)


def _files(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    return sorted(names, key=lambda name: (name == _COMMIT_FILE, name))


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, destination)


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()


if __name__ == "__main__":
    restore(Path(sys.argv[1]).resolve(strict=True))
