"""The forward pass of fused MoE experts that follow transformers' convention, with no host-device sync.

Such a module holds `gate_up_proj` (or `up_proj`, without a gate) and `down_proj`, says in flags how to read them, and
is called with hidden states `[T, K]`, `topk_ids` `[T, top_k]` and `topk_weights` `[T, top_k]`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.nn import functional
from aoquant.nn.tensor import QuantTensor
from aoquant.utils.compat.torch import own_parameters
from aoquant.utils.compat.transformers import APPLY_GATE, APPLY_POST_EXPERT_NORM, has_default_gate, is_silu
from aoquant.utils.compat.transformers import follows_convention as follows_convention

_FACTORS = "_aoquant_factors"  # not part of a model's state: it holds the adapters of one call, which may be compiled


def first_name(module: Any) -> str:
    """The name of the first projection's stacked weight."""
    return "gate_up_proj" if module.has_gate else "up_proj"


def activate(module: Any, hidden: Tensor) -> Tensor:
    """The activation, gated or not, between the two projections."""
    return getattr(module, APPLY_GATE)(hidden) if module.has_gate else module.act_fn(hidden)


def is_quantized(module: Any) -> bool:
    parameters = own_parameters(module)
    return any(type(parameters.get(name)) is QuantTensor for name in ("down_proj", "gate_up_proj", "up_proj"))


@contextmanager
def adapted(module: nn.Module, name: str, factors: list[tuple[Tensor, Tensor, float]]) -> Iterator[None]:
    """A context in which each LoRA term `scale * left @ right` acts as if added to the quantized parameter `name`."""
    outer = module.__dict__.get(_FACTORS, {})
    module.__dict__[_FACTORS] = outer | {name: factors}
    try:
        yield
    finally:
        module.__dict__[_FACTORS] = outer


def forward(module: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    name = first_name(module)
    first, down = _weight(module, name), _weight(module, "down_proj")
    if (
        type(first) is QuantTensor
        and type(down) is QuantTensor
        and is_swiglu(module)
        and functional.can_fuse(first, down)
    ):
        return _as(functional.swiglu_experts(_for_weight(x, first), topk_ids, topk_weights, first, down), x.dtype)
    functional.check_topk_weights(x, topk_ids, topk_weights)
    topk_shape = tuple(topk_ids.shape)
    hidden = _project(x, topk_ids, first, module, name).flatten(0, 1)
    hidden = activate(module, hidden)
    out = _project(hidden.unflatten(0, topk_shape), topk_ids, down, module, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        known = topk_ids.clamp(0, down.shape[0] - 1)
        out = getattr(module, APPLY_POST_EXPERT_NORM)(out.flatten(0, 1), known.flatten()).unflatten(0, topk_shape)
        topk_weights = topk_weights * (known == topk_ids)
    return (out * topk_weights.unsqueeze(-1).to(torch.promote_types(x.dtype, torch.float32))).sum(1).to(x.dtype)


def _weight(module: Any, name: str) -> Any:
    weight = getattr(module, name)
    if type(weight) is QuantTensor and (weight.experts is None or weight.transposed != module.is_transposed):
        raise ValueError(
            f"{type(module).__name__}.{name} must be a stack of experts, quantized with "
            f"transposed={module.is_transposed}"
        )
    return weight


def is_swiglu(module: Any) -> bool:
    if not module.has_gate or module.has_bias or getattr(module, "has_post_expert_norm", False):
        return False
    is_plain = not module.__dict__.get(_FACTORS) and has_default_gate(module) and module.is_concatenated
    return is_plain and is_silu(module.act_fn)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _for_weight(tensor: Tensor, weight: Any) -> Tensor:
    """The tensor in the weight's dtype. Some models pass float32, which transformers' own backends convert too."""
    eager = type(weight) is QuantTensor and not torch.compiler.is_dynamo_compiling()
    return _as(tensor, weight.plan.dtype if eager else weight.dtype) if tensor.is_floating_point() else tensor


def _project(x: Tensor, topk_ids: Tensor, weight: Any, module: Any, name: str) -> Tensor:
    x = _for_weight(x, weight)
    bias = _for_weight(getattr(module, f"{name}_bias"), weight) if module.has_bias else None
    if type(weight) is not QuantTensor:
        return _float_experts(x, topk_ids, weight if module.is_transposed else weight.mT, bias)
    out = functional.experts(x, topk_ids, weight, bias)
    for left, right, scale in module.__dict__.get(_FACTORS, {}).get(name, ()):
        lora_a, lora_b = (left, right) if module.is_transposed else (right.mT, left.mT)
        out = out + scale * _float_experts(_float_experts(x, topk_ids, lora_a, None), topk_ids, lora_b, None)
    return out


def _float_experts(x: Tensor, topk_ids: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`Kernel.experts` for a float `[E, K, N]` weight: an adapter's, or one of a module's two that is not quantized.

    Each expert's rows are padded to whole blocks for one `bmm`. No shape depends on the routing, so there is no
    host sync, and however long the prompt there are at most 2E blocks, each with a copy of its expert.
    """
    count, slots = weight.shape[0], topk_ids.numel()
    block, blocks = slots // count + 2, torch.sym_min(slots, 2 * count)
    rows = (x.unsqueeze(1).expand(*topk_ids.shape, x.shape[-1]) if x.ndim == 2 else x).flatten(0, 1)
    owners = topk_ids.flatten().long().clamp(0, count - 1)
    ranks = (owners == torch.arange(count, device=topk_ids.device).unsqueeze(1)).cumsum(1)  # [E, slots], from 1
    filled = owners.new_zeros(count).index_add(0, owners, torch.ones_like(owners))
    lengths = (filled + block - 1) // block
    ends = lengths.cumsum(0)
    places = (ends - lengths)[owners] * block + ranks.gather(0, owners.unsqueeze(0)).squeeze(0) - 1
    block_owners = torch.searchsorted(ends, torch.arange(blocks, device=x.device), right=True).clamp(max=count - 1)
    padded = rows.new_zeros(blocks * block, rows.shape[1]).index_copy(0, places, rows)
    out = torch.bmm(padded.view(blocks, block, rows.shape[1]), weight[block_owners]).flatten(0, 1)[places]
    if bias is not None:
        out = out + bias[owners]
    return torch.where((owners == topk_ids.flatten()).unsqueeze(1), out, 0).unflatten(0, tuple(topk_ids.shape))
