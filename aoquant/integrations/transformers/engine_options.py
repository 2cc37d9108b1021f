"""The arguments of `model.generate` that the engine serves itself: a drafter, and the KV cache's dtype.

They are taken out before transformers reads the rest. It then prepares a call of its plain loop, which the engine
replaces, and not of its assisted one, which takes no batches and no recurrent models.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from aoquant.engine import fast_generate, settings
from aoquant.engine.speculation import options as speculation
from aoquant.models.state import state_of

_TRANSFORMERS_OWN = (
    *("assistant_tokenizer", "assistant_early_exit", "assistant_ensemble_weight", "speculation_type"),
    *("custom_generate", "cache_implementation", "past_key_values", "cache", "inputs_embeds"),
)


def by_name(generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments after `self`, as keywords."""
    bound = inspect.signature(generate).bind(None, *args, **kwargs).arguments
    return {name: value for name, value in bound.items() if name not in ("self", "kwargs")} | bound.get("kwargs", {})


def take(model: Any, kwargs: dict[str, Any]) -> tuple[fast_generate.Extras, str | None]:
    """Remove from `kwargs` what the engine will serve. If a drafter stays for transformers, also give the reason."""
    fp8_kv, passed = settings.is_fp8(kwargs.pop("kv_cache_dtype", None)), kwargs.get("generation_config")
    defaults = vars(model.generation_config)
    options = defaults | {
        name: value for name, value in vars(passed or model.generation_config).items() if value is not None
    }
    options |= kwargs
    wanted = None
    if not (reason := _why_not(model, options, fp8_kv)):
        try:
            wanted = speculation.read(options, model)
        except settings.UnsupportedError as error:
            reason = str(error).partition(". ")[0]
    if reason:
        if fp8_kv:
            raise fast_generate.no_fp8(reason)
        return fast_generate.Extras(), reason
    for name in settings.DRAFTER_OPTIONS:
        kwargs.pop(name, None)
        if getattr(passed, name, None) is not None:
            passed = kwargs["generation_config"] = copy.deepcopy(passed)
            setattr(passed, name, None)
        if defaults.get(name) is not None:
            kwargs[name] = None
    return fast_generate.Extras(wanted, fp8_kv), None


def _why_not(model: Any, options: Mapping[str, Any], fp8_kv: bool) -> str | None:
    if not state_of(model).fast_generate:
        return "fast_generate=False was given"
    for name in (
        *settings.other_loops(options),
        *(name for name in _TRANSFORMERS_OWN if options.get(name) is not None),
    ):
        return f"the call has {name}"
    return fast_generate.why_no_engine(model, fp8_kv)
