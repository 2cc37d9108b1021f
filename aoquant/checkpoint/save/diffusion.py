"""Saving a diffusers model or pipeline. A quantized model is written in the native format, which `load` reads."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from aoquant import formats
from aoquant.checkpoint.save.export import Piece, parse_size, write_shards
from aoquant.hub.atomic import output_path, replacing, require_room, restore
from aoquant.models import diffusion
from aoquant.models.structure import foreign_type
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize.report import report
from aoquant.utils.compat.diffusers import CLASS_NAME, NAME_OR_PATH
from aoquant.utils.progress import progress

_WEIGHTS = [
    f"{stem}{ending}"
    for stem in ("model", "diffusion_pytorch_model")
    for ending in (".safetensors", ".safetensors.index.json", "-?????-of-?????.safetensors")
]


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(parameter, QuantTensor) for parameter in model.parameters())


def save(owner: Any, folder: str | os.PathLike[str], format: str | None, max_shard_size: int | str) -> None:
    """`owner` is a pipeline or a model. Its `save_pretrained` comes to `write` for each model that is quantized."""
    if str(format).strip().lower() not in ("none", "native"):
        raise formats.FormatError(f"a diffusers model is saved in the native format, not {format!r:.60}. Leave it out.")
    path = output_path(folder)
    if diffusion.is_pipeline(owner):
        for name, part in diffusion.components(owner).items():
            if diffusion.is_model(part) and is_quantized(part):
                _checked_state(part, path / name)
        require_room(path, report(owner).bytes_after)
    owner.save_pretrained(path, max_shard_size=parse_size(max_shard_size))


def write(model: Any, folder: str | os.PathLike[str], max_shard_size: int | str) -> None:
    """A model that is in the folder is replaced only once the new one is whole."""
    path, shard_size = output_path(folder), parse_size(max_shard_size)
    state = _checked_state(model, path)
    require_room(path, report(model).bytes_after)
    specs = {key.removesuffix(".weight"): each.spec for key, each in state.items() if isinstance(each, QuantTensor)}
    writer = formats.plan("native", specs, model.dtype)

    def pieces() -> Iterator[Piece]:
        for key in progress("Writing", len(state), items=state):
            tensor, module = state[key], key.removesuffix(".weight")
            if isinstance(tensor, QuantTensor):
                yield {f"{module}.{end}": value for end, value in writer.write(module, tensor.unpack()).items()}, {}
            else:
                yield {key: tensor}, {}

    with replacing(path, lambda _: [file.name for pattern in _WEIGHTS for file in path.glob(pattern)]) as new:
        write_shards(pieces(), new, shard_size)
        config = json.loads(model.to_json_string()) | {"quantization_config": writer.config}
        config.pop(NAME_OR_PATH, None)
        (new / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", "utf-8")


def _checked_state(model: Any, folder: Path) -> dict[str, Tensor]:
    """The tensors to write, if they and the folder allow it. Fused layers only repeat others, and are left out."""
    if getattr(model, "peft_config", None):
        raise ValueError("the model has LoRA adapters. Save them alone, and call unload_lora_weights() first.")
    restore(folder)
    in_the_way = [file for pattern in ("config.json", *_WEIGHTS) for file in folder.glob(pattern)]
    if in_the_way and not _holds_model(folder):
        raise FileExistsError(f"{in_the_way[0]} is not part of a diffusers model. Move it, or choose another folder.")
    fused = tuple(f"{path}.{name}." for path, each in model.named_modules() for name in diffusion.fused_layers(each))
    state = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith(fused)}
    for key, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(f"{key} is on the meta device, with no values to save. Turn offloading off first.")
        if isinstance(tensor, QuantTensor) and (tensor.ndim != 2 or not key.endswith(".weight")):
            raise ValueError(f"{key} is not a layer's matrix, and cannot be saved quantized. Exclude it.")
        if type(tensor) not in (Tensor, QuantTensor):
            raise ValueError(f"{key} is a {foreign_type(tensor)}, which is not saved. Quantize with a config string.")
    return state


def _holds_model(folder: Path) -> bool:
    try:
        return CLASS_NAME in formats.read_json(folder / "config.json")
    except (OSError, ValueError):
        return False
