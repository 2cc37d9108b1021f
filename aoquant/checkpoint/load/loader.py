"""`load`: a checkpoint, quantized or float, as a transformers model on aoquant's kernels."""

from __future__ import annotations

import copy
import difflib
import inspect
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchao.core.config import AOBaseConfig

from aoquant import formats
from aoquant.checkpoint.load import calibrated, diffusion
from aoquant.checkpoint.load.hf_quantizer import LoadRequest
from aoquant.core.scheme import Scheme
from aoquant.hub import file_stamps, limits, model_classes, repo, tensor_files, text_repair, thread_safety
from aoquant.hub.model_config import read_config
from aoquant.hub.tensor_files import Files
from aoquant.models.diffusion import refuse_calibration
from aoquant.parallel import process_group
from aoquant.parallel.rank_plan import RankPlan
from aoquant.quantize.apply import parse_recipes
from aoquant.quantize.calibration import MethodOption
from aoquant.quantize.selection import Patterns

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
_REFUSED = {
    "quantization_config": "Give torchao_config=, or call from_pretrained with an AoQuantConfig.",
    "config": "Give the settings to change as keywords, or call from_pretrained with an AoQuantConfig.",
    "device": "Give device_map=.",
    "ignore_mismatched_sizes": "It would leave weights random.",
    **dict.fromkeys(("state_dict", "gguf_file", "variant"), "It reads a folder's safetensors files."),
    **dict.fromkeys(("subfolder", "output_loading_info"), "Call from_pretrained with an AoQuantConfig."),
}


def load(
    name: str | os.PathLike[str],
    *,
    torchao_config: str | AOBaseConfig | Mapping[str, Any] | None = None,
    method: MethodOption = "rtn",
    calibration: Any = None,
    quantization: str | None = None,
    exclude: Patterns = None,
    include: Patterns = None,
    kernel: str | None = None,
    fast_generate: bool | None = None,
    dtype: torch.dtype | str | None = None,
    device_map: Any = None,
    tp_size: int = 1,
    ep_size: int = 1,
    model_class: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Load a model one weight at a time, so that its float form never has to fit in memory.

    Args:
        name: A hub name or a folder. The format of a quantized checkpoint is detected. A diffusers pipeline or model is
            loaded as one.
        torchao_config: How to quantize float weights, as in `apply_quant`. So are `exclude`, `include` and `kernel`.
            A 4-bit string also requantizes a checkpoint's 8-bit weights.
        method: As in `apply_quant`, with its `calibration`. Any but `"rtn"` needs the whole float model in memory.
        fast_generate: As in `apply_quant`: False keeps `model.generate` in transformers' own loop.
        quantization: The format that the checkpoint must have, such as `"awq"`. It is never required.
        dtype: Of the activations and float weights. The default is the checkpoint's own.
        device_map: As in transformers. `"auto"` plans with the quantized sizes. The default is the CPU.
        tp_size: Across how many processes the weights are split. Each of them makes this call, and `device_map` is
            then its one device: by default its own GPU, if there are any.
        ep_size: As in `shard`.
        model_class: A transformers class or auto class. The default is the config's, without the head for a
            sentence-transformers model.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Whether to run the Python code that the checkpoint brings.
        **options: For `from_pretrained`, such as `attn_implementation`, `max_memory` or `token`.

    Raises:
        ValueError: For a missing, damaged or unused tensor, or a config that does not fit. It names the cause.
    """
    for option in options:
        if nearest := difflib.get_close_matches(option, inspect.signature(load).parameters, n=1, cutoff=0.8):
            raise TypeError(f"aoquant.load does not take {option}=. Did you mean {nearest[0]}=?")
    settings = {"dtype": dtype, "model_class": model_class, "trust_remote_code": trust_remote_code}
    whole = calibrated.needs_float_model(torchao_config, method, calibration)
    if split := _is_split(tp_size, ep_size):
        if whole or not all(isinstance(recipe, Scheme | None) for recipe in parse_recipes(torchao_config).values()):
            raise ValueError(
                "with tp_size, weights are rounded as they are read, to a string such as int4wo-128. For a method or "
                "a budget, write a checkpoint with `aoquant quantize` first, and load that."
            )
        device_map = process_group.join(tp_size, device_map)
    choices: dict[str, Any] = {"exclude": exclude, "include": include, "kernel": kernel}
    try:
        if whole:
            floats = LoadRequest(fast_generate=fast_generate)
            unquantized = partial(run, floats, name, quantization, revision=revision, **settings, **options)
            choices["method"] = method
            return calibrated.load_and_apply(unquantized, torchao_config, calibration, device_map, **choices)
        request = LoadRequest(torchao_config, **choices, fast_generate=fast_generate)
        request.ep_size = ep_size if split else None
        return run(request, name, quantization, device_map=device_map, revision=revision, **settings, **options)
    except repo.DiffusersCheckpointError as error:
        folder = error.folder
    refuse_calibration(whole)
    if split or quantization or model_class:
        raise ValueError("tp_size, quantization and model_class are for transformers models, and not for diffusers.")
    older_spelling = options.pop("torch_dtype", None)
    wanted = diffusion.Request(
        torchao_config, exclude, include, kernel, _parse_dtype(dtype or older_spelling), device_map
    )
    options |= {"trust_remote_code": True} if trust_remote_code else {}
    return diffusion.load(name, folder, wanted, load, revision=revision, **options)


def _is_split(tp_size: int, ep_size: int) -> bool:
    for name, size in {"tp_size": tp_size, "ep_size": ep_size}.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {size!r:.60}")
    if tp_size % ep_size:
        raise ValueError(f"ep_size={ep_size} must divide tp_size, which is {tp_size}.")
    return tp_size > 1


def run(
    request: LoadRequest,
    name: str | os.PathLike[str],
    quantization: str | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Open a checkpoint and pass it through `from_pretrained`. The request then holds the plan."""
    _refuse(options.keys() - {"variant", "subfolder"})  # which a diffusers pipeline takes
    if not isinstance(trust_remote_code, bool | None):
        raise TypeError(f"trust_remote_code must be True or False, not {trust_remote_code!r:.60}")
    trusted = bool(trust_remote_code)  # None would have transformers ask on the terminal
    older_spelling = options.pop("torch_dtype", None)
    asked_dtype = _parse_dtype(dtype or older_spelling)
    fetching = {option: options.pop(option, None) for option in repo.OPTIONS}

    folder = repo.locate(name, code=trusted, **fetching)
    request.stamps = repo.stamps(folder)
    request.sets_layers = bool(limits.layer_counts(options))
    with _explained(request, folder):
        if not (folder / repo.PIPELINE_INDEX).is_file():
            _refuse(options.keys() & {"subfolder"})
        repo.require_config(name, folder)
        _refuse(options.keys())
        for file in (*formats.CONFIG_FILES, "generation_config.json"):
            if (folder / file).is_file():
                limits.read_json(folder / file)  # transformers would go without a broken generation config
        formats.detect(folder, quantization)  # a layout that is not read is refused before its weights are fetched
        config, options = read_config(folder, trusted, options)
        with thread_safety.BUILDING:  # transformers imports a model's code on first use
            model_class = model_class or model_classes.model_class(config, folder, trusted)
        if request.ep_size is not None and not os.path.isdir(os.path.expanduser(name)):
            _check_split(model_class, config, trusted, request.ep_size)
        main = repo.weights(name, folder, **fetching)
        if fetching["force_download"]:
            request.stamps = repo.stamps(folder)
        request.stamps.setdefault(main.name, file_stamps.stamp(main))
        tensors = tensor_files.open_folder(main)
        request.stamps = {
            os.path.relpath(path, folder): tensors.stamps[path] for path in tensors.stamps
        } | request.stamps
        request.folder = folder
        request.opened = (
            tensors,
            formats.detect(folder, quantization, tensors.entries.keys(), metadata=tensors.metadata),
        )
        config.transformers_weights = main.name
        options.setdefault("use_kernels", False)  # they are code from the hub, and some read weights as plain floats
        try:
            model = model_class.from_pretrained(
                text_repair.view(folder, ["config.json", "generation_config.json", main.name]),
                config=config,
                dtype=asked_dtype or _own_dtype(config, tensors),
                quantization_config=request,
                trust_remote_code=trusted,
                **options,
            )
        except Exception:
            if request.built:
                raise
            with limits.naming_fields(folder / "config.json", limits.read_json(folder / "config.json")):
                raise
    vars(model.config).pop("transformers_weights", None)
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    return model


def _refuse(options: Set[str]) -> None:
    for option in _REFUSED.keys() & options:
        raise TypeError(f"aoquant.load does not take {option}=. {_REFUSED[option]}")


@contextmanager
def _explained(request: LoadRequest, folder: Path) -> Iterator[None]:
    """Report a file that changed during the load as the cause of an error, since such a file looks damaged."""
    try:
        yield
    except Exception as error:
        if names := file_stamps.changed(folder, request.stamps):
            raise file_stamps.changed_error(folder / names[0]) from error
        raise


def _check_split(model_class: Any, config: Any, trusted: bool, ep_size: int) -> None:
    """Refuse a tensor-parallel layout that cannot work, before the weights are fetched."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        auto = hasattr(model_class, "from_config")
        model = model_class.from_config(config, trust_remote_code=trusted) if auto else model_class(config)
    RankPlan(model, torch.distributed.group.WORLD, ep_size)


def _parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    text = str(dtype).strip().lower().removeprefix("torch.")
    if text not in (*_DTYPES, "auto", "none"):
        raise ValueError(f"dtype must be bfloat16, float16, float32 or 'auto', not {dtype!r:.60}")
    return _DTYPES.get(text)


def _own_dtype(config: Any, tensors: Files) -> torch.dtype:
    """The checkpoint's dtype: the config's, or else that of most of the float weights. Scales do not count."""
    for dtype in (config.dtype, config.get_text_config().dtype):
        if dtype in _DTYPES.values():
            return dtype
    sizes: Counter[torch.dtype] = Counter()
    for key, entry in tensors.entries.items():
        if key.endswith("weight") and entry.dtype in _DTYPES.values():
            sizes[entry.dtype] += entry.nbytes
    return max(sizes, key=sizes.__getitem__, default=torch.float32)
