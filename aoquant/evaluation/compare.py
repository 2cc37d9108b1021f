"""`compare`: the size, speed and quality of one model under several configs."""

from __future__ import annotations

import copy
import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import count, product, tee
from typing import Any

import torch
from torch import nn
from torchao.core.config import AOBaseConfig

from aoquant.checkpoint.load.loader import load
from aoquant.core.budget import parse_budget
from aoquant.engine.settings import is_fp8
from aoquant.evaluation import kv_cache
from aoquant.evaluation.comparison import Comparison, Trial, reference_quality
from aoquant.evaluation.quality import Evaluation, evaluate
from aoquant.evaluation.speed import Speed, measure
from aoquant.models import running
from aoquant.models.structure import require_whole, sites
from aoquant.quantize import checks
from aoquant.quantize.apply import apply_quant, check_method, parse_recipes
from aoquant.quantize.calibration import MethodOption, data, method_name, parse_method
from aoquant.quantize.report import report
from aoquant.quantize.selection import Patterns, listed
from aoquant.utils import windows
from aoquant.utils.progress import progress


def compare(
    model: nn.Module | str | os.PathLike[str],
    configs: Any,
    texts: Any,
    *,
    tokenizer: Any = None,
    window: int | None = None,
    limit: int | None = None,
    method: MethodOption | Sequence[MethodOption] = "rtn",
    calibration: Any = None,
    exclude: Patterns = None,
    include: Patterns = None,
    kernel: str | None = None,
    compile: bool | None = None,
    kv_cache_dtype: str = "auto",
    **load_options: Any,
) -> Comparison:
    """Try each config on a float model, which is left as it was, and measure its size, speed and quality.

    Args:
        model: A causal language model or an embedding model, or a hub name or folder for `aoquant.load` with
            `load_options`. A model that is named goes to the GPU if there is one.
        configs: A list of what `apply_quant` takes, or of models that are quantized already. A pair `(label, config)`
            names its row.
        texts: What quality is measured on, as in `evaluate`. So are `tokenizer`, `window` and `limit`.
        method: For every config, as in `apply_quant`. So are `calibration`, `exclude`, `include` and `kernel`.
            A list of methods gives each config a row for each of them.
        compile: As in `Decoder`.
        kv_cache_dtype: As in `Decoder`, for every config. With `"fp8"`, the config `"none"` shows the cache's own cost.
    """
    if not isinstance(compile, bool | None):
        raise TypeError(f"compile must be True, False or None, not {compile!r:.60}")
    if (fp8_kv := is_fp8(kv_cache_dtype)) and compile:
        raise ValueError("a compiled step has no fp8 KV cache. Leave compile or kv_cache_dtype out.")
    methods = _methods(method)
    labelled = _labelled(configs, fp8_kv)
    calibration = _calibration(labelled, methods, calibration)
    candidates = _with_methods(labelled, methods)
    choices: dict[str, Any] = {"kernel": kernel, "exclude": listed(exclude), "include": listed(include)}
    copies = _text_copies(texts, len(candidates))
    reference = _shallow_copy(_float_model(model, load_options))
    if fp8_kv:
        kv_cache.check(reference)

    def run_trial(label: str, config: Any, method: MethodOption) -> tuple[Trial, Speed]:
        """Quantize and measure one config. Its weights are freed on return, so only one set exists at a time."""
        if isinstance(config, nn.Module):
            quantized = _shallow_copy(config)
        elif _is_none(config):
            quantized = reference
        else:
            text = calibration if _needs_calibration(config, method) else None
            quantized = apply_quant(_shallow_copy(reference), config, method=method, calibration=text, **choices)
        quality = evaluate(quantized, next(copies), reference=reference, tokenizer=tokenizer, **scoring)
        return _trial(label + kv_cache.LABEL * fp8_kv, quantized, quality, tokenizer, compile, fp8_kv)

    scoring: dict[str, Any] = {"window": window, "limit": limit, "kv_cache_dtype": kv_cache_dtype}
    results = []
    with progress("Comparing", len(candidates) + 1, "model") as bar:
        for label, candidate in candidates.items():
            try:
                results.append(run_trial(label, *candidate))
            except Exception as error:
                error.add_note(f"compare was trying {label!r:.200}. The model is unchanged.")
                raise
            bar.update()
        quality = reference_quality(results[0][0].quality)
        label = _unique_label(_dtype_name(reference), candidates)
        results.insert(0, _trial(label, reference, quality, tokenizer, compile))
    return Comparison([row for row, _ in results], list(_notes(results, methods)))


def _is_none(config: Any) -> bool:
    return not (isinstance(config, nn.Module) or parse_budget(config) or any(parse_recipes(config).values()))


def _labelled(configs: Any, keep_none: bool) -> dict[str, Any]:
    """Each config under a label of its own, checked. The float model always has a row, so "none" may be dropped."""
    single = isinstance(configs, str | Mapping | nn.Module) or not isinstance(configs, Iterable)
    found: dict[str, Any] = {}
    for item in [configs] if single else configs:
        label, config = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        if _is_none(config) and not keep_none:
            continue
        label = _label(config) if label is None else str(label)
        if label not in found or found[label] != config:
            found[_unique_label(label, found)] = config
    if not found:
        raise ValueError("there is nothing to compare the float model with. Give strings, as in ['int8wo', 'int4wo'].")
    return found


def _methods(method: MethodOption | Sequence[MethodOption]) -> list[MethodOption]:
    given: Sequence[Any] = method if isinstance(method, list | tuple) else [method]
    methods = [parse_method(each) for each in given]
    if not methods:
        raise ValueError("the list of methods is empty. Give names or functions, as in ['rtn', 'gptq'].")
    return [each for index, each in enumerate(methods) if each not in methods[:index]]


def _takes_method(config: Any) -> bool:
    return not isinstance(config, nn.Module) and not _is_none(config)


def _with_methods(configs: Mapping[str, Any], methods: list[MethodOption]) -> dict[str, tuple[Any, MethodOption]]:
    """Each row's config and method, by label. The label names the method if there are several."""
    found: dict[str, tuple[Any, MethodOption]] = {}
    for label, config in configs.items():
        own = methods if _takes_method(config) else methods[:1]
        for method in own:
            found[_unique_label(f"{label}, {method_name(method)}" if len(own) > 1 else label, found)] = config, method
    return found


def _unique_label(label: str, taken: Container[str]) -> str:
    numbered = (f"{label} ({number})" if number > 1 else label for number in count(1))
    return next(name for name in numbered if name not in taken)


def _label(config: Any) -> str:
    if isinstance(config, nn.Module):
        return ", ".join(dict.fromkeys(w.scheme for w in report(config).weights if w.scheme)) or "another float model"
    if isinstance(config, Mapping):
        return ", ".join(f"{pattern}: {_label(value)}" for pattern, value in config.items())
    if isinstance(config, AOBaseConfig):
        return getattr(config, "string", type(config).__name__)
    return (config or "none").strip()


def _needs_calibration(config: Any, method: MethodOption) -> bool:
    return method != "rtn" or bool(parse_budget(config))


def _calibration(candidates: Mapping[str, Any], methods: list[MethodOption], calibration: Any) -> list[Any] | None:
    """The text, read once for all configs. A method or a text that none of them would use is refused."""
    configs = list(filter(_takes_method, candidates.values()))
    if not configs and (methods != ["rtn"] or calibration is not None):
        raise ValueError("method= and calibration= are for config strings, and these models are quantized already.")
    used = any(_needs_calibration(config, method) for config, method in product(configs, methods))
    for config, method in product(configs, methods):
        check_method(config, method, None if used else calibration)
    return data.read(calibration)


def _text_copies(texts: Any, number: int) -> Iterator[Any]:
    """`number` copies of the same text, even if it can be iterated only once or comes in a new order each time."""
    if file := windows.as_file(texts):
        if not os.path.isfile(os.path.expanduser(file.path)):
            raise FileNotFoundError(f"there is no text file {os.fspath(file.path)!r:.200}. For text, pass a list.")
        return iter([file] * number)
    return iter(tee(windows.items(texts), number))


def _float_model(model: object, options: dict[str, Any]) -> nn.Module:
    if isinstance(model, str | os.PathLike):
        for name in options.keys() & {"torchao_config", "tp_size"}:
            raise TypeError(f"compare does not take {name}=. It starts from the whole float model.")
        options.setdefault("device_map", "auto" if torch.cuda.is_available() else None)
        model = load(model, **options)
    elif not isinstance(model, nn.Module):
        raise TypeError(f"compare takes a model or its name, not a {type(model).__name__}. For a pipeline, its .model.")
    elif options:
        raise TypeError(
            f"compare got {', '.join(options)} with a model that is already loaded. "
            "Options of aoquant.load need the model's name."
        )
    running.predicts_tokens(model)  # refuses what `evaluate` would, before anything is quantized
    if report(model).coverage:
        raise ValueError(
            "the model is quantized already, and compare starts from a float one. Give the float model or its name "
            "first, and this one among the configs."
        )
    return model


def _shallow_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode that shares the parameters' memory. Quantizing replaces parameters and never writes to one.

    So the caller's model is not even run, and there is nothing to put back after a failure.
    """
    require_whole(model, "compared")
    checks.check_values([site for site in sites(model) if site.tensor.is_meta])
    try:
        clone = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"the model cannot be copied ({error}). Give its name, or load it afresh.") from error
    for (path, copied), original in zip(clone.named_modules(), model.modules(), strict=True):
        if (forward := vars(copied).get("forward")) is not None and forward is vars(original).get("forward"):
            raise ValueError(
                f"the forward of {path or 'the model'} was replaced, perhaps by torch.compile, and a copy would still "
                "run the original weights. Give the model's name, or load it afresh."
            )
    return clone.eval()


def _dtype_name(model: nn.Module) -> str:
    return str(max(model.parameters(), key=torch.numel).dtype).removeprefix("torch.")


def _trial(
    label: str, model: Any, quality: Evaluation, tokenizer: Any, compile: bool | None, fp8_kv: bool = False
) -> tuple[Trial, Speed]:
    found, rates = report(model), measure(model, tokenizer, compile, fp8_kv)
    kernels = list(dict.fromkeys(weight.kernel for weight in found.weights if weight.kernel))
    return Trial(label, kernels, found.bytes_after, rates.input, rates.output, quality), rates


def _notes(results: list[tuple[Trial, Speed]], methods: list[MethodOption]) -> Iterator[str]:
    yield f"Quality: against the float model, on {results[0][0].quality.tokens:,} tokens; ± is one standard error."
    if len(methods) == 1 and methods != ["rtn"]:
        yield f"Method: {method_name(methods[0])}."
    ways = dict.fromkeys(speed.how for _, speed in results)
    for way in ways:
        which = ", ".join(row.config for row, speed in results if speed.how == way)
        yield f"Speed of {which}: {way}." if len(ways) > 1 else f"Speed: {way}."
    if any(speed.disturbed for _, speed in results):
        yield "Other work was using the CPU, so the speeds are low and uneven. Measure again when it is idle."
