"""The checkpoint that a model in memory came from, and the tensors of it that the model does not hold as stored."""

from __future__ import annotations

import copy
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.file_download import repo_folder_name
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from aoquant import formats
from aoquant.core import lossless
from aoquant.core.weight import Weight
from aoquant.hub import file_stamps, repo, tensor_files
from aoquant.models.key_renaming import Incoming, Match
from aoquant.models.state import loaded_state, method_of
from aoquant.models.structure import sites
from aoquant.nn.tensor import QuantTensor
from aoquant.utils.compat.torch import version_of
from aoquant.utils.compat.transformers import COMMIT_HASH, WEIGHT_CONVERSIONS

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_SAMPLE = 4096  # elements of each tensor that are compared, to tell one checkpoint from another


class Origin:
    """A source checkpoint's tensors, matched with a model's parameters."""

    def __init__(self, model: Any, folder: Path) -> None:
        self.model, self.folder = model, folder
        self.files = tensor_files.open_folder(folder / tensor_files.main_file(os.listdir(folder), str(folder)))
        # aoquant's loader has warned of unknown settings already.
        keys, warn = self.files.entries.keys(), not loaded_state(model).source
        self.format = formats.detect(folder, None, keys, metadata=self.files.metadata, warn=warn)
        self._config = formats.read_json(folder / "config.json")
        transforms = getattr(model, WEIGHT_CONVERSIONS, None)
        self._names = Incoming(model, copy.deepcopy(transforms or get_model_conversion_mapping(model)))
        self._targets = {key: self._names.find(key) for key in self.files.entries}
        # The key of each parameter that is one stored tensor
        self.keys = {to.name: key for key, to in self._targets.items() if isinstance(to, Match) and not to.converter}

    @classmethod
    def open(cls, model: Any, folder: Path | None) -> Origin | None:
        """None if the folder's weights are gone, cannot be read, or have been replaced by another model's."""
        if recorded := loaded_state(model).source:  # with cache_dir=, the tokenizer's folder has no weights
            folder = Path(recorded)
        with suppress(OSError, ValueError):
            if folder:
                origin = cls(model, folder)
                return origin if _is_unchanged(model) or origin.fits() else None
        return None

    def fits(self) -> bool:
        """Whether the files look like this model's, of which a method or the user may have changed some tensors."""
        same, different = self.compare()
        return bool(same or not different)

    def compare(self) -> tuple[int, int]:
        """How many of the model's float tensors match the files, and how many differ for no known reason."""
        same = different = 0
        methods = {method_of(site.module, site.parameter) for site in sites(self.model)}
        rescaled = bool(methods & {"awq", "best"})  # they fold scales into the blocks' norms and biases
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name not in self.keys or tensor.is_meta or isinstance(tensor, QuantTensor) or not tensor.ndim:
                continue
            entry = self.files.entries[self.keys[name]]
            if entry.shape != tensor.shape or not {entry.dtype, tensor.dtype} <= {*_FLOATS} or not tensor.numel():
                continue
            rows = slice(len(tensor) // 2, len(tensor) // 2 + max(1, _SAMPLE * len(tensor) // tensor.numel()))
            stored, held = self.files.read(self.keys[name], box=[rows]), tensor.detach()[rows].cpu()
            if any(stored.to(dtype).to(held.dtype).equal(held) for dtype in _FLOATS):
                same += bool(stored.min() != stored.max())  # a norm of all ones could be any model's
            elif (tensor.is_inference() or not version_of(tensor)) and not (rescaled and re.search(r"\.\d+\.", name)):
                different += 1  # training would have raised its version counter
        return same, different

    def as_stored(self, key: str, tensor: Tensor) -> Tensor:
        """The stored tensor if loading has only cast it to make this one, and not to a dtype that was asked for."""
        entry = self.files.entries.get(key)
        if entry is None or entry.dtype == tensor.dtype or entry.dtype not in _FLOATS or entry.shape != tensor.shape:
            return tensor
        if entry.dtype == self._dtype != self.model.dtype:
            return tensor
        stored = self.files.read(key)
        return stored if stored.to(tensor.dtype).equal(tensor.cpu()) else tensor

    @cached_property
    def _dtype(self) -> torch.dtype | None:
        """The dtype that the checkpoint loads in by default."""
        for part in (self._config, self._config.get("text_config") or {}):
            if (dtype := getattr(torch, str(part.get("dtype") or part.get("torch_dtype")), None)) in _FLOATS:
                return dtype
        sizes: Counter[torch.dtype] = Counter()
        for key, entry in self.files.entries.items():
            if key.endswith("weight") and entry.dtype in _FLOATS:
                sizes[entry.dtype] += entry.nbytes
        return max(sizes, key=sizes.__getitem__, default=None)

    def unused(self) -> Iterator[tuple[str, dict[str, str], bool]]:
        """Each module with tensors that the model does not load: their keys by suffix, and if it is quantized."""
        modules: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for key, target in self._targets.items():
            if target is None and not (self.format and self.format.unused(key)):
                module, suffix = self.format.split(key) if self.format else key.rpartition(".")[::2]
                modules[module][suffix] = key
        for module, keys in sorted(modules.items()):
            dtypes = {suffix: self.files.entries[key].dtype for suffix, key in keys.items()}
            quantized = bool(self.format and self.format.is_quantized(dtypes))
            if quantized and (self._names.find(f"{module}.weight") or self._names.find(module)):
                continue
            if not self._is_dropped_layer(next(iter(keys.values()))):
                yield module, keys, quantized

    def _is_dropped_layer(self, key: str) -> bool:
        """Whether a key is of a layer past the model's last, other than an MTP layer that still follows it."""
        name = self._names.rename(key).name
        if not (beyond := self._names.layer_beyond(name)):
            return False
        layers, index = beyond
        is_mtp = len(layers) == self._layers and index < len(layers) + self._names.drafts
        return self.has_fewer_layers or not (is_mtp or self._names.is_ignored(name))

    @cached_property
    def _layers(self) -> int | None:
        text = self.model.config.get_text_config()
        stored = self._config.get("text_config") or self._config
        return stored.get("num_hidden_layers") or stored.get(text.attribute_map.get("num_hidden_layers"))

    @property
    def has_fewer_layers(self) -> bool:
        """Whether the model was loaded, or cut, to another number of layers than the checkpoint's."""
        return self._layers not in (None, getattr(self.model.config.get_text_config(), "num_hidden_layers", None))

    def weight(self, module: str, keys: dict[str, str]) -> Weight:
        """A quantized module of `unused`."""
        assert self.format is not None
        weight = self.format.read(module, {suffix: self.files.read(key) for suffix, key in keys.items()})
        return lossless.recall(weight, self.files.metadata.get(module))


def revision_of(model: Any) -> str | None:
    """The commit on the hub that a model was loaded from, if it was noted."""
    folder = Path(loaded_state(model).source or "")
    return folder.name if folder.parent.name == "snapshots" else getattr(model.config, COMMIT_HASH, None)


def folder_of(model: Any, offline: bool = False) -> Path | None:
    """The folder that a model was loaded from, if it can still be found."""
    known = Path(path) if (path := loaded_state(model).source) and Path(path).is_dir() else None
    # The hub's cache holds only what was asked for so far, which need not include the tokenizer.
    if known and (known.parent.name != "snapshots" or Path(model.name_or_path).is_dir()):
        return known
    revision = revision_of(model)
    if not revision and not path and model.name_or_path and (folder := cached_folder(model, offline)):
        return folder
    try:
        return repo.locate(model.name_or_path, revision=revision, local_files_only=offline)
    except (OSError, ValueError):
        return known


def source_folder(model: Any, offline: bool = False) -> Path | None:
    """The folder of the very revision that a model was loaded from, or None if that cannot be told."""
    name, state = model.name_or_path, loaded_state(model)
    if state.source and state.stamps and not _is_unchanged(model):
        with suppress(OSError, ValueError):
            if not Origin(model, Path(state.source)).fits():  # another model has taken its place
                return None
    if not name or revision_of(model) or state.source or os.path.isdir(os.path.expanduser(name)):
        return folder_of(model, offline)
    return cached_folder(model, offline)


def cached_folder(model: Any, offline: bool) -> Path | None:
    """The revision in the hub's cache that has a model's weights, unless several with different tokenizers do."""
    name, folders = model.name_or_path, []
    for snapshot in _snapshots_of(model):
        try:
            folders.append(repo.locate(name, revision=snapshot.name, local_files_only=offline))
        except (OSError, ValueError):
            folders.append(snapshot)
    companions = [{file: (folder / file).read_bytes() for file in repo.companions(folder)} for folder in folders]
    return folders[0] if folders and all(each == companions[0] for each in companions) else None


def sole_branch_folder(model: Any) -> Path | None:
    """The companion files of a hub model that was cached elsewhere, if its branches and tags are all one commit."""
    name = model.name_or_path
    if loaded_state(model).source or os.path.isdir(os.path.expanduser(name)):
        return None
    with suppress(Exception):  # the hub's client also raises its HTTP library's own errors
        refs = huggingface_hub.list_repo_refs(name)
        if len(commits := {ref.target_commit for ref in (*refs.branches, *refs.tags)}) == 1:
            folder = repo.locate(name, revision=commits.pop())
            return None if any(folder.glob("*.safetensors")) else folder  # cached weights have been ruled out
    return None


def _is_unchanged(model: Any) -> bool:
    """Whether the weights that `load` read are known to be as they were. Nothing is known of other models."""
    state = loaded_state(model)
    stamps = {name: stamp for name, stamp in state.stamps.items() if ".safetensors" in name}
    return bool(stamps and state.source and not file_stamps.changed(Path(state.source), stamps))


def _snapshots_of(model: Any) -> Iterator[Path]:
    """The cached revisions whose weights may be the model's."""
    if os.path.isdir(model.name_or_path):
        return
    try:
        repository = repo_folder_name(repo_id=model.name_or_path, repo_type="model")
    except ValueError:  # the path of a folder that is gone
        return
    for snapshot in sorted(Path(huggingface_hub.constants.HF_HUB_CACHE, repository).glob("snapshots/*")):
        try:
            if not Origin(model, snapshot).compare()[1]:
                yield snapshot
        except (OSError, ValueError):
            if any(snapshot.glob("pytorch_model*.bin")):  # which is not opened, so it cannot be ruled out
                yield snapshot
