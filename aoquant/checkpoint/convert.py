"""`convert`: one checkpoint to another, with at most one shard and one layer in memory unless it calibrates."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils import logging

from aoquant import formats
from aoquant.checkpoint.load import calibrated, loader
from aoquant.checkpoint.load.hf_quantizer import LoadRequest
from aoquant.checkpoint.save import saver
from aoquant.checkpoint.save.destination import require_other_folder
from aoquant.checkpoint.save.export import Contents, Export, check_budget, parse_size
from aoquant.checkpoint.save.gguf.writer import GgufExport, is_gguf, output_file, warn_if_named_gguf
from aoquant.core.budget import Budget, parse_budget
from aoquant.core.scheme import parse
from aoquant.core.spec import Spec
from aoquant.hub.atomic import output_path
from aoquant.hub.tokenizer import load_tokenizer
from aoquant.models.origin import folder_of
from aoquant.quantize.calibration import blocks, data
from aoquant.quantize.report import report, uncalibrated
from aoquant.utils.compat.transformers import ignored_on_save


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
    method: str = "rtn",
    calibration: Any = None,
    format: str | None = None,
    exclude: list[str] | None = None,
    include: list[str] | None = None,
    device: str = "cpu",
    max_shard_size: int | str = saver.SHARD_SIZE,
    **options: Any,
) -> tuple[dict[str, Spec], list[str]]:
    """Write what `load` and then `save` would. Returns the weights' specs, and notes. `options` are `load`'s."""
    choices: dict[str, Any] = {"method": method, "exclude": exclude, "include": include}
    if is_gguf(format):
        return _convert_to_gguf(name, output_file(folder), torchao_config, calibration, device, choices, options)
    warn_if_named_gguf(folder)
    destination = output_path(folder)
    require_other_folder(destination, name)
    saver.check_folder(destination, {}, 0)
    format, max_shard_size = formats.written_name(format), parse_size(max_shard_size)
    calibrates = calibrated.needs_float_model(torchao_config, method, calibration)
    samples = data.read(calibration)
    if not (budget := parse_budget(torchao_config)):
        contents, notes = _lazy_contents(name, torchao_config, exclude, include, device, options)
    if calibrates:
        # What the format cannot hold is refused before the long part.
        if budget:
            choices["check"] = partial(_check_budget, destination, budget, format, exclude, include)
        else:
            saver.check_folder(destination, saver.companions(contents.source), Export(contents, format).nbytes)
        contents, notes = _calibrated_contents(name, torchao_config, samples, device, choices, options)
    notes += saver.write(contents, destination, format, max_shard_size, saver.companions(contents.source))
    return contents.specs, notes


def _convert_to_gguf(
    name: str | os.PathLike[str],
    path: Path,
    torchao_config: str | None,
    calibration: Any,
    device: str,
    choices: dict[str, Any],
    options: dict[str, Any],
) -> tuple[dict[str, Spec], list[str]]:
    if parse_budget(torchao_config):
        raise formats.FormatError(
            "a budget chooses among schemes that gguf cannot hold. Use 'int4wo-32-sym', 'iq4wo-32' or 'int8wo'."
        )
    calibrates = calibrated.needs_float_model(torchao_config, choices["method"], calibration)
    samples = data.read(calibration)
    contents, notes = _lazy_contents(name, torchao_config, choices["exclude"], choices["include"], device, options)
    trusted = options.get("trust_remote_code", False)
    tokenizer = contents.source and load_tokenizer(os.fspath(name), contents.source, trusted)
    export = GgufExport(contents, tokenizer)
    if calibrates:
        export.check_room(path)
        contents, notes = _calibrated_contents(name, torchao_config, samples, device, choices, options)
        export = GgufExport(contents, tokenizer)
    return contents.specs, notes + export.write(path)


def _calibrated_contents(
    name: str | os.PathLike[str],
    torchao_config: str | None,
    samples: Any,
    device: str,
    choices: dict[str, Any],
    options: dict[str, Any],
) -> tuple[Contents, list[str]]:
    with blocks.using_gpu(device != "cpu"):
        load_float = partial(loader.load, name, **options)
        model = calibrated.load_and_apply(load_float, torchao_config, samples, device, move=False, **choices)
    return saver.contents_of(model, source=folder_of(model)), [*report(model).notes, *uncalibrated(model)]


def _check_budget(
    destination: Path,
    budget: Budget,
    format: str | None,
    exclude: list[str] | None,
    include: list[str] | None,
    model: Any,
) -> None:
    check_budget(model, budget, format, exclude, include)
    size = min(budget.bytes_for(sum(each.numel() for each in model.parameters())), report(model).bytes_after)
    saver.check_folder(destination, saver.companions(folder_of(model)), size)


def _lazy_contents(
    name: str | os.PathLike[str],
    torchao_config: str | None,
    exclude: list[str] | None,
    include: list[str] | None,
    device: str,
    options: dict[str, Any],
) -> tuple[Contents, list[str]]:
    request = LoadRequest(torchao_config, exclude=exclude, include=include)
    # On the meta device, loading checks every name and shape and reads no weight.
    with _without_progress_bars():
        model = loader.run(request, name, device_map="meta", **options)
    plan = request.plan
    if parse(torchao_config) is None and not plan.quantized:
        raise ValueError(f"{name} is a float model. Say how to quantize it, such as --torchao-config int4wo-128.")
    specs = {name: spec for name in plan.sources if (spec := plan.spec(name, device))}
    ignored = ignored_on_save(model) or ()
    contents = Contents(
        model,
        [name for name in model.state_dict() if name in plan.sources and name not in ignored],
        specs,
        lambda name: plan.weights(name, device, specs[name]),
        lambda name: plan.sources[name].floats("cpu"),
        folder_of(model),
    )
    return contents, plan.notes()
