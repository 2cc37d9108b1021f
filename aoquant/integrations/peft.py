"""PEFT's LoRA on quantized layers. Importing it applies the patches, once PEFT and such a layer are both in use.

PEFT has no registry for other libraries' weights, and would take ours for torchao's own: every layer for a `Linear`,
and none that can be merged. So a few of its functions are wrapped. Each is unchanged for a weight that is not ours.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import dora, layer, model, variants
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge
from torch import Tensor, nn

from aoquant.models.state import drop_note, method_of, record_notes, state_of, update_state
from aoquant.models.structure import float_class
from aoquant.nn import moe
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize import merging
from aoquant.utils.compat import patch
from aoquant.utils.compat.peft import ACTIVATE_LORA
from aoquant.utils.compat.torch import own_parameters

_MERGE_NOTE = "an adapter was merged into {} weights, which were quantized again: that adds rounding noise"
_RESCALING_METHODS = ("awq", "best")


def _wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Replace `owner.name` by a function that is given the original first."""

    def replace(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        def wrap(original: Any) -> Any:
            return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

        patch(owner, name, wrap, "adapters may not work on quantized layers")
        return wrapper

    return replace


def _base(module: nn.Module) -> nn.Module:
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else module


def _target(adapted: Any) -> tuple[nn.Module, str, QuantTensor | None]:
    """The module and the name of the parameter that a LoRA layer adapts, and that parameter if it is ours."""
    base, name = _base(adapted), getattr(adapted, "parameter_name", "weight")
    weight = own_parameters(base).get(name)
    return base, name, weight if isinstance(weight, QuantTensor) else None


# Adding an adapter


@_wraps(model, "dispatch_torchao")
def _dispatch(original: Any, target: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """No torchao layer for a `QuantTensor`: None selects PEFT's plain classes, which call it like a float layer."""
    return None if _target(target)[2] is not None else original(target, *args, **kwargs)


@_wraps(layer.ParamWrapper, "update_layer")
@_wraps(layer.Linear, "update_layer")
def _update_layer(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    base, name, weight = _target(self)
    if weight is not None and (method := method_of(base, name)) in _RESCALING_METHODS:
        warnings.warn(
            f"method {method!r} rescaled this model's channels, so an adapter suits it only if it is trained on this "
            "very model, and then suits no other. To share adapters with the float model, use method 'rtn' or 'gptq'.",
            stacklevel=1,
        )
    return original(self, *args, **kwargs)


@_wraps(dora, "dequantize_module_weight")
@_wraps(variants, "dequantize_module_weight")
def _float_weight(original: Any, module: nn.Module) -> Tensor:
    """The dequantized weight, from which DoRA takes the norm of each row."""
    weight = original(module)
    return weight.dequantize() if isinstance(weight, QuantTensor) else weight


# LoRA on MoE experts


@_wraps(layer.ParamWrapper, ACTIVATE_LORA)
def _activate(original: Any, self: Any, active: list[str]) -> Any:
    """Apply LoRA inside the MoE forward pass. PEFT would keep a float copy of all the experts for the backward pass."""
    base, name, weight = _target(self)
    names = [each for each in active if each in self.lora_A]
    if weight is None or not names:
        return original(self, active)
    if not moe.follows_convention(float_class(base)):
        raise NotImplementedError(
            f"target_parameters cannot adapt the quantized {type(base).__name__}.{name}. Name a linear layer in "
            "target_modules instead, or leave this one in float with exclude=."
        )
    if not hasattr(self, "get_delta_factors"):
        raise NotImplementedError("adapters on quantized experts need peft 0.21 or later: upgrade it")
    return moe.adapted(base, name, [self.get_delta_factors(each) for each in names])


# Merging


@contextmanager
def _dequantized(base: nn.Module, name: str, weight: QuantTensor) -> Iterator[None]:
    """Swap in a float32 copy of the weight, where a small delta is not rounded away, for PEFT's own code to work on."""
    values = weight.dequantize_into(torch.empty(weight.shape, dtype=torch.float32, device=weight.device))
    own_parameters(base)[name] = nn.Parameter(values, requires_grad=False)
    try:
        with torch.no_grad():
            yield
    finally:
        own_parameters(base)[name] = weight


def _requantized(weight: QuantTensor, values: Tensor) -> QuantTensor:
    if not torch.stack(torch.aminmax(values)).to(weight.dtype).isfinite().all():
        raise ValueError(f"the adapter makes a weight NaN or infinite in {weight.dtype}, so it was not merged into it")
    rows = values.mT if weight.transposed else values
    matrices = map(merging.merge, weight.matrices(), [rows] if weight.experts is None else rows)
    where = weight.device, weight.dtype, weight.forced
    return QuantTensor.placed(matrices, weight.spec, weight.experts, weight.transposed, *where)


@_wraps(layer.Embedding, "merge")
@_wraps(layer.ParamWrapper, "merge")
@_wraps(layer.Linear, "merge")
def _merge(original: Any, self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    base, name, weight = _target(self)
    if weight is None:
        return original(self, safe_merge, adapter_names)
    names = [each for each in check_adapters_to_merge(self, adapter_names) if each in self.r]
    if not names:
        return None
    note = _MERGE_NOTE.format(weight.spec.scheme)
    warnings.warn(f"{note}. For an exact merge, call aoquant.dequantize(model) first.", stacklevel=1)
    earlier, bias = list(self.merged_adapters), own_parameters(base).get("bias")
    old_bias = None if bias is None else bias.detach().clone()
    try:
        with _dequantized(base, name, weight):
            original(self, safe_merge, names)
            merged = _requantized(weight, getattr(base, name))
    except BaseException:
        self.merged_adapters[:] = earlier
        if bias is not None:
            bias.data = old_bias  # type: ignore[assignment]
        raise
    # A new parameter, and not new values: a tied embedding or lm_head has its own adapter, or none.
    setattr(base, name, nn.Parameter(merged, requires_grad=False))
    record_notes(base, [note])
    if not earlier:
        update_state(self, unmerged=weight)
    return None


@_wraps(layer.Embedding, "unmerge")
@_wraps(layer.ParamWrapper, "unmerge")
@_wraps(layer.Linear, "unmerge")
def _unmerge(original: Any, self: Any) -> None:
    base, name, weight = _target(self)
    before = state_of(self).unmerged
    update_state(self, unmerged=None)
    if weight is None or not self.merged:
        return original(self)
    if before is None:
        raise ValueError(
            "the adapter was merged before this model was quantized, so it cannot be taken out again. Reload the "
            "model, quantize it, and then add the adapter."
        )
    with _dequantized(base, name, weight):
        original(self)  # for its biases and its records
    setattr(base, name, nn.Parameter(before.to(weight.device, weight.dtype), requires_grad=False))
    drop_note(base, _MERGE_NOTE.format(weight.spec.scheme))
    return None
