"""`model.generate` on the engine's fused step, for the models that `apply_quant` and `load` have marked.

transformers reads, checks and expands all arguments as ever, and then calls `_sample`, its loop for greedy search and
sampling. That loop is what is replaced. A `custom_generate` callable would not do: it is given neither the streamer nor
the tokenizer for stop strings. The methods are wrapped on their classes, so that models still copy and pickle.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor

from aoquant.models import generate_state
from aoquant.models.state import state_of
from aoquant.utils.compat import patch
from aoquant.utils.compat.torch import APPLY
from aoquant.utils.compat.transformers import SAMPLE

_ENGINE_OPTIONS = ("kv_cache_dtype", "prompt_lookup_num_tokens", "assistant_model", "use_mtp")
_OTHER_METHOD = "the call asked for another method than greedy search or sampling, such as beams or an assistant"
# The model whose `generate` is running, and what `engine_options` took from its arguments
_taken: ContextVar[tuple[Any, Any]] = ContextVar("taken", default=(None, None))


@functools.cache
def wrap_generate() -> None:
    consequence = "model.generate runs in transformers' own, slower loop"
    patch(transformers.GenerationMixin, "generate", _noting_other_loops, consequence)
    patch(transformers.GenerationMixin, SAMPLE, _on_engine, consequence)
    patch(transformers.PreTrainedModel, APPLY, _dropping_engines, "a moved model's old weights are freed late")


def _noting_other_loops(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if state_of(self).fast_generate is None or torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        before, extras, reason = generate_state.last_loop(self), None, None
        if len(args) > 1 or _has_engine_options(self, kwargs):
            from aoquant.integrations.transformers import engine_options

            args, kwargs = (), engine_options.by_name(original, args, kwargs)
            if _has_engine_options(self, kwargs):
                extras, reason = engine_options.take(self, kwargs)
        outer = _taken.set((self, extras))
        try:
            result = original(self, *args, **kwargs)
        finally:
            _taken.reset(outer)
        if generate_state.last_loop(self) is before:
            generate_state.record_loop(self, generate_state.OWN_LOOP, reason or _OTHER_METHOD)
        return result

    return generate


def _has_engine_options(model: Any, kwargs: dict[str, Any]) -> bool:
    configs = getattr(model, "generation_config", None), kwargs.get("generation_config")
    return any(name in kwargs or any(getattr(each, name, None) for each in configs) for name in _ENGINE_OPTIONS)


def _on_engine(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (wanted := state_of(self).fast_generate) is None or torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        if wanted:
            from aoquant.engine import fast_generate  # with the kernels, which most models never need

            owner, extras = _taken.get()
            extras = (extras if owner is self else None) or fast_generate.Extras()
            try:
                return fast_generate.sample(extras, self, *args, **kwargs)
            except fast_generate.NoRunnerError as error:
                reason = str(error)
            if extras.fp8_kv:
                raise fast_generate.no_fp8(reason)
            if extras.speculation:
                warnings.warn(f"decoding goes on without drafts, since {reason}.", stacklevel=2)
        else:
            reason = "fast_generate=False was given"
        generate_state.record_loop(self, generate_state.OWN_LOOP, reason)
        return original(self, *args, **kwargs)

    return sample


def _dropping_engines(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def apply(self: Any, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # A move to where the model is already keeps the engine, whose graphs are dear.
        if generate_state.engine_owners(self):
            probe = torch.zeros(1, dtype=self.dtype, device=self.device)
            if fn(probe) is not probe:
                generate_state.drop_engines(self)
        # Not `original`, which is torch's: that would pass over the bases that a model lists after this one.
        return getattr(super(transformers.PreTrainedModel, self), APPLY)(fn, *args, **kwargs)

    return apply
