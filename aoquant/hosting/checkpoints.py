"""An engine's stream of checkpoint tensors, with each quantized module read by aoquant's own formats."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from aoquant import formats
from aoquant.core import lossless
from aoquant.core.scheme import parse
from aoquant.hosting.views import CheckpointWeight
from aoquant.hub import repo, tensor_files


def read_checkpoint(
    tensors: Iterable[tuple[str, Tensor]],
    model: str,
    config: str | None,
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
    **hub_options: Any,
) -> Iterator[tuple[str, Tensor]]:
    """The engine's `tensors` of `model`, a hub name or folder, as if it were a float checkpoint.

    A quantized module's tensors become one `<module>.weight`, unpacked on `device`. A `ShardLoader` takes its codes as
    they are, and any other reader gets its float values. `config` is the config string that the user gave, if any.
    """
    scheme, folder = parse(config), repo.locate(model, **hub_options)
    if formats.detect(folder) is None:
        if scheme is None:
            raise ValueError(
                f"{model} is a float checkpoint: say how to quantize it, as in --torchao-config int4wo-128"
            )
        yield from tensors
        return
    files = tensor_files.open_folder(repo.weights(model, folder, **hub_options))
    format = formats.detect(folder, None, files.entries.keys(), metadata=files.metadata)
    assert format is not None
    modules = _quantized_modules(format, files)
    owners, notes = {key: module for module, keys in modules.items() for key in keys.values()}, set()
    for key, tensor in tensors:
        if reason := format.unused(key):
            notes.add(reason)
        elif key not in owners:
            yield key, tensor
        elif keys := modules.pop(module := owners[key], None):
            weight = format.read(module, {suffix: files.read(each, device) for suffix, each in keys.items()})
            weight = lossless.recall(weight, files.metadata.get(module))
            if lossless.is_requantized(weight, scheme):
                notes.add(f"its 8-bit weights are rounded again, to {scheme}")
                yield f"{module}.weight", weight.dequantize(dtype)
            else:
                window = torch.empty(weight.codes.shape, dtype=dtype, device="meta")
                yield f"{module}.weight", CheckpointWeight(lossless.as_asked(weight, scheme, module), window)
    for note in sorted(notes.union(format.notes)):
        warnings.warn(f"aoquant, of {model}: {note}.", stacklevel=1)


def _quantized_modules(format: formats.Format, files: tensor_files.Files) -> dict[str, dict[str, str]]:
    """The keys of each quantized module, by suffix."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key in files.entries:
        module, suffix = format.split(key)
        if suffix != "bias" and not format.unused(key):
            modules[module][suffix] = key
    found = {}
    for module, keys in modules.items():
        if list(keys) == [format.divisor_suffix]:
            raise formats.FormatError(f"{module} has AWQ's activation scales, which only aoquant.load applies")
        if format.is_quantized({suffix: files.entries[key].dtype for suffix, key in keys.items()}):
            if not all(key.startswith(f"{module}.") for key in keys.values()):
                raise formats.FormatError(
                    f"{module} holds all its experts in one tensor, which engines load in ways of their own. Run this "
                    "model without --quantization aoquant."
                )
            found[module] = keys
    return found
