"""Adapters from transformers' causal models to a `ModelSpec`, one module for each kind of decoder layer.

A vision-language model is read as the text decoder inside it. Its towers play no part.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from aoquant.engine.families import deepseek, gemma, gpt_oss, llama, qwen3_5
from aoquant.engine.families.reader import InexpressibleError, Reader, activation_of, decoder_of
from aoquant.engine.spec import Attention, GatedDelta, LayerSpec, ModelSpec
from aoquant.models.hooks import has_other_hook, is_shard_hook
from aoquant.nn import moe
from aoquant.utils.compat.torch import MODULES, own_modules
from aoquant.utils.compat.transformers import KEEP_IN_FP32, is_from_transformers, is_idle_hook

# By the model type of the text decoder
_FAMILIES = llama.FAMILIES | qwen3_5.FAMILIES | gemma.FAMILIES | gpt_oss.FAMILIES | deepseek.FAMILIES
_VISION_LANGUAGE = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified", "mistral3")
_TORCH_MODULES = (nn.Linear, nn.Embedding, nn.ModuleList, nn.Conv1d, nn.Dropout)
_READ_IN_FP32 = ("A_log", "dt_bias")


def why_not(model: Any) -> str | None:
    """Why `read` might not tell all that the model does. None if it will. The model may be on the meta device."""
    outer, inner = model.config.model_type, model.config.get_text_config(decoder=True).model_type
    if inner not in _FAMILIES or outer not in (inner, *_VISION_LANGUAGE):
        return f"the engine has no layers for {inner if inner not in _FAMILIES else outer} models"
    if not hasattr(model, "lm_head") or not hasattr(model, "model"):
        return f"a {type(model).__name__} is not a decoder with a language-model head"
    if reason := _why_not_modules(model, {outer, inner}) or _why_not_dtypes(model):
        return reason
    try:
        spec = read(model)
    except InexpressibleError as error:
        return str(error)
    return None if spec.kv_bytes_per_token else "the model has no attention layer"


def read(model: Any) -> ModelSpec:
    """The spec of a model that `why_not` accepts."""
    return Reader(model, _FAMILIES[decoder_of(model).config.model_type]).model_spec()


def shallow(model: Any) -> Any:
    """A model that shares this one's modules, but has only one layer of each kind, and at least two."""
    layers, decoder = read(model).layers, decoder_of(model)
    sources = (layer.mixer.kv_source for layer in layers if isinstance(layer.mixer, Attention))
    kept = {source for source in sources if source is not None}
    for index, layer in enumerate(layers):
        if _kind(layer) not in {_kind(layers[each]) for each in kept}:
            kept.add(index)
    order = sorted(kept if len(kept) > 1 else range(min(2, len(layers))))

    # A rotary module may keep notes of its last call, which would make the model seem changed.
    rotary = copy.deepcopy(decoder.rotary_emb)
    inner = _with_children(decoder, layers=nn.ModuleList(decoder.layers[index] for index in order), rotary_emb=rotary)
    if layer_types := getattr(decoder.config, "layer_types", None):
        inner.config = copy.copy(decoder.config)
        vars(inner.config)["layer_types"] = [layer_types[index] for index in order]
    if decoder is not model.model:
        inner = _with_children(model.model, language_model=inner)
    return _with_children(model, model=inner)


def _kind(layer: LayerSpec) -> tuple[object, ...]:
    mixer = layer.mixer
    sight = () if isinstance(mixer, GatedDelta) else (mixer.window, mixer.rope, mixer.cached_values)
    return type(mixer), type(layer.mlp), *sight


def _with_children(module: nn.Module, **children: nn.Module) -> Any:
    twin = copy.copy(module)
    vars(twin)[MODULES] = own_modules(module) | children
    return twin


def _text_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules that a pass over text calls, with their paths."""
    yield "the model", model
    if (decoder := decoder_of(model)) is not model.model:
        yield "model", model.model
    yield from decoder.named_modules(prefix="model" if decoder is model.model else "model.language_model")
    yield from model.lm_head.named_modules(prefix="lm_head")


def _why_not_modules(model: Any, model_types: set[str]) -> str | None:
    config = decoder_of(model).config
    family, splits = config.model_type, _FAMILIES[config.model_type].splits
    homes = [f"models.{name}.modeling_{name}" for name in (each.removesuffix("_text") for each in model_types)]
    for path, module in _text_modules(model):
        cls = vars(type(module)).get("float_class", type(module))
        plain = cls in _TORCH_MODULES or activation_of(module) is not None
        if not plain and not any(is_from_transformers(cls, home) for home in homes):
            return f"{path} is a {cls.__name__}, which the engine's {family} layers do not have"
        if "forward" in vars(module) or has_other_hook(module, is_idle_hook, is_shard_hook):
            return f"{path} has a hook"
        may_be_split = isinstance(module, nn.Linear) or hasattr(module, "experts") or moe.follows_convention(cls)
        if not (splits and may_be_split) and has_other_hook(module, is_idle_hook):
            return f"{path} is split over ranks, which the engine's {family} layers cannot be"
        if not (getattr(module, "is_causal", True) and getattr(config, "is_causal", True)):
            return "the model's attention is not causal"
    return None


def _why_not_dtypes(model: Any) -> str | None:
    dtype = decoder_of(model).embed_tokens.weight.dtype
    in_fp32 = [*_READ_IN_FP32, *(part for names in KEEP_IN_FP32 for part in getattr(model, names, None) or ())]
    parts = [(path, module) for path, module in _text_modules(model) if module is not model]
    for path, module in parts:
        for name, weight in module.named_parameters(path, recurse=False):
            if weight.dtype != dtype and not (weight.dtype == torch.float32 and any(part in name for part in in_fp32)):
                return f"{name} is in {weight.dtype}, unlike the rest"
    return None
