"""`save`: a model as a checkpoint that other engines load."""

from __future__ import annotations

import copy
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save

from aoquant.checkpoint.save import diffusion as diffusion_saver
from aoquant.checkpoint.save.destination import Destination, has_other_vocabulary
from aoquant.checkpoint.save.export import Contents, Export, parse_size
from aoquant.checkpoint.save.gguf.writer import GgufExport, is_gguf, output_file, warn_if_named_gguf
from aoquant.core.weight import Weight
from aoquant.hub import repo, text_repair
from aoquant.hub.atomic import output_path, replacing, require_room, restore
from aoquant.hub.model_config import clear_tie_flag
from aoquant.hub.tokenizer import load_tokenizer
from aoquant.models import diffusion
from aoquant.models.origin import sole_branch_folder, source_folder
from aoquant.models.structure import foreign_type, require_whole
from aoquant.nn.tensor import QuantTensor
from aoquant.utils.compat.torch import ORIGINAL_MODULE
from aoquant.utils.compat.transformers import ignored_on_save

SHARD_SIZE = "2GB"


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
            It may also be a diffusers pipeline or model.
        folder: Where to write. It is made if need be.
        format: `"compressed-tensors"`, `"bitsandbytes"`, `"native"`, `"awq"`, `"gptq"` or `"gptq_v2"`. The default is
            the first of these that has the model's element types. `"gguf"` writes one file for llama.cpp instead:
            model.gguf in the folder, or `folder` itself if it ends in .gguf.
        tokenizer: A tokenizer or processor to write, instead of the files that the model was loaded with.
        max_shard_size: Such as `"2GB"`. It is also the memory that saving takes.

    Raises:
        ValueError: If the format cannot hold the weights exactly. It names the format that can.
        FileExistsError: If a file in the folder is no part of a checkpoint, and would be replaced.
    """
    model = getattr(model, ORIGINAL_MODULE, model)
    if diffusion.is_pipeline(model) or diffusion.is_model(model):
        if tokenizer is not None:
            raise TypeError("a diffusers pipeline saves its own tokenizers. Leave tokenizer= out.")
        return diffusion_saver.save(model, folder, format, max_shard_size)
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"save takes a transformers model, not a {type(model).__name__}. A SentenceTransformer's own save works, "
            "a PEFT model must be merged first, and for any other module there is torch.save(model.state_dict())."
        )
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer= takes a loaded tokenizer or processor, not a {type(tokenizer).__name__}")
    source = source_folder(model)
    is_unknown = tokenizer is None and source is None and bool(model.name_or_path)
    latest = sole_branch_folder(model) if is_unknown else None
    contents = contents_of(model, source=source)
    if is_gguf(format):
        path = output_file(folder)
        if tokenizer is None and (found := source or latest):
            tokenizer = load_tokenizer(str(model.name_or_path), found)
        for note in GgufExport(contents, tokenizer).write(path):
            warnings.warn(f"{note}.", stacklevel=2)
    else:
        warn_if_named_gguf(folder)
        files = companions(source or latest)
        extras = {name: path for name, path in files.items() if tokenizer is None or not repo.is_tokenizer_file(name)}
        write(contents, folder, format, max_shard_size, extras, tokenizer)
    if latest:
        warnings.warn(
            f"the tokenizer that was saved is the latest of {model.name_or_path}, because the model's files are not in "
            "the hub's default cache. If you loaded an older commit or a pull request, pass tokenizer=.",
            stacklevel=2,
        )
    elif is_unknown:
        warnings.warn(
            f"no tokenizer was saved, because the files of {model.name_or_path} were not found (as with "
            "cache_dir=), or it is not clear which revision the model is. Pass tokenizer=, or load with aoquant.load.",
            stacklevel=2,
        )


def companions(source: Path | None) -> dict[str, Path]:
    """The files to copy from a model's old folder to its new one."""
    return {name: source / name for name in (*repo.companions(source), *repo.tokenizer_code(source))} if source else {}


def check_folder(folder: Path, extras: Mapping[str, Path], nbytes: int) -> None:
    """Refuse, before any long work, a folder where `write` would harm the user's files or run out of room."""
    restore(folder)
    destination = Destination(folder)
    destination.check(destination.wanted(extras))
    require_room(folder, nbytes)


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
    """Write a checkpoint, with copies of the `extras`. Returns the format's notes, none of which reports a loss."""
    path, shard_size = output_path(folder), parse_size(max_shard_size)
    export = Export(contents, format, original_names)
    check_folder(path, extras, export.nbytes)
    destination = Destination(path)
    wanted = destination.wanted(extras, keep_companions)
    repairs = {name: text_repair.repaired(file) for name, file in wanted.items()}  # other engines read only plain UTF-8
    is_embedding = any(name in extras or (path / name).exists() for name in repo.EMBEDDING_FILES)
    with replacing(path, lambda new: Destination(path).obsolete(new, keep_companions)) as new:
        export.write(new, shard_size)
        for name, file in wanted.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(repairs[name] or file.read_bytes())
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
        _write_configs(export, new, is_embedding)
    if "tokenizer.json" in extras.keys() - wanted.keys() and has_other_vocabulary(
        path, extras["tokenizer.json"].parent
    ):
        export.warnings.append(f"the tokenizer that was in {path} is kept, and its vocabulary is not the model's own.")
    for warning in export.warnings:
        warnings.warn(warning, stacklevel=3)
    notes = export.writer.notes if export.writer else []
    for note in notes:
        logging.getLogger("aoquant").info("%s: %s", path, note)
    return notes


def _write_configs(export: Export, folder: Path, is_embedding: bool) -> None:
    contents, writer, model = export.contents, export.writer, export.contents.model
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    for part in (config.get_text_config(), config):
        vars(part).pop("quantization_config", None)
    if writer:
        config.quantization_config = writer.config
        if writer.name == "compressed-tensors" and (is_embedding or not model.can_generate()):
            # transformers otherwise unpacks in a forward hook, which sentence-transformers' direct call bypasses.
            config.quantization_config |= {"dequantize": True}
    export.carried.clear_lost_drafts(config)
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


def contents_of(model: Any, state: Mapping[str, Tensor] | None = None, source: Path | None = None) -> Contents:
    require_whole(model, "saved")
    if getattr(model, "peft_config", None):
        raise ValueError("the model has PEFT adapters. Merge them first, or save them alone with save_pretrained.")
    if getattr(model, "hf_quantizer", None):
        raise ValueError("another library's quantizer loaded this model. To convert it, load it with aoquant.load.")
    own = model.state_dict(keep_vars=True)
    state = own if state is None else state
    ties, ignored = model.all_tied_weights_keys, ignored_on_save(model) or ()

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

    def is_tied_copy(name: str) -> bool:
        if ties.get(name) not in state:
            return False
        if not (own[name].is_meta or own[ties[name]].is_meta):
            return own[name] is own[ties[name]]
        pair = fetch(name), fetch(ties[name])  # offloading hides that they are one tensor
        return not any(isinstance(tensor, QuantTensor) for tensor in pair) and pair[0].cpu().equal(pair[1].cpu())

    names, specs = [name for name in state if name not in ignored and not is_tied_copy(name)], {}
    for name in names:
        tensor = fetch(name)
        if isinstance(tensor, QuantTensor):
            specs[name] = tensor.spec
        elif (kind := foreign_type(tensor)) and not _is_plain_data(name, tensor):
            raise ValueError(
                f"{name} is a {kind}, which no format here holds. Quantize with a config string such as 'int8wo', or "
                "keep torchao's own tensors with torch.save(model.state_dict())."
            )
    return Contents(model, names, specs, weights, fetch, source)


def _is_plain_data(name: str, tensor: Tensor) -> bool:
    """Whether a tensor that is not float is a count, an index or a mask, and not the codes of another quantizer."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_floating_point():
        return False
    is_codes = "weight" in name.rpartition(".")[2] or (isinstance(tensor, nn.Parameter) and tensor.element_size() == 1)
    return tensor.ndim < 2 or tensor.dtype == torch.bool or not is_codes
