"""Resolving a hub name or a path to a local folder, and the companion files: tokenizer, processor and pooling."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import tqdm

from aoquant.formats import CONFIG_FILES
from aoquant.hub import file_stamps, limits, tensor_files
from aoquant.hub.atomic import check_save_finished
from aoquant.hub.tensor_files import CheckpointError
from aoquant.utils import texts
from aoquant.utils.compat.diffusers import VERSION

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "source.spm", "target.spm", "qwen.tiktoken"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tiktoken.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
EMBEDDING_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_CONFIG_FILES = (*CONFIG_FILES, "generation_config.json")
PIPELINE_INDEX = "model_index.json"  # of a diffusers pipeline
_MODULE_FILES = ("config.json", "model.safetensors")  # in the folder of a pooling or dense module
_NO_GGUF = "aoquant writes GGUF for llama.cpp, and does not read it. Give the model that it was made from."
OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


class GatedModelError(PermissionError, FileNotFoundError):
    """A hub model that needs access. Callers may catch it as either of its bases."""


class DiffusersCheckpointError(CheckpointError):
    """A diffusers pipeline or model, where a transformers model is needed."""

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(
            f"{name} is for diffusers. Load it with aoquant.load in Python, and save it with aoquant.save."
        )
        self.folder = folder


class _DelayedBar(tqdm):
    """A progress bar that stays hidden while files come from the cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._shown_from = time.monotonic() + 2
        super().__init__(*args, **kwargs | {"delay": 2, "leave": False})

    def display(self, *args: Any, **kwargs: Any) -> Any:
        # `delay` alone does not hold back the refresh that a new description brings.
        return time.monotonic() >= self._shown_from and super().display(*args, **kwargs)


def locate(name: str | os.PathLike[str], *, code: bool = False, **options: Any) -> Path:
    """The folder of a model's config and tokenizer, fetched if `name` is on the hub. `code` adds its Python files."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"a hub name or a folder is needed, not a {type(name).__name__}. For a model in memory, use apply_quant."
        )
    text = os.fspath(name)
    path = Path(text).expanduser()
    if text and path.is_dir():
        check_save_finished(path)
        return path.resolve()
    if path.is_file():
        advice = _NO_GGUF if path.suffix.lower() == ".gguf" else "Give the folder that holds it and config.json."
        raise NotADirectoryError(f"{text} is a file. {advice}")
    patterns = [*_CONFIG_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES, *EMBEDDING_FILES, PIPELINE_INDEX]
    patterns += ["*.py"] if code else []
    try:
        folder = _fetch(text, patterns, options)
        if files := [f"{module}/{file}" for module in module_folders(folder) for file in _MODULE_FILES]:
            _fetch(text, files, options | {"revision": folder.name})
    except HFValidationError:
        raise FileNotFoundError(f"there is no folder {text!r:.200}, and it is not a hub name like org/model.") from None
    except GatedRepoError as error:
        raise _gated(text, error) from error
    except RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"there is no folder {text!r}, and the hub gives no model of that name. Check the spelling, and for a "
            "private model run `hf auth login`."
        ) from error
    except OSError as error:
        raise OSError(f"there is no folder {text!r}, and it could not be fetched from the hub: {error}") from error
    return folder


def weights(name: str | os.PathLike[str], folder: Path, **options: Any) -> Path:
    """The weights file or index in the `folder` that `locate` gave, with all its shards fetched."""
    if Path(name).expanduser().is_dir():
        return folder / tensor_files.main_file(os.listdir(folder), str(folder))
    name, options = os.fspath(name), options | {"revision": folder.name}
    offline = options.get("local_files_only") or huggingface_hub.is_offline_mode()
    try:
        _fetch(name, [tensor_files.SINGLE, tensor_files.INDEX], options)
        listing = os.listdir(folder)
        if not offline and not any(".safetensors" in file for file in listing):
            listing = huggingface_hub.list_repo_files(name, revision=folder.name, token=options.get("token"))
        main = folder / tensor_files.main_file(listing, f"the cached copy of {name}" if offline else name)
        if not main.exists():
            _fetch(name, [main.name], options)
        if absent := [shard for shard in tensor_files.shards(main) if not (folder / shard).exists()]:
            _fetch(name, absent, options, required=True)
    except GatedRepoError as error:  # some models keep only their weights behind the gate
        raise _gated(name, error) from error
    return main


def fetch_into(name: str | os.PathLike[str], folder: Path, patterns: list[str], **options: Any) -> None:
    """Fetch whichever of these files a hub model has, into the `folder` that `locate` gave."""
    if not Path(name).expanduser().is_dir():
        try:
            _fetch(os.fspath(name), patterns, options | {"revision": folder.name})
        except GatedRepoError as error:
            raise _gated(os.fspath(name), error) from error


def _fetch(name: str, patterns: list[str], options: dict[str, Any], required: bool = False) -> Path:
    given = {key: value for key, value in options.items() if value is not None}
    if huggingface_hub.is_offline_mode():
        given["local_files_only"] = True
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=_DelayedBar, **given))
    except LocalEntryNotFoundError as error:
        # Without the hub, a snapshot is called incomplete if it lacks any of these files. transformers caches only
        # those that it has needed, which for a model alone leaves out the tokenizer's.
        cached = getattr(error, "snapshot_path", None)
        if cached and not required and Path(cached, "config.json").is_file():
            return Path(cached)
        if isinstance(error.__cause__, GatedRepoError):
            raise error.__cause__ from None
        raise


def _gated(name: str, error: GatedRepoError) -> OSError:
    advice = " ".join(str(error).split())
    return GatedModelError(f"{name} is a gated model. Ask for access on its page, and run `hf auth login`. {advice}")


def stamps(folder: Path) -> dict[str, file_stamps.Stamp]:
    """The stamps of the checkpoint's files. Absent files are included, unless the hub's cache may yet fetch them."""
    names = [*_CONFIG_FILES, tensor_files.SINGLE, tensor_files.INDEX, *companions(folder, stages=False)]
    names += [path.name for path in folder.glob("*.safetensors.index*.json")]
    found = file_stamps.stamps(folder, names)
    return {name: stamp for name, stamp in found.items() if stamp or folder.parent.name != "snapshots"}


def modules(folder: Path) -> list[dict[str, Any]]:
    """A sentence-transformers model's modules, or none for another model."""
    path = folder / "modules.json"
    if not path.is_file():
        return []
    limits.check_nesting(path, text := texts.read_config(path, legacy=True))
    try:
        return [dict(module) for module in json.loads(text)]
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is not a JSON list of modules ({error}). Repair it, or get it again.") from None


def module_folders(folder: Path) -> list[str]:
    found = [str(module["path"]) for module in modules(folder) if module.get("path")]
    if outside := [path for path in found if Path(path).is_absolute() or ".." in Path(path).parts]:
        raise CheckpointError(f"{folder / 'modules.json'} names {outside[0]!r:.80}, which is outside its folder.")
    return found


def require_config(name: str | os.PathLike[str], folder: Path) -> None:
    config = limits.read_json(folder / "config.json") if (folder / "config.json").is_file() else None
    if "model_type" not in (config or ()) and ((folder / PIPELINE_INDEX).is_file() or VERSION in (config or ())):
        raise DiffusersCheckpointError(os.fspath(name), folder)
    if config is None:
        check_save_finished(folder)
        advice = f" {_NO_GGUF}" if any(folder.glob("*.gguf")) else ""
        raise CheckpointError(f"{os.fspath(name)} has no config.json, so it is not a transformers checkpoint.{advice}")


def companions(folder: Path, stages: bool = True) -> Iterator[str]:
    """The tokenizer, processor and sentence-transformers files that a folder has, as relative paths."""
    patterns = [*TOKENIZER_FILES, *PROCESSOR_FILES, *EMBEDDING_FILES]
    for pattern in patterns:
        yield from (path.relative_to(folder).as_posix() for path in folder.glob(pattern) if path.is_file())
    for module in module_folders(folder) if stages else ():
        yield from (
            f"{module}/{file}" for file in (*_MODULE_FILES, "pytorch_model.bin") if (folder / module / file).is_file()
        )


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in TOKENIZER_FILES)


def tokenizer_code(folder: Path) -> Iterator[str]:
    """The Python files that a folder's tokenizer is defined in."""
    path = folder / "tokenizer_config.json"
    classes = limits.read_json(path).get("auto_map") or [] if path.is_file() else []
    for reference in classes.get("AutoTokenizer", []) if isinstance(classes, dict) else classes:
        name = f"{str(reference).rpartition('.')[0]}.py"
        if "/" not in name and (folder / name).is_file():
            yield name
