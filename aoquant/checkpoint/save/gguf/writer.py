"""A model's text decoder, tokenizer and chat template as one GGUF file, with one parameter in memory at a time."""

from __future__ import annotations

import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aoquant.checkpoint.save.export import Contents
from aoquant.checkpoint.save.gguf import architectures, vocabulary
from aoquant.checkpoint.save.gguf.tensor_map import Part, TensorMap
from aoquant.formats import FormatError, gguf_blocks
from aoquant.hub.atomic import output_path, replacing_file, require_room
from aoquant.utils.progress import progress
from aoquant.utils.wording import some

_FLOAT_TYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
_FLOAT_DTYPES = {name: dtype for dtype, name in _FLOAT_TYPES.items()}


def is_gguf(format: str | None) -> bool:
    return str(format).strip().lower() == "gguf"


def warn_if_named_gguf(folder: str | os.PathLike[str]) -> None:
    if Path(folder).suffix.lower() == ".gguf":
        advice = "For a GGUF file, add format='gguf' or --format gguf."
        warnings.warn(f"{os.fspath(folder)} is to be a folder of safetensors. {advice}", stacklevel=3)


def output_file(name: str | os.PathLike[str]) -> Path:
    """The file itself if its name ends in .gguf, and otherwise model.gguf in that folder. Nothing is changed."""
    given = Path(name).expanduser()
    is_file = given.suffix.lower() == ".gguf" and not given.is_dir()
    path = output_path(given.parent) / given.name if is_file else output_path(name) / "model.gguf"
    if path.exists() and not _is_gguf_file(path):
        raise FileExistsError(f"{path} is not a GGUF file, and would be replaced. Move it, or choose another name.")
    return path


def _is_gguf_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in (b"GGUF", b"")


def _library() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise ImportError('writing GGUF needs the gguf package: pip install "aoquant[gguf]"') from error
    return gguf


class _Entry(NamedTuple):
    part: Part
    shape: tuple[int, ...]
    type: str  # GGML's


class GgufExport:
    """The constructor refuses what llama.cpp would not run as the model does, before any weight is read."""

    def __init__(self, contents: Contents, tokenizer: Any) -> None:
        self._gguf, self._contents, model = _library(), contents, contents.model
        self.notes: list[str] = []
        self._rounded: set[str] = set()
        self._architecture = architecture = architectures.architecture_of(model)
        decoder = getattr(model.model, "language_model", model.model)
        self._metadata = architectures.metadata(model, decoder, architecture, self.notes)
        tensor_map = TensorMap(decoder, architecture)
        self._rope_factors = tensor_map.rope_factors(self._metadata["attention.key_length"])
        self._entries = self._plan(tensor_map, "model." if decoder is model.model else "model.language_model.")
        if tokenizer is None:
            raise ValueError("a GGUF file holds the tokenizer, and this model's was not found. Pass tokenizer=.")
        inner = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
        ends = getattr(model.generation_config, "eos_token_id", None)
        ends = [ends] if isinstance(ends, int) else list(ends or ())
        self._vocabulary = vocabulary.vocabulary(inner, architecture, len(decoder.embed_tokens.weight), ends)
        self._templates = vocabulary.chat_templates(tokenizer) or vocabulary.chat_templates(inner)

    def _plan(self, tensor_map: TensorMap, prefix: str) -> dict[str, list[_Entry]]:
        model = self._contents.model
        state, names = model.state_dict(), self._contents.names
        text = [name for name in names if name.startswith((prefix, "lm_head."))]
        if len(text) < len(names):
            towers = {name.removeprefix("model.").partition(".")[0] for name in {*names} - {*text}}
            self.notes.append(f"the GGUF file has the text decoder alone, without {some(sorted(towers))}")
        if getattr(model.config.get_text_config(), "mtp_num_hidden_layers", 0):
            self.notes.append("the GGUF file has no draft (MTP) layer")
        parts = {name: tensor_map.parts(name.removeprefix(prefix), state[name].shape) for name in text}
        return {name: [self._entry(name, state[name], part) for part in parts[name]] for name in text}

    def _entry(self, name: str, tensor: Tensor, part: Part) -> _Entry:
        shape = list(tensor.shape[::2] if "conv1d" in name else tensor.shape)
        if part.rows is not None:
            shape[-min(2, len(shape))] = len(part.rows)
        if not (spec := self._contents.specs.get(name)):
            kind = "F32" if part.float32 else _FLOAT_TYPES.get(tensor.dtype, "F32")
            return _Entry(part, tuple(shape), kind)
        kind = gguf_blocks.block_type(name, spec)
        if part.columns is not None and (part.columns.view(-1, gguf_blocks.BLOCK).diff() != 1).any():
            raise FormatError(f"gguf cannot hold {name}: a block of 32 would span two heads. Exclude it.")
        return _Entry(part, tuple(shape), kind)

    def _nbytes(self, entry: _Entry) -> int:
        values, size = self._gguf.GGML_QUANT_SIZES[self._gguf.GGMLQuantizationType[entry.type]]
        return math.prod(entry.shape) // values * size

    def check_room(self, path: Path) -> None:
        require_room(path.parent, sum(self._nbytes(entry) for each in self._entries.values() for entry in each))

    @torch.no_grad()
    def write(self, path: Path) -> list[str]:
        """Returns the notes, each of which says what the file lacks."""
        self.check_room(path)
        with replacing_file(path) as draft:
            writer = self._gguf.GGUFWriter(draft, self._architecture.name)
            try:
                self._write_header(writer)
                if self._rope_factors is not None:
                    writer.write_tensor_data(self._rope_factors.numpy())
                for name in progress("Writing", len(self._entries), items=self._entries):
                    for data in self._packed(name) if name in self._contents.specs else self._floats(name):
                        writer.write_tensor_data(data.contiguous().view(torch.uint8).numpy())
            finally:
                writer.close()
        if self._rounded:
            self.notes.append(f"the scales of {some(sorted(self._rounded))} were rounded to float16, as GGUF has them")
        return self.notes

    def _write_header(self, writer: Any) -> None:
        gguf, entries = self._gguf, [entry for each in self._entries.values() for entry in each]
        blocks = [entry for entry in entries if entry.type not in _FLOAT_DTYPES] or entries
        main_type = Counter(entry.type for entry in blocks if len(entry.shape) > 1).most_common(1)[0][0]
        writer.add_type("model")
        writer.add_name(_short_name(self._contents.model.name_or_path))
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if main_type == "F32" else f"MOSTLY_{main_type}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        for prefix, values in (self._architecture.name, self._metadata), ("tokenizer.ggml", self._vocabulary):
            for key, value in values.items():
                adders.get(type(value), writer.add_array)(f"{prefix}.{key}", value)
        writer.add_chat_template(self._templates)
        if (factors := self._rope_factors) is not None:
            writer.add_tensor_info("rope_freqs.weight", factors.shape, np.dtype(np.float32), factors.nbytes)
        for entry in entries:
            kind = gguf.GGMLQuantizationType[entry.type]
            writer.add_tensor_info(entry.part.name, entry.shape, None, self._nbytes(entry), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    def _floats(self, name: str) -> Iterator[Tensor]:
        tensor = self._contents.floats(name).detach().cpu()
        tensor = tensor.squeeze(1) if "conv1d" in name else tensor
        for part, _, kind in self._entries[name]:
            values = tensor.to(_FLOAT_DTYPES[kind])
            values = values if part.rows is None else values.index_select(-min(2, values.ndim), part.rows)
            values = values if part.columns is None else values[:, part.columns]
            yield part.change(values) if part.change else values

    def _packed(self, name: str) -> Iterator[Tensor]:
        matrices = []
        for weight in self._contents.weights(name):
            blocks, rounded = gguf_blocks.pack(name, weight)
            matrices.append(blocks.cpu())
            if rounded:
                self._rounded.add(name)
        stack, size = torch.stack(matrices), gguf_blocks.BLOCK
        del matrices
        for part, _, _ in self._entries[name]:
            blocks = stack if part.rows is None else stack[:, part.rows]
            yield blocks if part.columns is None else blocks[:, :, part.columns[::size] // size]


def _short_name(name_or_path: str) -> str:
    """A hub name's last part or a folder's name, so that the file does not tell where its source lay."""
    path = Path(name_or_path)
    return path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
