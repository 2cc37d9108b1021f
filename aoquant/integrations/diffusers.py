"""Patches that let diffusers save a quantized model, and fuse its attention's projections."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from diffusers import ModelMixin
from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention
from torch import nn

from aoquant.checkpoint.save import diffusion as saving
from aoquant.checkpoint.save.saver import SHARD_SIZE
from aoquant.core.weight import Weight
from aoquant.models.diffusion import FUSED, fused_layers
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from aoquant.utils.compat import patch


def install() -> None:
    """It runs again for each quantized layer, since a model's own attention class may have been imported since."""
    _patch_saving()
    for owner in (*_subclasses(AttentionModuleMixin), *_subclasses(Attention)):
        if "fuse_projections" in vars(owner):
            _patch_fusing(owner)


def _subclasses(cls: Any) -> Iterator[type]:
    yield cls
    for each in cls.__subclasses__():
        yield from _subclasses(each)


@functools.cache
def _patch_saving() -> None:
    patch(ModelMixin, "save_pretrained", _wrap_saving, "a quantized diffusers model cannot be saved")


@functools.cache
def _patch_fusing(owner: type) -> None:
    patch(owner, "fuse_projections", _wrap_fusing, "quantized projections cannot be fused")


def _wrap_saving(original: Any) -> Any:
    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments if saving.is_quantized(self) else {}
        if not given or not given.get("safe_serialization", True):
            return original(self, *args, **kwargs)
        if refused := [name for name in ("variant", "push_to_hub", "use_flashpack") if given.get(name)]:
            raise ValueError(f"save_pretrained of a quantized model does not take {refused[0]}=.")
        if given.get("is_main_process", True):
            saving.write(self, given["save_directory"], given.get("max_shard_size", SHARD_SIZE))

    return save_pretrained


def _wrap_fusing(original: Any) -> Any:
    """diffusers joins the float values, and the quantized rows then take their place."""

    @functools.wraps(original)
    def fuse_projections(self: Any, *args: Any, **kwargs: Any) -> None:
        parts: list[Any] = [getattr(self, name, None) for name in {name for names in FUSED.values() for name in names}]
        weights = {part: part.weight for part in parts if isinstance(getattr(part, "weight", None), QuantTensor)}
        if any(not isinstance(part, nn.Linear) for part in weights):
            raise ValueError("projections with LoRA adapters cannot be fused. Unload the adapters, or do not fuse.")
        try:
            for part, weight in weights.items():
                part.weight = nn.Parameter(weight.dequantize(), requires_grad=False)
            original(self, *args, **kwargs)
        finally:
            for part, weight in weights.items():
                part.weight = weight
        for name, sources in fused_layers(self).items():
            if any(source in weights for source in sources):
                _join(getattr(self, name), [source.weight for source in sources])

    return fuse_projections


def _join(fused: nn.Module, weights: list[Any]) -> None:
    specs = {weight.spec.with_rows(1) if isinstance(weight, QuantTensor) else None for weight in weights}
    if len(specs) > 1 or weights[0].spec.reordered or weights[0].spec.scheme.per_tensor:
        warnings.warn(
            "some fused projections are float, because q, k and v differ in scheme or have a scale for the whole "
            "tensor. Quantize them alike, or call unfuse_qkv_projections() to free that memory.",
            stacklevel=3,
        )
        return
    joined = Weight.join([weight.unpack() for weight in weights])
    layer.install(fused, "weight", QuantTensor.from_weight(joined, weights[0].dtype, kernel=weights[0].forced))
