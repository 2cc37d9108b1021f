"""The matmuls of a `QuantTensor`, checked and sent to its kernel. Kernels trust their arguments.

A call goes straight to the kernel, or through a custom op when a tracer, autograd or autocast has to see it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from aoquant import kernels
from aoquant.core.spec import Spec
from aoquant.kernels.base import Kernel, Packed
from aoquant.nn import ops
from aoquant.utils.compat.torch import is_watched

if TYPE_CHECKING:
    from aoquant.nn.tensor import QuantTensor

_is_grad_enabled = torch.is_grad_enabled


class Plan(NamedTuple):
    """The cached arguments of a direct kernel call. Reading `weight.dtype` would cost more than all the checks."""

    kernel: Kernel
    packed: Packed
    spec: Spec
    dtype: torch.dtype
    device: torch.device | None  # None, which no input matches, on the meta device
    in_features: int
    bias_shape: tuple[int, ...]


def _is_plain(tensor: Tensor, device: torch.device | None) -> bool:
    return type(tensor) is Tensor and tensor.device == device and not (tensor.requires_grad and _is_grad_enabled())


def _is_plain_bias(bias: Tensor, plan: Plan) -> bool:
    return (
        (type(bias) is torch.nn.Parameter or type(bias) is Tensor)
        and bias.dtype is plan.dtype
        and bias.shape == plan.bias_shape
        and bias.device == plan.device
        and bias.is_contiguous()
        and not (bias.requires_grad and _is_grad_enabled())
    )


def linear(x: Tensor, weight: QuantTensor, bias: Tensor | None = None) -> Tensor:
    """`x` times one matrix over its in_features, whether or not the parameter is transposed."""
    if not is_dynamo_compiling():
        kernel, packed, spec, dtype, device, in_features, _ = plan = weight.plan
        shape = x.shape
        if (
            _is_plain(x, device)
            and x.dtype is dtype
            and shape
            and shape[-1] == in_features
            and (bias is None or _is_plain_bias(bias, plan))
            and not is_watched()
        ):
            return kernel.linear(x, packed, spec, bias)
    if bias is not None and bias.shape != (weight.out_features,):
        out = linear(x, weight)
        return out + bias.to(out.dtype).expand_as(out)
    x, bias, result_dtype = _checked(weight, x, bias)
    return ops.linear(x, bias, *_arguments(weight), weight.kernel).to(result_dtype)


def experts(x: Tensor, ids: Tensor, weight: QuantTensor, bias: Tensor | None = None) -> Tensor:
    """`Kernel.experts`, checked."""
    ids = _checked_ids(x, ids)
    if not is_dynamo_compiling():
        plan = weight.plan
        if _is_direct(x, plan) and (bias is None or _is_plain_bias(bias, plan)) and _is_plain(ids, plan.device):
            return plan.kernel.experts(x, ids, plan.packed, plan.spec, bias)
    if bias is not None and bias.shape != (weight.experts, weight.out_features):
        raise RuntimeError(f"{_name(weight)} needs a bias with a row for each expert, not of shape {list(bias.shape)}")
    x, bias, result_dtype = _checked(weight, x, bias)
    return ops.experts(x, ids, bias, *_arguments(weight), weight.kernel).to(result_dtype)


def can_fuse(gate_up: QuantTensor, down: QuantTensor) -> bool:
    """Whether the two make one `swiglu_experts` call."""
    if gate_up.kernel != down.kernel or gate_up.experts != down.experts or gate_up.out_features != 2 * down.in_features:
        return False
    first, second = (gate_up, down) if is_dynamo_compiling() else (gate_up.plan, down.plan)
    return first.dtype == second.dtype and first.device == second.device


def swiglu_experts(x: Tensor, ids: Tensor, topk_weights: Tensor, gate_up: QuantTensor, down: QuantTensor) -> Tensor:
    """`Kernel.swiglu_experts`, checked, for `[T, K]` tokens and two weights that `can_fuse`."""
    ids = _checked_ids(x, ids)
    check_topk_weights(x, ids, topk_weights)
    topk_weights = topk_weights.contiguous()
    if not is_dynamo_compiling():
        first, second = gate_up.plan, down.plan
        if _is_direct(x, first) and _is_plain(topk_weights, first.device) and _is_plain(ids, first.device):
            weights = (first.packed, first.spec), (second.packed, second.spec)
            return first.kernel.swiglu_experts(x, ids, topk_weights, *weights)
    _refuse_tangent(topk_weights)
    x, _, result_dtype = _checked(gate_up, x, None, down)
    out = ops.swiglu_experts(x, ids, topk_weights, *_arguments(gate_up), *_arguments(down), down.kernel)
    return out.to(result_dtype)


def embedding(ids: Tensor, weight: QuantTensor) -> Tensor:
    """The float rows of one matrix that `ids` name."""
    if ids.dtype not in (torch.int64, torch.int32) or ids.device != weight.device:
        raise RuntimeError(f"{_name(weight)} is looked up by int32 or int64 ids on {weight.device}: {_describe(ids)}")
    return ops.embedding(ids, weight.dtype, *_arguments(weight), weight.kernel)


def linear_backward(grad: Tensor, weight: QuantTensor) -> Tensor:
    """`grad` times one matrix over its out_features. No kernel does that, so the weight is dequantized."""
    return ops.linear_backward(grad, *_arguments(weight), weight.kernel)


def check_topk_weights(x: Tensor, ids: Tensor, topk_weights: Tensor) -> None:
    matches = x.ndim == 2 and topk_weights.shape == ids.shape and topk_weights.device == x.device
    if not (matches and topk_weights.is_floating_point()):
        raise RuntimeError(
            f"experts take [tokens, hidden_size] inputs, and float topk_weights on the same device, one per id; got "
            f"inputs {_describe(x)}, ids {_describe(ids)} and topk_weights {_describe(topk_weights)}"
        )


def _is_direct(x: Tensor, plan: Plan) -> bool:
    return _is_plain(x, plan.device) and x.dtype is plan.dtype and x.shape[-1] == plan.in_features and not is_watched()


def _checked_ids(x: Tensor, ids: Tensor) -> Tensor:
    if (
        ids.ndim != 2
        or x.shape[:-1] != (ids.shape[:1] if x.ndim == 2 else ids.shape)
        or ids.dtype not in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
        or ids.device != x.device
    ):
        raise RuntimeError(
            f"experts need integer ids [tokens, top_k] that match the inputs, on the same device; got inputs "
            f"{_describe(x)} and ids {_describe(ids)}"
        )
    return (ids if ids.dtype is torch.int64 else ids.long()).contiguous()


def _checked(
    weight: QuantTensor, x: Tensor, bias: Tensor | None, *others: QuantTensor
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """The input and bias as the kernel may be given them, and the dtype of the result."""
    dtype, device = weight.dtype, weight.device
    if x.ndim == 0 or x.shape[-1] != weight.in_features:
        raise RuntimeError(f"{_name(weight)} has in_features={weight.in_features}, but got shape {list(x.shape)}")
    result_dtype = dtype
    autocast = device.type != "meta" and torch.is_autocast_enabled(device.type) and dtype != torch.float64
    if autocast:
        result_dtype = torch.get_autocast_dtype(device.type)
        if all(_kernel_supports(each.kernel, each.key, device, result_dtype) for each in (weight, *others)):
            dtype = result_dtype
    for role, tensor in (("input", x), ("bias", bias)):
        if tensor is None:
            continue
        if tensor.device != device:
            raise RuntimeError(
                f"{_name(weight)} is on {device}, but its {role} is on {tensor.device}: move one with .to(device)"
            )
        if tensor.dtype != dtype and not (autocast and tensor.is_floating_point()):
            raise RuntimeError(
                f"{_name(weight)} computes in {dtype}, but its {role} is {tensor.dtype}: convert one with .to(dtype)"
            )
        _refuse_tangent(tensor)
    return x.to(dtype), None if bias is None else bias.to(dtype).contiguous(), result_dtype


@torch.compiler.assume_constant_result
def _kernel_supports(kernel: str, key: str, device: torch.device, dtype: torch.dtype) -> bool:
    return kernels.objection(kernels.KERNELS[kernel], Spec.from_key(key), device, dtype) is None


def _refuse_tangent(tensor: Tensor) -> None:
    # A custom op would drop it silently.
    if not is_dynamo_compiling() and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError("quantized layers have no forward-mode derivative: use backward, or dequantize first")


def _arguments(weight: QuantTensor) -> tuple[Any, ...]:
    return weight.codes, weight.scales, weight.zeros, weight.order, weight.key


def _name(weight: QuantTensor) -> str:
    return f"a quantized weight of shape {list(weight.shape)}"


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} ({tensor.dtype}, {tensor.device})"
