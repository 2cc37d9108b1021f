"""Checkpoint formats: between a module's tensors on disk and a `Weight`."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path

import torch

from aoquant.core.spec import Spec
from aoquant.formats import bitsandbytes, compressed_tensors_writer, modelopt
from aoquant.formats.auto_round import AutoRound
from aoquant.formats.awq import Awq, AwqWriter
from aoquant.formats.base import Format, Writer
from aoquant.formats.compressed_tensors import CompressedTensors
from aoquant.formats.compressed_tensors_writer import CompressedTensorsWriter
from aoquant.formats.fp8 import Fp8
from aoquant.formats.gptq import Gptq, GptqV2Writer, GptqWriter
from aoquant.formats.module_tensors import FormatError
from aoquant.formats.mxfp4 import Mxfp4
from aoquant.formats.native import Native, NativeWriter
from aoquant.formats.quant_config import Settings, read_json
from aoquant.formats.torchao import TorchAo

__all__ = [
    "CONFIG_FILES",
    "QUANTIZATIONS",
    "WRITTEN",
    "Format",
    "FormatError",
    "Writer",
    "detect",
    "from_config",
    "plan",
    "read_json",
    "written_name",
]

_MERGED_FILES = ("config.json", "quantize_config.json", "quant_config.json")
CONFIG_FILES = (*_MERGED_FILES, modelopt.SIDE_FILE)
_READERS: dict[str, type[Format]] = {
    "awq": Awq,
    "awq_marlin": Awq,
    "gptq": Gptq,
    "gptq_marlin": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp8": Fp8,
    "mxfp4": Mxfp4,
    "auto-round": AutoRound,
    "modelopt": modelopt.ModelOpt,
    "bitsandbytes": bitsandbytes.BitsAndBytes,
    "torchao": TorchAo,
    Native.method: Native,
}
_WRITERS: dict[str, type[Writer]] = {
    "compressed-tensors": CompressedTensorsWriter,
    "awq": AwqWriter,
    "gptq": GptqWriter,
    "gptq_v2": GptqV2Writer,
    "bitsandbytes": bitsandbytes.BitsAndBytesWriter,
    "native": NativeWriter,
}
QUANTIZATIONS = tuple(_READERS)  # what -q takes
WRITTEN = tuple(_WRITERS)

# Configs from before `quant_method` show their method by their other keys.
_IDENTIFYING_KEYS = {
    "compressed-tensors": ("config_groups",),
    "gptq": ("desc_act", "sym", "damp_percent", "true_sequential", "static_groups", "checkpoint_format"),
    "awq": ("zero_point", "q_group_size", "w_bit", "version"),
}
_QUANTIZED_ENDINGS = (
    ".qweight",
    ".weight_packed",
    ".weight_scale",
    "_scale_inv",
    "_proj_blocks",
    ".absmax",
    "_qdata",
    ".weight_spec",
)


def detect(
    folder: str | PathLike[str],
    quantization: str | None = None,
    keys: Collection[str] = (),
    *,
    metadata: Mapping[str, str] | None = None,
    warn: bool = True,
) -> Format | None:
    """The format that a folder's `CONFIG_FILES` describe, or None for a float checkpoint.

    `quantization` is the user's `-q`, and is only checked. `keys` are the checkpoint's tensor names: with them,
    quantized tensors that have no config, or another format's config, are an error here, and unknown settings get
    a warning unless `warn` is off. `metadata` is that of the safetensors headers, where torchao describes its tensors.
    """
    asked = _requested_reader(quantization)
    sources = _sources(Path(folder))
    example = next((key for key in keys if key.endswith(_QUANTIZED_ENDINGS)), None)
    if not sources and (example or asked):  # a float copy of a ModelOpt checkpoint may still have its side file
        sources = modelopt.side_file(Path(folder))
    if not sources:
        if example:
            raise FormatError(
                f"{folder} holds quantized tensors, such as {example}, but its quantization config is missing: "
                f"no quantization_config in config.json, and none of {', '.join(CONFIG_FILES[1:])}. Restore it."
            )
        if asked:
            raise FormatError(
                f"the quantization {quantization!r} was asked for, but {folder} has no quantization config. "
                "To quantize a float model, give a config string such as 'int4wo-128' as torchao_config instead."
            )
        return None
    settings = Settings(sources)
    by_file = "gptq" if "quantize_config.json" in sources else "awq" if "quant_config.json" in sources else ""
    found = _build(settings, asked, by_file)
    found.metadata = metadata or {}
    if keys and found.expects_tensors and not found.has_tensors(keys):
        held = f"it has {example} instead" if example else "if its weights are float, remove the quantization config"
        raise settings.error(f"the method is {found.method}, but the checkpoint has no such tensors; {held}")
    return _warn_of_unread(found, settings) if keys and warn else found


def from_config(config: Mapping[str, object], quantization: str | None = None) -> Format:
    """The format that a `quantization_config` describes."""
    settings = Settings({"quantization_config": config})
    return _warn_of_unread(_build(settings, _requested_reader(quantization), ""), settings)


def plan(
    format: str | None,
    specs: Mapping[str, Spec],
    dtype: torch.dtype,
    floats: Collection[str] = (),
    tables: Collection[str] = (),
) -> Writer:
    """The writer of a model in one of the `WRITTEN` formats, or None for the usual one, made before any weight is.

    `specs` has every quantized matrix by its module's name in the checkpoint, with each expert as a module of its own.
    `floats` names the modules that an engine could take for quantized but which stay float: every other linear layer,
    the routers, and the output head even if it is tied. `dtype` is the model's. `tables` are the quantized embeddings.
    """
    name = written_name(format) or _usual_format(specs.values(), tables)
    if not specs:
        raise FormatError("the model has no quantized weights to write: quantize it first, or use save_pretrained")
    writer = _WRITERS[name](specs, dtype, floats)
    if tables and not writer.holds_tables:
        raise FormatError(
            f"{name} cannot hold {next(iter(tables))}, a quantized embedding table. Use "
            f"format={_usual_format(specs.values(), tables)!r}, or leave the table float with exclude=."
        )
    writer.tables = tables
    return writer


def _usual_format(specs: Collection[Spec], tables: Collection[str]) -> str:
    if not any(map(compressed_tensors_writer.why_not, specs)):
        return "compressed-tensors"
    return "native" if tables or any(map(bitsandbytes.why_not, specs)) else "bitsandbytes"


def written_name(format: str | None) -> str | None:
    """A format's canonical name in `WRITTEN`, so that a mistake is found before a model is loaded."""
    if format is None:
        return None
    if (name := _canonical(format, _WRITERS)) is None:
        raise FormatError(f"the format {format!r:.60} is not written. The formats are {', '.join(WRITTEN)}, gguf.")
    return name


def _canonical(name: str, known: Collection[str]) -> str | None:
    plain = str(name).strip().lower().replace("-", "_")
    return next((each for each in known if each.replace("-", "_") == plain), None)


def _requested_reader(quantization: str | None) -> type[Format] | None:
    if quantization is None or str(quantization).strip().lower() in ("", "none"):
        return None
    if (name := _canonical(quantization, _READERS)) is None:
        raise FormatError(
            f"unknown quantization {quantization!r:.60}. It names a checkpoint's format: {', '.join(QUANTIZATIONS)}. "
            "A config string such as 'int4wo-128' goes in torchao_config."
        )
    return _READERS[name]


def _sources(folder: Path) -> Mapping[str, object]:
    """Each quantization config in the folder, by file name."""
    sources: dict[str, object] = {name: read_json(folder / name) for name in _MERGED_FILES if (folder / name).is_file()}
    model = Settings({"config.json": sources.pop("config.json", {})})
    for part in (model, Settings({"config.json": model.mapping("text_config")})):
        if config := part.mapping("quantization_config") or part.mapping("compression_config"):
            if modelopt.describes(config):
                config = {**modelopt.flattened(config), "quant_method": modelopt.ModelOpt.method}
                sources |= modelopt.side_file(folder)
            return {"config.json": config, **sources}
    return sources


def _build(settings: Settings, asked: type[Format] | None, fallback: str) -> Format:
    identified = (method for method, keys in _IDENTIFYING_KEYS.items() if any(key in settings for key in keys))
    method = settings.word("quant_method") or settings.word("method") or next(identified, fallback)
    if (name := _canonical(method, _READERS)) is None:
        problem = f"the quantization method {method!r:.60} is not read" if method else "quant_method is missing"
        methods = dict.fromkeys(reader.method for reader in _READERS.values())
        raise settings.error(f"{problem}. The methods are {', '.join(methods)}.")
    reader = _READERS[name]
    if asked and asked is not reader:
        raise FormatError(
            f"the quantization {asked.method} was asked for, but {settings.where} says that the checkpoint is "
            f"{reader.method}. Leave the option out: the format is detected."
        )
    return reader.from_settings(settings)


def _warn_of_unread(format: Format, settings: Settings) -> Format:
    if format.unread:
        more = f" and {len(format.unread) - 20:,} more" if len(format.unread) > 20 else ""
        format.notes.append(
            f"{settings.where} has {format.method} settings that aoquant does not know and does not follow: "
            f"{', '.join(format.unread[:20])}{more}. If they change what the tensors mean, the weights are wrong"
        )
        warnings.warn(f"{format.notes[-1]}: check the model's answers.", stacklevel=3)
    return format
