"""Loading with calibration or a budget, which must run the float model and so cannot quantize as weights are read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from aoquant import kernels
from aoquant.core.budget import parse_budget
from aoquant.quantize.apply import Config, apply_quant, check_method, parse_recipes
from aoquant.quantize.calibration import MethodOption, data, method_name, parse_method
from aoquant.quantize.report import report


def needs_float_model(config: Config | Mapping[str, Config], method: MethodOption, calibration: Any) -> bool:
    """Whether quantizing must run the float model. A method or calibration text that would go unused is refused."""
    method = parse_method(method)
    check_method(config, method, calibration)
    if config is None and method != "rtn":
        name = method_name(method)
        raise ValueError(f"method {name!r} needs a config string to quantize a float model to, such as int4wo-128.")
    return bool(parse_budget(config)) or (method != "rtn" and any(parse_recipes(config).values()))


def load_and_apply(
    load: Callable[..., Any],
    config: Config | Mapping[str, Config],
    calibration: Any,
    device_map: Any,
    *,
    move: bool = True,
    check: Callable[[Any], None] = lambda model: None,
    **options: Any,
) -> Any:
    """Load, then quantize. A model that would fill its GPU stays on the CPU, and with `move` goes there after.

    `check` is shown the float model on the device where it will be quantized, and may refuse it.
    """
    samples = data.read(calibration)
    if options.get("kernel") is not None:
        kernels.named(options["kernel"])
    gpu = None if options.get("kernel") else _single_gpu(device_map)
    model = load(device_map=device_map if gpu is None else "cpu")
    if (sizes := report(model)).coverage:
        raise ValueError(f"{model.name_or_path} is quantized already. Calibration starts from the float model.")
    if gpu is not None and sizes.bytes_after < torch.cuda.mem_get_info(gpu)[0] / 2:
        model.to(gpu)
    check(model)
    if gpu is None:
        return apply_quant(model, config, calibration=samples, **options)
    with torch.cuda.device(gpu):
        apply_quant(model, config, calibration=samples, **options)
    return model.to(gpu) if move else model


def _single_gpu(device_map: Any) -> torch.device | None:
    if isinstance(device_map, Mapping):
        device_map = device_map[""] if list(device_map) == [""] else None
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        device_map = "cuda" if torch.cuda.device_count() == 1 else None
    if device_map is None or not torch.cuda.is_available() or (device := torch.device(device_map)).type != "cuda":
        return None
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
