"""Encoding repair: a model's text files as plain UTF-8, however an editor or a shell has saved them.

A byte-order mark makes transformers fail on a JSON file, and quietly becomes part of a vocabulary or of every prompt.
"""

from __future__ import annotations

import atexit
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from aoquant.hub import repo
from aoquant.utils import texts

_VOCAB_SUFFIXES = (".txt", ".codes")  # a token or a merge on each line


def repaired(path: Path) -> bytes | None:
    """The file as plain UTF-8, or None if it is that already or is not text."""
    if path.suffix not in (".json", ".jinja", *_VOCAB_SUFFIXES) or not path.is_file():
        return None
    # A tokenizer that was saved in a code page has lost characters.
    text = texts.read_config(path, legacy=path.suffix == ".json" and not repo.is_tokenizer_file(path.name))
    if path.suffix == ".jinja" and "\0" in text:
        raise ValueError(f"{path} has a NUL byte, so its encoding cannot be determined. Save it as UTF-8.")
    if path.suffix in _VOCAB_SUFFIXES:
        if not re.search(r"(?<!\r)\n", text):  # or else a carriage return is part of a token
            text = re.sub(r"\r\n?", "\n", text)
        text = text.rstrip("\n") + "\n" if text.endswith("\n") else text
    return None if (data := text.encode()) == path.read_bytes() else data


def view(folder: Path, names: Iterable[str]) -> Path:
    """The folder, or a temporary mirror of it with these files repaired, which lasts as long as the process."""
    if not (repairs := {name: data for name in names if (data := repaired(folder / name)) is not None}):
        return folder
    mirror = Path(tempfile.mkdtemp(prefix="aoquant-"))
    atexit.register(shutil.rmtree, mirror, ignore_errors=True)
    _mirror(folder, mirror, {folder / name: data for name, data in repairs.items()})
    return mirror


def _mirror(source: Path, target: Path, repairs: dict[Path, bytes]) -> None:
    for path in source.iterdir():
        new = target / path.name
        if path in repairs:
            new.write_bytes(repairs[path])
        elif any(path in other.parents for other in repairs):
            new.mkdir()
            _mirror(path, new, repairs)
        else:
            try:
                new.symlink_to(path.absolute(), path.is_dir())
            except OSError:  # Windows keeps symbolic links for developers
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, new)
