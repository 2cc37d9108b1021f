"""File stamps, which show that all of a checkpoint's files were read from one version of it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

Stamp = tuple[int, int, int] | None  # None where there is no such file


def stamp(path: Path) -> Stamp:
    """A file's size, mtime and ctime. The inode number is left out, since FUSE mounts change it."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps(folder: Path, names: Iterable[str]) -> dict[str, Stamp]:
    return {name: stamp(folder / name) for name in names}


def changed(folder: Path, before: Mapping[str, Stamp]) -> list[str]:
    """The names of the files that were written, replaced, added or removed since they were stamped."""
    return [name for name, known in before.items() if stamp(folder / name) != known]


def check_unchanged(folder: Path, before: Mapping[str, Stamp]) -> None:
    if names := changed(folder, before):
        raise changed_error(folder / names[0])


def changed_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} changed while the checkpoint was being read, so the model could be a mix of two. "
        "Wait until nothing is writing to the folder, and try again."
    )
