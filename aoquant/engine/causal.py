"""A causal transformers model as a function from tokens to next logits, over its own cache or over a static one."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, GenerationMixin, PreTrainedModel, StaticLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from aoquant.engine.settings import UnsupportedError
from aoquant.models.hooks import has_other_hook, is_shard_hook
from aoquant.nn import moe
from aoquant.utils.compat import transformers as hf

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by family and by version of transformers
# Families whose own `prepare_inputs_for_generation` does nothing for text under a fixed rotary embedding.
_USUAL_INPUTS = ("phi3", "phimoe", "gemma3")
_MASKING_ATTENTION = ("sdpa", "eager")
_FLASH_ATTENTION = ("flash_attention_2", "flash_attention_3", "flash_attention_4")
_CHANGING_ROPE = "the model's rotary frequencies change with the length"
KV_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer}  # the kinds of cache layer that hold only keys and values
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
    text, name = model.config.get_text_config(decoder=True), type(model).__name__
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1:
        return f"the model is spread over {', '.join(sorted(map(str, devices)))}"
    if model.training:
        return "the model is in training mode"
    if torch.is_autocast_enabled(model.device.type):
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
    if (attention := getattr(model.config.get_text_config(decoder=True), hf.ATTENTION)) not in _MASKING_ATTENTION:
        return f"{attention} attention cannot mask a static cache; sdpa can"
    return _why_not_chunked(model)


def _has_rope(model: Any, *kinds: str) -> bool:
    found = {str(getattr(module, "rope_type", None)) for module in model.modules()}
    return any(kind in each for kind in kinds for each in found)


def _why_not_chunked(model: Any) -> str | None:
    """Why a prompt that is read in chunks, over a KV cache, might give other logits than in one pass."""
    text, name = model.config.get_text_config(decoder=True), type(model).__name__
    if _has_rope(model, "dynamic", "longrope"):
        return _CHANGING_ROPE
    if not {type(layer) for layer in DynamicCache(config=text).layers} <= KV_LAYERS:
        return f"{name} keeps other state than keys and values"
    own_inputs = _overrides(model, "prepare_inputs_for_generation") and model.config.model_type not in _USUAL_INPUTS
    if own_inputs or _overrides(model, hf.PREPARE_POSITION_IDS):
        return f"{name} prepares each token's inputs in its own way"
    takes_positions = "position_ids" in _parameters(model)
    if not hf.can_compile_fullgraph(model) or not takes_positions or getattr(text, "alibi", False):
        return f"transformers does not support a static cache for {name}"
    return None


def _overrides(model: Any, method: str) -> bool:
    return getattr(type(model), method, None) is not getattr(GenerationMixin, method, None)


def _parameters(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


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
        if length <= PREFILL_CHUNK or not starts.any() or _why_not_chunked(self.model):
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

    def prefill(self, ids: Tensor, starts: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The next logits, and each layer's keys and values in turn."""
        cache: Any = DynamicCache()
        for begin, end in self._chunks(ids.shape[1], starts):
            placement = self._placement(ids[:, :end], starts)
            placement["position_ids"] = placement["position_ids"][:, begin:]
            logits = self._run(ids[:, begin:end], cache, **placement)
        return logits, [state for layer in cache.layers for state in (layer.keys, layer.values)]

    def __call__(self, tokens: Tensor, column: Tensor, starts: Tensor, span: Tensor, states: list[Tensor]) -> Tensor:
        """Write `[B, 1]` tokens at `column` of the `states`, and attend to the columns of `span`, which is a range.

        Nothing else changes, so calling it twice does no harm.
        """
        pairs = zip(states[::2], states[1::2], strict=True)
        layers: list[Any] = [_Layer(keys, values, column, span.shape[0]) for keys, values in pairs]
        placement = {"attention_mask": span >= starts[:, None], "position_ids": column - starts[:, None]}
        return self._run(tokens, Cache(layers=layers), **placement)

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


class _Layer(StaticLayer):
    """One call's view of a layer's keys and values."""

    def __init__(self, keys: Tensor, values: Tensor, column: Tensor, span: int) -> None:
        self.keys, self.values, self.is_initialized = keys, values, True
        self.max_cache_len, self._column, self._written = span, column, False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.keys, self.values
        assert keys is not None and values is not None
        keys.index_copy_(2, self._column, key_states)
        values.index_copy_(2, self._column, value_states)
        self._written = True
        return keys[:, :, : self.max_cache_len], values[:, :, : self.max_cache_len]

    def get_seq_length(self) -> Any:
        return self._column[0] + 1 if self._written else self._column[0]
