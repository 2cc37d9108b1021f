"""A model's tensors as safetensors shards in a checkpoint format, with one shard in memory at a time."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from aoquant import formats
from aoquant.checkpoint.save.carried import Carried
from aoquant.core import lossless
from aoquant.core.budget import Budget
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.hub import tensor_files
from aoquant.models import families
from aoquant.models.key_renaming import Outgoing
from aoquant.models.origin import Origin
from aoquant.models.structure import CONVOLUTION, Site, consumers, is_table, sites
from aoquant.nn.scaled_activation import ScaledActivation
from aoquant.quantize.calibration import allocation
from aoquant.quantize.report import report
from aoquant.quantize.selection import Patterns
from aoquant.utils.progress import progress
from aoquant.utils.wording import some

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SMALL = 4096  # bytes, under which a format's fixed costs outweigh a matrix
Piece = tuple[dict[str, Tensor], dict[str, str]]  # tensors that stay in one shard, and their header metadata


@dataclass
class Contents:
    """A model's parameters, in memory or still in another checkpoint."""

    model: Any
    names: list[str]  # of all that is to be written
    specs: dict[str, Spec]  # of the quantized ones
    weights: Callable[[str], Iterable[Weight]]
    floats: Callable[[str], Tensor]
    source: Path | None = None  # the folder that the model was loaded from


class Export:
    """An export in one format. The constructor refuses what the format cannot hold, before any file is written."""

    def __init__(self, contents: Contents, format: str | None, original_names: bool = True) -> None:
        self.contents, model = contents, contents.model
        found = {site.name: site for site in sites(model)}
        self.names = Outgoing(model, (found[name] for name in contents.specs), original_names)
        self.modules = {name: self.names.modules(found[name]) for name in contents.specs}
        self.writer = None
        self.origin = Origin.open(model, contents.source)
        taken = {*contents.names, *(module for rows in self.modules.values() for row in rows for module in row)}
        self.carried = Carried(model, self.origin, taken, {spec.scheme for spec in contents.specs.values()})
        self.warnings = list(self.carried.warnings)
        self._oversized: list[str] = []
        if original_names and not self.names.original:
            self.warnings.append(
                "the layers are saved under transformers' own names, which other engines may not know, because the "
                "original checkpoint fuses or splits them."
            )
        self.activations = {path: each for path, each in model.named_modules() if isinstance(each, ScaledActivation)}
        self.folds: dict[str, tuple[str, bool]] = {}
        if contents.specs:
            planned = {
                module: replace(spec, out_features=spec.out_features // len(row))
                for name, spec in contents.specs.items()
                for row in self.modules[name]
                for module in row
            } | self.carried.specs
            floats: list[str] = []
            for name, site in found.items():
                linear = not is_table(site.module) and site.unsupported_reason != CONVOLUTION and site.tensor.ndim < 4
                if linear and name not in contents.specs:
                    # transformers matches a skip list against its own names, and other engines against the file's.
                    floats += [*(module for row in self.names.modules(site) for module in row), name]
            floats = list(dict.fromkeys(name.removesuffix(".weight") for name in (*floats, *self.carried.linears)))
            tables = [self.modules[name][0][0] for name in contents.specs if is_table(found[name].module)]
            self.writer = formats.plan(format, planned, model.dtype, floats, tables)
            if self.writer.name == "native" and format is None:
                self.warnings.append(
                    "no folder format that other engines read holds these weights, so they are saved in aoquant's "
                    "own. Load it with aoquant.load."
                )
            if lost := list(filter(self._hf_misreads, found.values())):
                self.warnings.append(
                    f"load this checkpoint with aoquant.load. transformers' own loader cannot read {lost[0].name} and "
                    "similar weights from a quantized checkpoint, and may leave them random."
                )
            clashes = _unfusable(planned, floats, by_scheme=self.writer.name == "compressed-tensors")
            if clashes and self.writer.name != "native":
                self.warnings.append(
                    "vLLM fuses q, k and v, and gate and up, and refuses or misreads them if they are not quantized "
                    f"alike, as in {some(clashes)}. aoquant.load reads them correctly."
                )
        elif format is not None:
            raise ValueError(
                f"the model has no quantized weight to write as {format}. Quantize it first, or leave the format out."
            )
        if self.writer is None or self.writer.name != "awq":
            self._fold_act_scales()

    @property
    def nbytes(self) -> int:
        """A close lower bound on the size of the shards."""
        state, size = self.contents.model.state_dict(), self.carried.nbytes
        matrices = [(1, spec) for spec in self.carried.specs.values()]
        for name in self.contents.names:
            if name in self.contents.specs:
                matrices.append((len(self.modules[name]), self.contents.specs[name]))
            elif name in state:
                size += state[name].numel() * min(state[name].element_size(), self.contents.model.dtype.itemsize)
        for count, spec in matrices:
            groups = spec.in_features // (spec.scheme.group_size or spec.in_features)
            size += count * spec.out_features * (spec.in_features * spec.scheme.bits // 8 + groups)
        return size

    def _hf_misreads(self, site: Site) -> bool:
        """Whether transformers misreads it. It unpacks `nn.Linear`, and experts with a rule if all are quantized."""
        quantized, format = site.name in self.contents.specs, self.writer and self.writer.name
        if format == "bitsandbytes":
            return quantized and not isinstance(site.module, nn.Linear)
        if format != "compressed-tensors":
            return False
        if site.tensor.ndim != 3:
            return quantized and not isinstance(site.module, nn.Linear)
        if type(site.module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION:
            return not quantized
        return quantized != self.names.has_rule(site)

    def _fold_act_scales(self) -> None:
        """Fold AWQ's activation scales into the float layer after each activation, since no other format holds them."""
        for path, activation in self.activations.items():
            block = path.rpartition(".")[0]
            found = consumers(self.contents.model.get_submodule(block), len(activation.scales))
            if len(found) != 1 or f"{block}.{found[0][0]}" in self.contents.specs:
                raise formats.FormatError(
                    f"{path} has AWQ activation scales, which only that format holds. Use format='awq'."
                )
            self.folds[f"{block}.{found[0][0]}"] = f"{path}.scales", found[0][1]

    def _floats(self, name: str) -> Tensor:
        tensor = self.contents.floats(name)
        if name not in self.folds:
            return tensor
        key, transposed = self.folds[name]
        scales = self.contents.floats(key).to(tensor.device, torch.float32)
        return (tensor / (scales[:, None] if transposed else scales)).to(tensor.dtype)

    def _pieces(self) -> Iterator[Piece]:
        contents, folded = self.contents, {key for key, _ in self.folds.values()}
        floats = [name for name in contents.names if name not in contents.specs and name not in folded]
        groups = {group[0]: group for group in self.names.groups(floats)}
        for name in progress("Writing", len(contents.names), items=contents.names):
            if name in groups:
                tensors = self.names.floats({member: self._floats(member) for member in groups[name]})
                yield from (({key: self._as_stored(name, key, tensors.pop(key))}, {}) for key in list(tensors))
            elif name in contents.specs and self.writer:
                record = lossless.record(contents.specs[name])
                for row, weight in zip(self.modules[name], contents.weights(name), strict=True):
                    size = weight.out_features // len(row)
                    for position, module in enumerate(row):
                        packed = self.writer.write(module, weight.rows(slice(position * size, (position + 1) * size)))
                        if sum(tensor.nbytes for tensor in packed.values()) > 2 * size * weight.in_features > _SMALL:
                            self._oversized.append(module)
                        yield {f"{module}.{suffix}": tensor for suffix, tensor in packed.items()}, {module: record}
                    del weight
        for key, value in self.carried:
            if isinstance(value, Tensor):
                yield {key: value}, {}
            elif self.writer:
                packed, record = self.writer.write(key, value), lossless.record(self.carried.specs[key])
                yield {f"{key}.{suffix}": tensor for suffix, tensor in packed.items()}, {key: record}

    def _as_stored(self, name: str, key: str, tensor: Tensor) -> Tensor:
        return self.origin.as_stored(self.origin.keys.get(name, key), tensor) if self.origin else tensor

    @torch.no_grad()
    def write(self, folder: Path, shard_size: int) -> None:
        write_shards(self._pieces(), folder, shard_size)
        if self._oversized:
            self.warnings.append(
                f"{some(self._oversized)} came out larger than 16-bit floats, because the format's groups must divide "
                "in_features. Use a per-row scheme for them, or exclude them."
            )


def check_budget(
    model: Any, budget: Budget, format: str | None, exclude: Patterns = None, include: Patterns = None
) -> None:
    """Refuse a budget that only schemes which the format cannot hold would meet, whatever the measuring finds."""
    limit, size = budget.bytes_for(sum(each.numel() for each in model.parameters())), report(model).bytes_after
    if size <= limit:
        return
    groups = allocation.find_groups(model, exclude, include)
    names = Outgoing(model, (site for group in groups for site in group.sites))
    smallest = writable = size
    refusals: list[tuple[int, formats.FormatError]] = []  # with the bytes that each costs
    for group in groups:
        min_size, refusal = min(group.sizes.values()), None
        for scheme in sorted(group.sizes, key=group.sizes.__getitem__):
            if scheme is None or not (error := _format_error(model, names, group.sites, scheme, format)):
                break
            refusal = refusal or error
        smallest -= group.sizes[None] - min_size
        writable -= group.sizes[None] - group.sizes[scheme]
        if refusal:
            refusals.append((group.sizes[scheme] - min_size, refusal))
    if smallest <= limit < writable:  # below that the format is not to blame, and the allocation says so
        raise formats.FormatError(
            f"{budget} is {limit:,} bytes, and the smallest that this model can be made as {format} is {writable:,}: "
            f"{max(refusals, key=lambda each: each[0])[1]}"
        )


def _format_error(
    model: Any, names: Outgoing, tied: list[Site], scheme: Scheme, format: str | None
) -> formats.FormatError | None:
    """Why the format cannot hold these weights at this scheme, whatever becomes of the others."""
    planned, tables = dict[str, Spec](), list[str]()
    for site in (place for each in tied for place in (each, *each.shared)):
        rows, columns = (site.tensor.mT if site.transposed else site.tensor).shape[-2:]
        row = names.modules(site)[0]
        planned |= dict.fromkeys(row, Spec(scheme, rows // len(row), columns, model.dtype))
        tables += row if is_table(site.module) else []
    try:
        formats.plan(format, planned, model.dtype, tables=tables)
    except formats.FormatError as error:
        return error
    return None


def _unfusable(planned: dict[str, Spec], floats: list[str], by_scheme: bool) -> list[str]:
    """The blocks whose fused projections (qkv, gate_up) differ in scheme. AWQ and GPTQ have only one group size."""
    kinds: defaultdict[tuple[str, tuple[str, ...]], set[object]] = defaultdict(set)
    for module in (*planned, *floats):
        block, _, name = module.rpartition(".")
        scheme = planned[module].scheme if module in planned else None
        for siblings in (each for each in families.MERGED if name in each):
            kinds[block, siblings].add(scheme if by_scheme else scheme and scheme.bits)
    return [block for (block, _), found in kinds.items() if len(found) > 1]


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]i?)?b?", str(size).strip().lower())
    if not match or not (count := int(float(match[1]) * _UNITS[match[2] or ""])):
        raise ValueError(f"the shard size must be a number of bytes, or like '2GB' or '500MB', not {size!r:.60}")
    return count


def write_shards(pieces: Iterable[Piece], folder: Path, shard_size: int) -> None:
    shards: list[dict[str, int]] = []
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    storages: set[int] = set()
    size = 0

    def flush() -> None:
        _write_shard(folder / str(len(shards)), tensors, metadata)
        shards.append({key: tensor.nbytes for key, tensor in tensors.items()})
        for collection in (tensors, metadata, storages):
            collection.clear()

    for piece, notes in pieces:
        added = sum(tensor.nbytes for tensor in piece.values())
        if tensors and size + added > shard_size:
            flush()
            size = 0
        for key, tensor in piece.items():
            tensor = tensor.detach().cpu().contiguous()
            # safetensors refuses tensors that share memory.
            tensors[key] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
            storages.add(tensor.untyped_storage().data_ptr())
        metadata.update(notes)
        size += added
    flush()
    _name_shards(folder, shards)


def _write_shard(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask
    try:
        safetensors.torch.save_file(tensors, path, metadata | {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"the weights could not be written, and nothing was changed: {error}") from error
    path.chmod(mode)
    # It also writes the metadata in a random order. Sorted, the same model gives the same bytes.
    with path.open("rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        if len(text := json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()) <= length:
            file.seek(8)
            file.write(text.ljust(length))


def _name_shards(folder: Path, shards: list[dict[str, int]]) -> None:
    """Name the shards and write their index. The names hold the shard count, which is known only at the end."""
    count = len(shards)
    names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    for number, name in enumerate(names if count > 1 else [tensor_files.SINGLE]):
        (folder / str(number)).rename(folder / name)
    if count > 1:
        weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        index = {"metadata": {"total_size": sum(sum(shard.values()) for shard in shards)}, "weight_map": weight_map}
        (folder / tensor_files.INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
