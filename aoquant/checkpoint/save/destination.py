"""The folder that a save writes to: which of its files are the old checkpoint's, and which are the user's own."""

from __future__ import annotations

import filecmp
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from aoquant import formats
from aoquant.hub import repo, tensor_files

# Every loader takes these for part of a checkpoint.
_CHECKPOINT_FILES = (tensor_files.SINGLE, tensor_files.INDEX, *formats.CONFIG_FILES)
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", tensor_files.INDEX)
_VOCAB_FILES = ("vocab.txt", "vocab.json", "merges.txt", "bpe.codes")  # names that any project may use


class Destination:
    """The output folder. It raises if a checkpoint would replace, or be confused with, files of another kind."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
        config = _json(folder / "config.json")
        has_config = (
            "transformers_version" in config
            or ("model_type" in config and bool(config.keys() & {"architectures", "auto_map"}))
            or (has_weights and str(config.get("model_type")) in CONFIG_MAPPING)  # any project may have a model_type
        )
        self.has_checkpoint = has_config and has_weights
        for name in _CHECKPOINT_FILES:
            if (folder / name).exists() and not (has_config if name == "config.json" else self.has_checkpoint):
                raise self._conflict(name)

    def wanted(self, extras: Mapping[str, Path], keep: bool = False) -> dict[str, Path]:
        """The files to copy, less those that were saved here first. With `keep`, an old checkpoint's stay too."""
        if self.has_checkpoint and not keep:
            return dict(extras)
        tokenizer = has_tokenizer(self.folder)
        return {
            name: path
            for name, path in extras.items()
            if not (tokenizer if repo.is_tokenizer_file(name) else (self.folder / name).exists())
        }

    def check(self, incoming: Mapping[str, Path]) -> None:
        """Refuse to write these files, by their names here, over different ones of the user's."""
        for name, path in incoming.items():
            present = self.folder / name
            if present.is_file() and not self._is_replaceable(name) and not filecmp.cmp(present, path, shallow=False):
                raise self._conflict(name)

    def obsolete(self, new: Path, keep_companions: bool) -> list[str]:
        """The old checkpoint's files that would be taken for part of the one in `new`, which is checked first."""
        self.check({path.relative_to(new).as_posix(): path for path in new.rglob("*") if path.is_file()})
        if not self.has_checkpoint:
            return []
        names = [*_CHECKPOINT_FILES, "generation_config.json", *self._shards()]
        if not keep_companions and any(map(repo.is_tokenizer_file, repo.companions(new, stages=False))):
            names += filter(self._is_replaceable, repo.companions(self.folder, stages=False))
        return names

    def _shards(self) -> Iterable[str]:
        try:
            return [
                name for name in tensor_files.shards(self.folder / tensor_files.INDEX) if name.endswith(".safetensors")
            ]
        except (OSError, ValueError):
            if not (self.folder / tensor_files.INDEX).exists():
                return []
        # The index is damaged.
        return [
            name
            for name in os.listdir(self.folder)
            if (shard := tensor_files.SHARD.fullmatch(name)) and shard[1] == "model"
        ]

    def _is_replaceable(self, name: str) -> bool:
        if name in _VOCAB_FILES:
            return has_tokenizer(self.folder) and self._is_tokenizers_own(name)
        if self.has_checkpoint or name == "config.json":
            return True
        if name == "generation_config.json":
            return "transformers_version" in _json(self.folder / name)
        return has_tokenizer(self.folder) and (repo.is_tokenizer_file(name) or name in repo.PROCESSOR_FILES)

    def _is_tokenizers_own(self, name: str) -> bool:
        """Whether a vocab or merges file repeats tokenizer.json, but for special tokens, or is the only such file."""
        if not (self.folder / "tokenizer.json").exists():
            return True
        model = _json(self.folder / "tokenizer.json").get("model") or {}
        lines = (self.folder / name).read_text("utf-8-sig", "replace").rstrip("\n").split("\n")
        if not name.startswith("vocab"):
            return math.isclose(
                len(lines) - lines[0].startswith("#version"), len(model.get("merges") or ()), rel_tol=0.01
            )
        vocabulary = model.get("vocab")
        tokens = _json(self.folder / name) if name == "vocab.json" else lines
        return isinstance(vocabulary, dict) and len(vocabulary.keys() & set(tokens)) > 0.9 * len(vocabulary)

    def _conflict(self, name: str) -> FileExistsError:
        return FileExistsError(
            f"{self.folder / name} is not part of a model's checkpoint, and a checkpoint would replace it or take it "
            "for its own. Nothing was changed. Move the file, or choose another folder."
        )


def has_tokenizer(folder: Path) -> bool:
    """Whether a tokenizer was saved here, and not only some other file under one of its names."""
    return bool(_json(folder / "tokenizer_config.json")) or "model" in _json(folder / "tokenizer.json")


def has_other_vocabulary(folder: Path, other: Path) -> bool:
    first, second = ((_json(each / "tokenizer.json").get("model") or {}).get("vocab") for each in (folder, other))
    return bool(first and second and first != second)


def require_other_folder(destination: Path, name: str | os.PathLike[str]) -> None:
    """Refuse to convert the model `name` into the folder that holds its weights, however either is spelled."""
    real, source = destination.resolve(), Path(name).expanduser()
    folders = [source, *(path.resolve().parent for path in source.glob("*.safetensors"))] if source.is_dir() else []
    if real.exists() and any(folder.exists() and real.samefile(folder) for folder in folders):
        raise ValueError(f"{destination} is the model's own folder, whose weights would be lost. Write to another.")
    if any(path.name == "snapshots" and path.parent.name.startswith("models--") for path in real.parents):
        raise ValueError(
            f"{destination} is a model's own folder in the hub's cache, whose weights would be lost. Write to another."
        )


def _json(path: Path) -> dict[str, Any]:
    """A file's JSON object, or an empty one if it holds anything else."""
    with suppress(OSError, ValueError):
        return formats.read_json(path)
    return {}
