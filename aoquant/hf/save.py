"""`save`: a model as a checkpoint that other engines load, and the same for `save_pretrained` and for files."""

from __future__ import annotations

import copy
import functools
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from aoquant import formats
from aoquant.hf import files, hub, plain
from aoquant.hf.activation import ScaledActivation
from aoquant.hf.folder import output_path, replacing
from aoquant.hf.plan import clear_tie_flag
from aoquant.hf.writing import Contents, Export, parse_size
from aoquant.structure import foreign_type, require_whole
from aoquant.tensor import QuantTensor
from aoquant.weight import Weight

SHARD_SIZE = "2GB"
_STALE = (files.SINGLE, files.INDEX, "generation_config.json", *formats.CONFIG_FILES)


def save(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    format: str | None = None,
    tokenizer: Any = None,
    max_shard_size: int | str = SHARD_SIZE,
) -> None:
    """Write a transformers model as safetensors, with its config, tokenizer and chat template.

    A checkpoint that is in the folder is replaced only once the new one is whole. Other files there are kept.

    Args:
        model: Quantized by any of aoquant's calls. A model with no quantized weight is written in float.
        folder: Where to write. It is made if need be.
        format: `"compressed-tensors"` (the default), `"awq"`, `"gptq"` or `"gptq_v2"`.
        tokenizer: A tokenizer or processor to write, instead of the files that the model was loaded with.
        max_shard_size: Such as `"2GB"`. It is also the memory that saving takes.

    Raises:
        ValueError: If the format cannot hold the weights exactly. It names the format that can.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"save takes a transformers model, not a {type(model).__name__}. A SentenceTransformer's own save works, "
            "a PEFT model must be merged first, and for any other module there is torch.save(model.state_dict())."
        )
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer= takes a loaded tokenizer or processor, not a {type(tokenizer).__name__}")
    source = hub.folder_of(model)
    extras = {
        name: path for name, path in companions(source).items() if tokenizer is None or not hub.is_tokenizer_file(name)
    }
    write(contents_of(model), folder, format, max_shard_size, extras, tokenizer)
    if tokenizer is None and source is None and model.name_or_path:
        warnings.warn(
            f"no tokenizer was saved, because the files of {model.name_or_path} were not found. Pass tokenizer=.",
            stacklevel=2,
        )


def companions(source: Path | None) -> dict[str, Path]:
    """The files to copy from a model's old folder to its new one."""
    return {name: source / name for name in (*hub.companions(source), *hub.tokenizer_code(source))} if source else {}


def write(
    contents: Contents,
    folder: str | os.PathLike[str],
    format: str | None,
    max_shard_size: int | str,
    extras: Mapping[str, Path],
    tokenizer: Any = None,
    *,
    original_names: bool = True,
    keep_companions: bool = False,
) -> list[str]:
    """Write a checkpoint, with copies of the `extras`. Returns the format's remarks, none of which is of a loss."""
    destination, shard_size = output_path(folder), parse_size(max_shard_size)
    export = Export(contents, format, original_names)
    repairs = {name: plain.repaired(path) for name, path in extras.items()}  # other engines read only plain UTF-8
    with replacing(destination, lambda new: _obsolete(destination, new, keep_companions)) as new:
        export.write(new, shard_size)
        for name, path in extras.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(repairs[name] or path.read_bytes())
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
        _write_configs(contents, export.writer, new)
    for warning in export.warnings:
        warnings.warn(warning, stacklevel=3)
    notes = export.writer.notes if export.writer else []
    for note in notes:
        logging.getLogger("aoquant").info("%s: %s", destination, note)
    return notes


def _write_configs(contents: Contents, writer: formats.Writer | None, folder: Path) -> None:
    model = contents.model
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    for part in (config.get_text_config(), config):
        vars(part).pop("quantization_config", None)
    if writer:
        config.quantization_config = writer.config
    ties = model.all_tied_weights_keys
    untied = {
        name
        for name, source in ties.items()
        if {name, source} <= {*contents.names} and (name in contents.specs) != (source in contents.specs)
    }
    if untied:
        clear_tie_flag(config, ties.keys() - untied)
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    # Not save_pretrained, which refuses settings that published generation configs have.
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)
    config.to_json_file(folder / "config.json", use_diff=True)


def _obsolete(folder: Path, new: Path, keep_companions: bool) -> Iterator[str]:
    """The files of an older checkpoint that would be taken for part of the new one."""
    yield from _STALE
    yield from (name for name in os.listdir(folder) if (shard := files.SHARD.fullmatch(name)) and shard[1] == "model")
    if not keep_companions and _has_tokenizer(new):
        yield from hub.companions(folder, stages=False)


def _has_tokenizer(folder: Path) -> bool:
    return any(map(hub.is_tokenizer_file, hub.companions(folder, stages=False)))


def contents_of(model: Any, state: Mapping[str, Tensor] | None = None) -> Contents:
    require_whole(model, "saved")
    if getattr(model, "peft_config", None):
        raise ValueError("the model has PEFT adapters. Merge them first, or save them alone with save_pretrained.")
    if getattr(model, "hf_quantizer", None):
        raise ValueError("another library's quantizer loaded this model. To convert it, load it with aoquant.load.")
    own = model.state_dict(keep_vars=True)
    state = own if state is None else state
    ties, ignored = model.all_tied_weights_keys, model._keys_to_ignore_on_save or ()

    def fetch(name: str) -> Tensor:
        if not state[name].is_meta:
            return state[name]
        module = model.get_submodule(name.rpartition(".")[0])
        if not has_offloaded_params(module):
            raise ValueError(f"{name} is on the meta device, with no values to save. Load the weights first.")
        with align_module_device(module, "cpu"):
            return model.get_parameter_or_buffer(name)

    def weights(name: str) -> Iterator[Weight]:
        tensor: Any = fetch(name)
        return tensor.matrices()

    def is_repeat(name: str) -> bool:
        if ties.get(name) not in state:
            return False
        if not (own[name].is_meta or own[ties[name]].is_meta):
            return own[name] is own[ties[name]]
        pair = fetch(name), fetch(ties[name])  # offloading hides that they are one tensor
        return not any(isinstance(tensor, QuantTensor) for tensor in pair) and pair[0].cpu().equal(pair[1].cpu())

    names, specs = [name for name in state if name not in ignored and not is_repeat(name)], {}
    for name in names:
        tensor = fetch(name)
        if isinstance(tensor, QuantTensor):
            specs[name] = tensor.spec
        elif kind := foreign_type(tensor):
            raise ValueError(
                f"{name} is a {kind}, which no format here holds. Quantize with a config string such as 'int8wo', or "
                "keep torchao's own tensors with torch.save(model.state_dict())."
            )
    return Contents(model, names, specs, weights, fetch)


@functools.cache
def wrap_save_pretrained() -> None:
    """Send `save_pretrained` here for a model that holds something of ours."""
    original = transformers.PreTrainedModel.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        ours = any(isinstance(parameter, QuantTensor) for parameter in self.parameters())
        ours = ours or _has_scaled_activations(self)
        adapters_only = getattr(self, "_hf_peft_config_loaded", False)
        return (_save_pretrained if ours and not adapters_only else original)(self, *args, **kwargs)

    transformers.PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]


def _save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = SHARD_SIZE,
    variant: str | None = None,
    *,
    save_original_format: bool = True,
    format: str | None = None,
    **_: Any,
) -> None:
    if push_to_hub or variant:
        raise ValueError("save_pretrained of a quantized model takes no variant or push_to_hub. Use model.push_to_hub.")
    if not is_main_process:
        return
    # Its callers often save a tokenizer of their own, before or after. So files that are there are kept, and the
    # model's tokenizer is written by transformers, in the very files that a later call replaces.
    folder, source, tokenizer = output_path(save_directory), hub.folder_of(model, offline=True), None
    if source and _has_tokenizer(source) and not _has_tokenizer(folder):
        with suppress(ValueError, OSError, ImportError):
            readable = plain.view(source, ["config.json", *hub.companions(source, stages=False)])
            tokenizer = transformers.AutoTokenizer.from_pretrained(readable, trust_remote_code=False)
    extras = {name: path for name, path in companions(source).items() if not hub.is_tokenizer_file(name)}
    extras = {name: path for name, path in extras.items() if not (folder / name).exists()}
    contents = contents_of(model, state_dict)
    # They cannot name a format, so what only one format holds goes back to that one.
    if format is None and any(spec.reordered for spec in contents.specs.values()):
        format = "gptq"
    elif format is None and contents.specs and _has_scaled_activations(model):
        format = "awq"
    options = {"original_names": save_original_format, "keep_companions": True}
    write(contents, folder, format, max_shard_size, extras, tokenizer, **options)


def _has_scaled_activations(model: Any) -> bool:
    return any(isinstance(module, ScaledActivation) for module in model.modules())
