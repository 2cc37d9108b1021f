"""`apply_quant` and its inverse. Everything is checked first; then weights are replaced one at a time."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

from torch import Tensor, nn
from torchao.core.config import AOBaseConfig
from torchao.quantization import FqnToConfig

from aoquant import kernels
from aoquant.core.budget import parse_budget
from aoquant.core.scheme import Scheme, parse
from aoquant.models import diffusion, generate_state, running
from aoquant.models.state import Method, forget, method_of, record, record_method, record_skip, state_of
from aoquant.models.structure import CONVOLUTION, TABLE, Site, sites
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize import checks, torchao_native
from aoquant.quantize.calibration import MethodOption, allocation, method_name, parse_method
from aoquant.quantize.calibration.data import Samples
from aoquant.quantize.calibration.driver import Calibration
from aoquant.quantize.selection import Choice, Patterns, listed, require_some, select
from aoquant.quantize.torchao_config import SchemeConfig, quantize
from aoquant.utils.progress import progress

Model = TypeVar("Model")  # an `nn.Module`, or a diffusers pipeline
Config: TypeAlias = str | AOBaseConfig | None
Recipe: TypeAlias = Scheme | AOBaseConfig

_UNFINISHED = "apply_quant stopped before it got here; the same call again finishes the job"
_UNFINISHED_BUDGET = "apply_quant stopped before it got here; a budget starts again from the float model"
_UNFINISHED_FUNCTION = "apply_quant stopped before it got here; a function starts again from the float model"
_UNCALIBRATED = "plain rounding, as it is outside the blocks or is shared"
_WARN_FRACTION = 0.1  # of a model's elements: if more than this cannot be quantized, there is a warning


def apply_quant(
    model: Model,
    config: Config | Mapping[str, Config],
    *,
    method: MethodOption = "rtn",
    calibration: Any = None,
    exclude: Patterns = None,
    include: Patterns = None,
    kernel: str | None = None,
    fast_generate: bool | None = None,
) -> Model:
    """Quantize a model's linear layers and experts in place, and return the model.

    Args:
        model: Any `nn.Module` in float32, float16 or bfloat16, on the device where it will run. Of a diffusers
            pipeline, the transformer or UNet is quantized.
        config: A string such as `"int4wo-128"`, a torchao config, or a mapping from name pattern to either.
            `None`, `""` and `"none"` change nothing. `"auto-4.5bit"` or `"auto-6GB"` measures the model, and gives
            each layer the scheme that makes the best of that size.
        method: `"rtn"` rounds to the nearest code. `"awq"`, `"gptq"` and `"best"` take longer and lose less.
            A function is called with each matrix, which has a `weight`, a `hessian` and `grid()`, and returns
            `(values, grid)`, such as `grid.round(matrix.weight), grid`.
        calibration: Text for all but `"rtn"`: strings, conversations, token ids, or the path of a text or JSON Lines
            file. Without it the model generates its own.
        exclude: Name patterns to leave float, besides the output head, routers, towers and keep-in-fp32 modules.
        include: Name patterns to quantize although they are among those defaults.
        kernel: The name of a kernel to use, instead of the best one that can run.
        fast_generate: False keeps `model.generate` in transformers' own loop. Otherwise, on a GPU, it takes the fused
            step whenever that honours all of a call's arguments. The default keeps an earlier False.

    Raises:
        ValueError: For a bad string, pattern, kernel, weight or text, or if a `method` function fails or returns
            values that are off its grid. The model is then unchanged.
            Also if calibration meets numbers that are not finite: the blocks before that one are then quantized.
    """
    if diffusion.is_pipeline(model) or diffusion.is_model(model):
        diffusion.refuse_calibration(parse_method(method) != "rtn" or calibration is not None or parse_budget(config))
    if diffusion.is_pipeline(model):
        apply_quant(diffusion.denoisers(model), config, exclude=exclude, include=include, kernel=kernel)
        return model
    if not isinstance(model, nn.Module):
        raise _not_a_model(model)
    generate_state.check_fast_generate(fast_generate)
    method, samples = parse_method(method), Samples(model, calibration)
    check_method(config, method, calibration)
    kernel = None if kernel is None else kernels.named(kernel).name
    if budget := parse_budget(config):
        exclude, include = listed(exclude), listed(include)
        config = allocation.plan(model, budget, samples.few, exclude=exclude, include=include, kernel=kernel)
    recipes = parse_recipes(config)
    if not any(recipes.values()):
        if fast_generate is not None:
            generate_state.record_fast_generate(model, fast_generate)
        return model
    choices: list[Choice[Recipe]] = select(model, recipes, exclude=exclude, include=include)
    work = _check(choices, kernel)
    calibrating = _prepare(model, choices, work, method, samples)
    if calibrating:
        calibrating.prepare(kernel)

    generate_state.record_fast_generate(model, fast_generate)
    if work:
        generate_state.drop_engines(model)
    for site, reason in ((choice.site, choice.reason) for choice in choices):
        _record(site, None if reason == (site.skip_reason or site.unsupported_reason) else reason)
    for tied, _ in work:
        for site in tied:
            _record(site, _UNFINISHED_BUDGET if budget else _UNFINISHED_FUNCTION if callable(method) else _UNFINISHED)
    if calibrating:
        calibrating.run(kernel)
        work = [(tied, recipe) for tied, recipe in work if not _is_done(tied[0], recipe, kernel)]
    with progress("Quantizing", sum(tied[0].elements for tied, _ in work)) as bar:
        for tied, recipe in work:
            for site in tied:
                if not _is_quantized(site):
                    rounded = Method(name=method_name(method), outcome=_UNCALIBRATED, fell_back=True)
                    record_method(site.module, site.parameter, rounded)
            _replace(tied, recipe, kernel)
            bar.update(tied[0].elements)
    warn_of_gaps(choices)
    return model


def dequantize(model: Model) -> Model:
    """Put float weights back in place of the quantized ones, and return the model. What rounding lost stays lost."""
    if diffusion.is_pipeline(model):
        dequantize(diffusion.components(model))
        return model
    if not isinstance(model, nn.Module):
        raise _not_a_model(model)
    quantized = [site for site in sites(model) if _is_quantized(site)]
    for site in quantized:
        if type(site.tensor).dequantize is Tensor.dequantize:
            raise ValueError(
                f"{site.name} is of type {type(site.tensor).__name__}, which torchao cannot dequantize. "
                "Reload the float model."
            )
    generate_state.forget_generating(model)
    with progress("Dequantizing", sum(site.elements for site in quantized)) as bar:
        for site in quantized:
            if _is_quantized(site):
                _restore(site)
            bar.update(site.elements)
    forget(model)
    return model


def _not_a_model(model: object) -> TypeError:
    hint = "Load it with aoquant.load(name)." if isinstance(model, str) else "For a pipeline, pass its .model."
    return TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}. {hint}")


def parse_recipes(config: Config | Mapping[str, Config]) -> dict[str, Recipe | None]:
    """Any form of config as a mapping from name pattern to scheme, torchao config or None."""
    if isinstance(config, FqnToConfig):
        config = {"*" if key == "_default" else key: value for key, value in config.fqn_to_config.items()}
    mapping = config if isinstance(config, Mapping) else {"*": config}
    if not mapping:
        raise ValueError("the mapping is empty. Give it name patterns, as in {'*': 'int8wo', 'mlp': 'int4wo-128'}.")
    return {pattern: _recipe(value) for pattern, value in mapping.items()}


def _recipe(config: Any) -> Recipe | None:
    if isinstance(config, SchemeConfig):
        return parse(config.string)
    if isinstance(config, type) and issubclass(config, AOBaseConfig):
        raise TypeError(f"the config must be an instance: write {config.__name__}()")
    return config if isinstance(config, AOBaseConfig) else parse(config)


def check_method(config: Any, method: MethodOption, calibration: Any) -> None:
    """Refuse a method or a text that would go unused."""
    if parse_budget(config):
        return
    if method == "rtn" and calibration is not None:
        raise ValueError("plain rounding uses no calibration text. Name a method too: best, gptq or awq.")
    if method != "rtn" and any(isinstance(recipe, AOBaseConfig) for recipe in parse_recipes(config).values()):
        name = method_name(method)
        raise ValueError(f"method {name!r} is for config strings: torchao's own configs round in their own way.")


def _prepare(
    model: nn.Module,
    choices: list[Choice[Recipe]],
    work: list[tuple[list[Site], Recipe]],
    method: MethodOption,
    data: Samples,
) -> Calibration | None:
    if method == "rtn":
        return None
    for site in (choice.site for choice in choices if choice.scheme and _is_quantized(choice.site)):
        # A name does not tell a function from another, or from an edited one, so its work is never taken as done.
        if callable(method) or method_of(site.module, site.parameter) != method:
            raise ValueError(
                f"{site.name} is already quantized, and method {method_name(method)!r} needs float values. "
                "Reload the float model."
            )
    pending = {tied[0]: recipe for tied, recipe in work if isinstance(recipe, Scheme)}
    pending = {site: scheme for site, scheme in pending.items() if not _is_quantized(site)}
    # After an interruption, all that is left may lie outside the blocks.
    resumed = any(choice.scheme and _is_quantized(choice.site) for choice in choices)
    if not pending or (
        resumed and not any(site.name.startswith(tuple(f"{p}." for p in running.blocks(model))) for site in pending)
    ):
        return None
    return Calibration(model, pending, method, data)


def _check(choices: list[Choice[Recipe]], kernel: str | None) -> list[tuple[list[Site], Recipe]]:
    """Each tensor that is to change, as the sites that hold it, with its recipe."""
    for choice in choices:
        if isinstance(choice.scheme, AOBaseConfig):
            if kernel:
                raise ValueError("kernel= is for config strings: torchao's own configs run torchao's kernels")
            reasons = map(torchao_native.unsupported_reason, (choice.site, *choice.site.shared))
            if reason := next(filter(None, reasons), None):
                choice.give_up(reason)
    pending = [(c.site, c.scheme) for c in choices if c.scheme and not _is_done(c.site, c.scheme, kernel)]
    checks.check_values([site for site, _ in pending if not _is_quantized(site)])

    supported: dict[object, bool] = {}
    work: dict[int, tuple[list[Site], Recipe]] = {}
    by_name = {choice.site.name: choice for choice in choices}
    for site, recipe in pending:
        kind = (id(recipe), site.tensor.shape, site.tensor.dtype, site.tensor.device)
        if isinstance(recipe, AOBaseConfig) and kind not in supported:
            supported[kind] = torchao_native.dry_run(site, recipe)
        if isinstance(recipe, Scheme) and kernel:
            checks.check_kernel(site, recipe, kernel)
        if supported.get(kind, True):
            work.setdefault(id(site.tensor), ([], recipe))[0].append(site)
        else:
            by_name[site.name].give_up(f"torchao's {type(recipe).__name__} skips this shape")
    require_some(choices)
    return list(work.values())


def _is_done(site: Site, recipe: Recipe, kernel: str | None) -> bool:
    made_by = state_of(site.module).torchao_configs.get(site.parameter)
    if torchao_native.is_native(site.tensor) and made_by == repr(recipe):
        return True
    return checks.is_done(site, recipe) and kernel in (None, getattr(site.tensor, "kernel", None))


def _is_quantized(site: Site) -> bool:
    return isinstance(site.tensor, QuantTensor) or torchao_native.is_native(site.tensor)


def _record(site: Site, reason: str | None) -> None:
    record_skip(site.module, site.parameter, None if _is_quantized(site) else reason)


def _replace(tied: list[Site], recipe: Recipe, kernel: str | None) -> None:
    if isinstance(recipe, Scheme):
        shared: Any = nn.Parameter(_pack(tied[0], recipe, kernel), requires_grad=False)
        for site in tied:
            layer.install(site.module, site.parameter, shared)
    else:
        shared = torchao_native.quantize(tied[0], recipe)
        for site in tied:
            record(site.module, "torchao_configs", site.parameter, repr(recipe))
            setattr(site.module, site.parameter, shared)
    for site in tied:
        record_skip(site.module, site.parameter, None)


def _pack(site: Site, scheme: Scheme, kernel: str | None) -> QuantTensor:
    old = site.tensor
    if not isinstance(old, QuantTensor):
        return quantize(old, scheme, transposed=site.transposed, kernel=kernel)
    # The same scheme for another kernel: the codes carry over exactly.
    if old.experts is None:
        return QuantTensor.from_weight(old.unpack(), old.dtype, transposed=old.transposed, kernel=kernel)
    experts = map(old.unpack, range(old.experts))
    return QuantTensor.from_experts(experts, old.experts, old.dtype, transposed=old.transposed, kernel=kernel)


def _restore(site: Site) -> None:
    old: Any = site.tensor
    values = nn.Parameter(old.dequantize().to(old.dtype), requires_grad=False)
    for each in (site, *site.shared):
        setattr(each.module, each.parameter, values)
        layer.restore(each.module, each.parameter)


def warn_of_gaps(choices: list[Choice[Recipe]]) -> None:
    """Warn of what stays float where the caller would not expect it: half of a tied pair, or much of the model."""
    staying = {choice.site.name for choice in choices if choice.scheme is None}
    for site in (choice.site for choice in choices if choice.scheme is not None):
        if tied := next((other.name for other in site.shared if other.name in staying), None):
            warnings.warn(
                f"{site.name} is tied to {tied}, which stays float, so its quantized copy adds memory and saves none. "
                f"To quantize the two as one tensor, name {tied.removesuffix('.weight')!r} in include= (--include).",
                stacklevel=3,
            )
    gaps = [choice for choice in choices if choice.unable and choice.reason not in (TABLE, CONVOLUTION)]
    fraction = sum(choice.site.elements for choice in gaps) / sum(choice.site.elements for choice in choices)
    if fraction > _WARN_FRACTION:
        largest = max(gaps, key=lambda choice: choice.site.elements)
        warnings.warn(
            f"{fraction:.0%} of the weights cannot be quantized, such as {largest.site.name}: {largest.reason}. "
            "print(aoquant.report(model)) lists them.",
            stacklevel=3,
        )
