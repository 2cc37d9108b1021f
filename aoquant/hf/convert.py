"""From one checkpoint to another, with no more than one shard and one layer in memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.utils import logging

from aoquant import formats
from aoquant.hf import hub, load, save
from aoquant.hf.folder import output_path
from aoquant.hf.quantizer import Request
from aoquant.hf.writing import Contents, parse_size
from aoquant.kernels.base import Spec
from aoquant.scheme import parse


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide transformers' bar, which would claim that the weights are loaded. The hub's own bars stay."""
    previous = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def convert(
    name: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    torchao_config: str | None = None,
    format: str | None = None,
    exclude: list[str] | None = None,
    include: list[str] | None = None,
    device: str = "cpu",
    max_shard_size: int | str = save.SHARD_SIZE,
    **options: Any,
) -> tuple[dict[str, Spec], list[str]]:
    """Write what `load` and then `save` would. Returns what is quantized, and remarks. `options` are `load`'s."""
    destination, source = output_path(folder), Path(name).expanduser()
    if destination.exists() and source.exists() and destination.samefile(source):
        raise ValueError(f"{folder} is the model's own folder, whose weights would be lost. Write to another.")
    format, max_shard_size = formats.written_name(format), parse_size(max_shard_size)
    request = Request(torchao_config, exclude=exclude, include=include)
    # On the meta device, loading checks every name and shape and reads no weight.
    with _without_progress_bars():
        model = load.run(request, name, device_map="meta", **options)
    plan = request.plan
    if parse(torchao_config) is None and not plan.quantized:
        raise ValueError(f"{name} is a float model. Say how to quantize it, such as --torchao-config int4wo-128.")
    specs = {name: spec for name in plan.sources if (spec := plan.spec(name, device))}
    ignored = model._keys_to_ignore_on_save or ()
    contents = Contents(
        model,
        [name for name in model.state_dict() if name in plan.sources and name not in ignored],
        specs,
        lambda name: plan.weights(name, device, specs[name]),
        lambda name: plan.sources[name].floats("cpu"),
    )
    notes = save.write(contents, destination, format, max_shard_size, save.companions(hub.folder_of(model)))
    return specs, [*plan.notes(), *notes]
