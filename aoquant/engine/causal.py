"""A causal transformers model as a function from tokens to next logits, over its own cache or over a static one."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from aoquant.engine import static_cache
from aoquant.engine.settings import UnsupportedError
from aoquant.engine.static_cache import LayerLayout, States
from aoquant.models.hooks import has_other_hook, is_shard_hook
from aoquant.nn import moe
from aoquant.utils.compat import transformers as hf
from aoquant.utils.compat.torch import own_buffers, version_of

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by family and by version of transformers
# Families whose own preparation of inputs and positions does nothing for text under a fixed rotary embedding.
_USUAL_INPUTS = (
    *("phi3", "phimoe", "gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe"),
    *("mamba", "mamba2", "falcon_mamba", "bamba", "falcon_h1", "nemotron_h", "zamba", "zamba2", "inkling_text"),
)
# Families that transformers does not mark as compilable, but of which all that changes in a step is in the cache.
_CAPTURED_ONLY = (
    *("mamba", "falcon_mamba", "falcon_h1", "zamba", "zamba2", "zaya"),
    *("inkling_text", "inkling2_text", "inkling2_loop_text"),
)
_STATE_IN_MODULES = ("recurrent_gemma",)
_MASKING_ATTENTION = ("sdpa", "eager")
_FLASH_ATTENTION = ("flash_attention_2", "flash_attention_3", "flash_attention_4")
_CHANGING_ROPE = "the model's rotary frequencies change with the length"
PREFILL_CHUNK = 2048  # tokens; a padded batch's attention mask is [batch, chunk, length], not [batch, length, length]


def check_model(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        hint = "Load it with aoquant.load(name)." if isinstance(model, str) else "Pass the model that it wraps."
        raise TypeError(f"the model must be a transformers model, not {type(model).__name__}. {hint}")
    if not model.can_generate():
        raise ValueError(f"a {type(model).__name__} does not generate text. For its vectors, use aoquant embed.")
    if model.config.is_encoder_decoder or _overrides(model, "generate"):
        raise UnsupportedError(f"a {type(model).__name__} is not a plain causal language model. Use model.generate.")


def vocabulary(model: Any) -> int:
    """How many token ids the model can read."""
    return model.get_input_embeddings().weight.shape[0]


def why_not_replaced(model: Any) -> str | None:
    """Why nothing can stand in for the model's forward pass, however well it knows the family. None if it can."""
    text, name = _text_config(model), type(model).__name__
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1:
        return f"the model is spread over {', '.join(sorted(map(str, devices)))}"
    if model.training:
        return "the model is in training mode"
    if model.device.type != "meta" and torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    if getattr(model, "peft_config", None):
        return "the model has adapters, which can be switched between calls"
    for path, module in model.named_modules():
        if has_other_hook(module, is_shard_hook, hf.is_from_transformers):
            return f"{path or name} has a hook, which must run for every token"
    if (attention := getattr(text, hf.ATTENTION)) not in (*_MASKING_ATTENTION, *_FLASH_ATTENTION):
        return f"the model's attention is {attention}, which only its own forward pass can run; sdpa is known"
    return _CHANGING_ROPE if _has_rope(model, "dynamic") else None


def why_not_static(model: Any) -> str | None:
    """Why `StaticCacheForward`, or a recording of it, might not do what the model does. None if it will."""
    if reason := why_not_replaced(model):
        return reason
    if (attention := getattr(_text_config(model), hf.ATTENTION)) not in _MASKING_ATTENTION:
        return f"{attention} attention cannot mask a static cache; sdpa can"
    return _why_not_fixed_shapes(model)


def why_not_compiled(model: Any) -> str | None:
    """Why `StaticCacheForward` can be captured in a graph, but not compiled."""
    return None if hf.can_compile_fullgraph(model) else f"transformers cannot compile {type(model).__name__} whole"


def _why_not_fixed_shapes(model: Any) -> str | None:
    text, name = _text_config(model), type(model).__name__
    if _has_rope(model, "dynamic", "longrope"):
        return _CHANGING_ROPE
    if not hf.uses_default_cache(model)() or text.model_type in _STATE_IN_MODULES:
        return f"{name} keeps its state outside transformers' common cache"
    if unknown := static_cache.unknown_layers(text):
        return f"{name} keeps other state than keys, values and states of a fixed size ({', '.join(unknown)})"
    own_inputs = _overrides(model, "prepare_inputs_for_generation") or _overrides(model, hf.PREPARE_POSITION_IDS)
    is_own = hf.is_from_transformers(type(model))
    if own_inputs and not (is_own and model.config.model_type in _USUAL_INPUTS):
        return f"{name} prepares each token's inputs in its own way"
    supported = hf.can_compile_fullgraph(model) or (is_own and model.config.model_type in _CAPTURED_ONLY)
    placed = "position_ids" in _parameters(model) or static_cache.has_only_fixed_state(text)
    if not (supported and placed) or getattr(text, "alibi", False):
        return f"transformers does not support a static cache for {name}"
    return None


def _can_chunk(model: Any) -> bool:
    """Whether a prompt that is read in chunks, over a KV cache, is known to give the logits of one pass."""
    return not (static_cache.has_fixed_state(_text_config(model)) or _why_not_fixed_shapes(model))


def _has_rope(model: Any, *kinds: str) -> bool:
    found = {str(getattr(module, "rope_type", None)) for module in model.modules()}
    return any(kind in each for kind in kinds for each in found)


def _text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def _overrides(model: Any, method: str) -> bool:
    return getattr(type(model), method, None) is not getattr(GenerationMixin, method, None)


def _parameters(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def _held_tensors(model: Any) -> dict[str, tuple[Tensor, int]]:
    """The modules' buffers and tensor attributes, each with its count of writes."""
    return {
        f"{path}.{name}": (value, 0 if value.is_inference() else version_of(value))
        for path, module in model.named_modules()
        for name, value in (vars(module) | own_buffers(module)).items()
        if isinstance(value, Tensor)
    }


class _Forward:
    def __init__(self, model: Any) -> None:
        self.model, self._takes = model, _parameters(model)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), "past_key_values")
        self._fixed = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in self._takes else {})

    def _placement(self, ids: Tensor, starts: Tensor) -> dict[str, Tensor]:
        positions = torch.arange(ids.shape[1], device=ids.device) - starts[:, None]
        found = {"attention_mask": (positions >= 0).long(), "position_ids": positions.clamp(min=0)}
        return found if "position_ids" in self._takes else {"attention_mask": found["attention_mask"]}

    def _chunks(self, length: int, starts: Tensor) -> list[tuple[int, int]]:
        """The ranges of columns in which to read prompts. With no padding there is no mask to keep small."""
        if length <= PREFILL_CHUNK or not starts.any() or not _can_chunk(self.model):
            return [(0, length)]
        return list(pairwise([*range(0, length, PREFILL_CHUNK), length]))


class OwnCacheForward(_Forward):
    def __call__(self, ids: Tensor, starts: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The next logits and the new cache. `cache` is None, or holds all of `ids` but the last column."""
        length = ids.shape[1]
        for begin, end in self._chunks(length, starts) if cache is None else [(length - 1, length)]:
            logits, cache = self.extend(ids[:, :end], starts, cache, end - begin)
        return logits, cache

    def extend(self, ids: Tensor, starts: Tensor, cache: Any, new: int, **inputs: Any) -> tuple[Tensor, Any]:
        """Read the last `new` columns in one pass. The model also gets `inputs`, such as images or their positions."""
        fresh = cache is None
        inputs = self.model.prepare_inputs_for_generation(
            ids,
            next_sequence_length=None if fresh else new,
            is_first_iteration=fresh,
            **(self._placement(ids, starts) | inputs),
            **self._fixed,
            **({} if fresh else {self._cache_name: cache}),
        )
        out = self.model(**inputs, return_dict=True)
        return out.logits[:, -1].to(ids.device), next((out[name] for name in _CACHE_NAMES if name in out), None)


class StaticCacheForward(_Forward):
    """Every layer keeps every token. Sliding windows are left to the mask, so no position lives in Python."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # Quantized experts have a forward of their own, and so are not among these.
        self.float_experts = [module for module in model.modules() if moe.follows_convention(type(module))]
        self._layout: list[LayerLayout] = []  # which the first prompt shows

    def prefill(self, ids: Tensor, starts: Tensor) -> tuple[Tensor, States]:
        """The next logits, and what the cache then holds."""
        cache = static_cache.for_prompts(_text_config(self.model))
        for begin, end in self._chunks(ids.shape[1], starts):
            placement = self._placement(ids[:, :end], starts)
            if begin:
                placement["position_ids"] = placement["position_ids"][:, begin:]
            logits = self._run(ids[:, begin:end], cache, **placement)
        states, layout = static_cache.take_apart(cache)
        self._layout = self._layout or layout
        return logits, states

    def __call__(self, tokens: Tensor, column: Tensor, starts: Tensor, span: Tensor, states: States) -> Tensor:
        """Write `[B, 1]` tokens at `column` of the `states`, and attend to the columns of `span`, which is a range.

        The fixed states move on by a token. Nothing else changes.
        """
        placement = {"attention_mask": span >= starts[:, None]} if states.kv else {}
        if "position_ids" in self._takes:
            placement["position_ids"] = column - starts[:, None]
        return self._run(tokens, static_cache.view(states, self._layout, column, span.shape[0]), **placement)

    @contextmanager
    def states_kept(self, states: States) -> Iterator[None]:
        """Undo what the steps within do to the fixed states, and raise if they keep any state elsewhere."""
        if not static_cache.has_fixed_state(_text_config(self.model)):
            return (yield)
        saved, held = [state.clone() for state in states.fixed], _held_tensors(self.model)
        yield
        for name, (tensor, version) in _held_tensors(self.model).items():
            if name not in held or held[name][0] is not tensor or held[name][1] != version:
                raise RuntimeError(f"{name} changes from step to step, and is not in the cache")
        for state, before in zip(states.fixed, saved, strict=True):
            state.copy_(before)

    @contextmanager
    def experts_without_waits(self) -> Iterator[None]:
        """Run float experts by indexing, whose shapes do not depend on the routing."""
        before = [(module.config, getattr(module.config, hf.EXPERTS)) for module in self.float_experts]
        try:
            for config, _ in before:
                setattr(config, hf.STORED_EXPERTS, "batched_mm")
            yield
        finally:
            for config, implementation in before:
                setattr(config, hf.STORED_EXPERTS, implementation)

    def _run(self, ids: Tensor, cache: Any, **placement: Tensor) -> Tensor:
        out = self.model(input_ids=ids, **{self._cache_name: cache}, **placement, **self._fixed, return_dict=True)
        return out.logits[:, -1]
