"""Loading a diffusers pipeline or model. A quantized model is read, or rounded, one weight at a time."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from torch import nn

from aoquant import formats
from aoquant.checkpoint.load.sources import check_stored
from aoquant.core.scheme import Scheme
from aoquant.hub import limits, repo, tensor_files, thread_safety
from aoquant.hub.atomic import check_save_finished
from aoquant.hub.tensor_files import CheckpointError, Files
from aoquant.models import diffusion
from aoquant.models.state import record_skip
from aoquant.models.structure import kept_in_fp32, sites
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize.apply import parse_recipes, warn_of_gaps
from aoquant.quantize.selection import Choice, Patterns, require_some, select
from aoquant.quantize.torchao_config import quantize
from aoquant.utils.compat.diffusers import CLASS_NAME, IGNORED_ON_LOAD
from aoquant.utils.progress import progress
from aoquant.utils.wording import one_line, some

_FLOAT_STEM = "diffusion_pytorch_model"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OF_A_LAYER = re.compile("weight|bias|scale|zero")  # in the last part of a tensor's name


class Request(NamedTuple):
    """`load`'s arguments of these names."""

    torchao_config: Any
    exclude: Patterns
    include: Patterns
    kernel: str | None
    dtype: torch.dtype | None
    device_map: Any


class _Stored(NamedTuple):
    """One model's folder."""

    folder: Path
    config: dict[str, Any]
    files: Files
    format: formats.Format | None

    @property
    def dtype(self) -> torch.dtype:
        """That of most of its float tensors. Scales do not count."""
        floats = [(key, entry) for key, entry in self.files.entries.items() if entry.dtype in _DTYPES]
        counts = Counter(entry.dtype for key, entry in floats if key.endswith(("weight", "bias")))
        return max(counts, key=counts.__getitem__, default=torch.float32)


def load(name: str | os.PathLike[str], folder: Path, request: Request, load_other: Any, **options: Any) -> Any:
    """`folder` has the configs. `load_other` loads a transformers model, and `options` are for `from_pretrained`."""
    try:
        import diffusers
    except ImportError as error:
        raise ImportError(f'{os.fspath(name)} needs diffusers: pip install "aoquant[diffusers]"') from error
    device, variant = _device(request.device_map), options.get("variant")
    fetching = {key: value for key in repo.OPTIONS if (value := options.pop(key, None)) is not None}
    subfolder = options.pop("subfolder", None) or ""
    if subfolder or not (folder / repo.PIPELINE_INDEX).is_file():
        if unknown := options.keys() - {"variant", "trust_remote_code"}:
            raise TypeError(f"aoquant.load does not take {min(unknown)}= for a diffusers model.")
        repo.fetch_into(name, folder, [Path(subfolder, each).as_posix() for each in _files(variant)], **fetching)
        return _load_models(diffusers, {"": _open(folder / subfolder, variant)}, request, device)[""]
    if not Path(name).expanduser().is_dir():
        wanted = {key: options[key] for key in ("variant", "trust_remote_code") if key in options}
        folder = Path(diffusers.DiffusionPipeline.download(os.fspath(name), **fetching, **wanted))
    index = limits.read_json(folder / repo.PIPELINE_INDEX)
    configs = {
        part: limits.read_json(folder / part / "config.json")
        for part in index
        if part.isidentifier() and part not in options and _has_config(folder / part)
    }
    quantized = {part for part, config in configs.items() if config.get("quantization_config")}
    own = [
        part for part in configs if CLASS_NAME in configs[part] and (diffusion.is_denoiser(part) or part in quantized)
    ]
    if any(parse_recipes(request.torchao_config).values()):
        _require_denoisers(folder, index, configs, options)
    stored = {part: _open(folder / part, variant) for part in own}
    dtype = request.dtype or next((each.dtype for each in stored.values()), torch.float32)
    loaded = _load_models(diffusers, stored, request._replace(dtype=dtype), device)
    for part in sorted(quantized - loaded.keys()):
        loaded[part] = load_other(folder / part, dtype=dtype, device_map=device, kernel=request.kernel)
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, **loaded, **options).to(device)


def _files(variant: str | None) -> list[str]:
    """Patterns for one model's files. Beside them often lie other variants, and the same weights in one file."""
    suffix = f".{variant}" if variant else ""
    found = ["config.json"]
    for stem, own in (_FLOAT_STEM, suffix), ("model", ""):
        found += [f"{stem}{own}.safetensors", f"{stem}{own}-?????-of-?????.safetensors"]
        found.append(f"{stem}.safetensors.index{own}.json")
    return found


def _require_denoisers(folder: Path, index: dict[str, Any], configs: dict[str, Any], given: dict[str, Any]) -> None:
    """A denoiser that is not read from its files would stay float."""
    for part in filter(diffusion.is_denoiser, index):
        if given.get(part) is not None:
            raise ValueError(f"torchao_config does not reach a {part} that is passed in. Call apply_quant on it.")
        if part not in given and part not in configs and isinstance(index[part], list) and all(index[part]):
            raise CheckpointError(f"{folder} has no {part}/config.json, which its {repo.PIPELINE_INDEX} names.")


def _has_config(folder: Path) -> bool:
    check_save_finished(folder)
    return (folder / "config.json").is_file()


def _device(device_map: Any) -> torch.device:
    if device_map == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.device("cpu" if device_map is None else device_map)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"a diffusers model is loaded onto one device, such as 'cuda', not {device_map!r:.60}. To use less of the "
            "GPU, load a pipeline onto the CPU and call its enable_model_cpu_offload()."
        ) from None


def _open(folder: Path, variant: str | None) -> _Stored:
    config = limits.read_json(folder / "config.json") if _has_config(folder) else {}
    if CLASS_NAME not in config:
        advice = "For a text encoder, call from_pretrained with an AoQuantConfig." if config else "Check the spelling."
        raise CheckpointError(f"{folder} holds no diffusers model. {advice}")
    described = config.pop("quantization_config", None)
    if described and (not isinstance(described, dict) or described.get("quant_method") != formats.Native.method):
        raise CheckpointError(
            f"{folder} was quantized by another library. Load it with diffusers, or give aoquant the float model."
        )
    suffix = f".{variant}" if variant else ""
    names = [f"{_FLOAT_STEM}{suffix}.safetensors", f"{_FLOAT_STEM}.safetensors.index{suffix}.json"]
    names = [tensor_files.SINGLE, tensor_files.INDEX] if described else names
    if not (found := [folder / each for each in names if (folder / each).is_file()]):
        raise CheckpointError(f"{folder} has no {names[0]}. aoquant reads safetensors only; check variant= too.")
    format = formats.from_config(described) if described else None
    return _Stored(folder, config, tensor_files.open_folder(found[0]), format)


def _load_models(diffusers: Any, stored: dict[str, _Stored], request: Request, device: torch.device) -> dict[str, Any]:
    """By component, or by "" for a model alone. Patterns see the same names as in `apply_quant`."""
    dtypes = {part: request.dtype or each.dtype for part, each in stored.items()}
    models = {part: _empty_model(diffusers, each, dtypes[part]) for part, each in stored.items()}
    recipes, choices = parse_recipes(request.torchao_config), list[Choice[Any]]()
    if any(recipes.values()):
        if not all(isinstance(recipe, Scheme | None) for recipe in recipes.values()):
            raise ValueError("torchao's own configs cannot be applied while loading. Load first, then apply_quant.")
        targets = {part: model for part, model in models.items() if not part or diffusion.is_denoiser(part)}
        if done := [stored[part].folder for part in targets if stored[part].format]:
            raise ValueError(f"{done[0]} is quantized already. Leave torchao_config out, or load the float model.")
        whole = targets[""] if "" in targets else nn.ModuleDict(targets)
        choices = select(whole, recipes, exclude=request.exclude, include=request.include)
        require_some(choices)
    schemes = {(choice.site.module, choice.site.parameter): choice.scheme for choice in choices if choice.scheme}
    for part, model in models.items():
        _fill(model, stored[part], schemes, dtypes[part], device, request.kernel)
    for site, reason in ((choice.site, choice.reason) for choice in choices):
        record_skip(site.module, site.parameter, None if reason == site.skip_reason else reason)
    if choices:
        warn_of_gaps(choices)
    return {part: model.to(device).eval() for part, model in models.items()}


def _empty_model(diffusers: Any, stored: _Stored, dtype: torch.dtype) -> Any:
    name = str(stored.config.get(CLASS_NAME))
    model_class: Any = getattr(diffusers, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        raise CheckpointError(
            f"{stored.folder} holds a {name:.60}, which is not among diffusers' models. Upgrade diffusers, or load "
            "it there and call apply_quant."
        )
    # Buffers that are computed, and not stored, take the default dtype, as they do in diffusers' own loader.
    with thread_safety.BUILDING, init_empty_weights():
        previous = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            return getattr(diffusers, name).from_config(stored.config)
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
            raise CheckpointError(f"{stored.folder / 'config.json'} makes no {name}: {one_line(error)}") from error
        finally:
            torch.set_default_dtype(previous)


def _keys_by_parameter(model: Any, stored: _Stored) -> dict[str, list[str]]:
    """The files' tensors for each entry of the state dict. Each must have some, and no layer's may be left over."""
    keys, ignored = defaultdict[str, list[str]](list), getattr(model, IGNORED_ON_LOAD, None) or ()
    wanted = model.state_dict().keys()
    for key in stored.files.entries:
        module, _, suffix = key.rpartition(".")
        is_part = stored.format and key not in wanted and suffix in stored.format.suffixes
        keys[f"{module}.weight" if is_part else key].append(key)
    if missing := sorted(wanted - keys.keys()):
        raise CheckpointError(f"{stored.folder} lacks {some(missing)}, which {type(model).__name__} needs.")
    if extra := sorted(key for key in keys.keys() - wanted if not any(re.search(each, key) for each in ignored)):
        problem = f"{stored.folder} has {some(extra)}, which {type(model).__name__} has no place for"
        if stored.format or any(_OF_A_LAYER.search(key.rpartition(".")[2]) for key in extra):
            raise CheckpointError(f"{problem}. If diffusers runs it well, load it there and call apply_quant.")
        warnings.warn(f"{problem}. It is left out, as in diffusers.", stacklevel=1)
    return {name: keys[name] for name in wanted}


def _fill(
    model: Any,
    stored: _Stored,
    schemes: dict[tuple[nn.Module, str], Scheme],
    dtype: torch.dtype,
    device: torch.device,
    kernel: str | None,
) -> None:
    files, keys, empty = stored.files, _keys_by_parameter(model, stored), model.state_dict()
    matrices, exact = {site.name: site for site in sites(model)}, {*kept_in_fp32({"": model})}
    for name in progress("Loading", len(keys), items=keys):
        site, shape, path = matrices.get(name), empty[name].shape, name.rpartition(".")[0]
        own_dtype = (torch.float32 if name in exact else dtype) if empty[name].is_floating_point() else None
        if stored.format and site and (keys[name] != [name] or not files.entries[name].dtype.is_floating_point):
            tensors = {key.rpartition(".")[2]: files.read(key, device) for key in keys[name]}
            weight = stored.format.read(path, tensors, shape[::-1] if site.transposed else shape)
            packed = QuantTensor.from_weight(weight, own_dtype or dtype, transposed=site.transposed, kernel=kernel)
            layer.install(site.module, site.parameter, packed)
            continue
        entry = files.entries[keys[name][0]]
        if keys[name] != [name] or entry.shape != shape or entry.dtype.is_floating_point != bool(own_dtype):
            found = f"{entry.dtype} of shape {list(entry.shape)}"
            raise CheckpointError(f"{name} in {stored.folder} is {found}, but the config needs {list(shape)}.")
        values = check_stored(files.read(name, device, own_dtype), name)
        if site and (scheme := schemes.get((site.module, site.parameter))):
            packed = quantize(values, scheme, transposed=site.transposed, kernel=kernel)
            layer.install(site.module, site.parameter, packed)
        else:
            set_module_tensor_to_device(model, name, device, values, own_dtype, clear_cache=False)
