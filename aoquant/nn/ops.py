"""The kernels' entry points as `torch.library` custom ops, opaque to `torch.compile` and with autograd formulas.

A weight is passed as its four packed tensors and its spec's key, followed by the kernel's name. They are all arguments,
so that they are part of what Inductor's caches are keyed on. Arguments are checked before this, in `functional`.

Gradients treat the weight as its float values, with a straight-through estimator for `dq` activation quantization.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from aoquant.core.spec import Spec
from aoquant.kernels import KERNELS
from aoquant.kernels.base import Packed
from aoquant.utils.compat.torch import assert_async

_WEIGHT = "Tensor {0}codes, Tensor? {0}scales, Tensor? {0}zeros, Tensor? {0}order, str {0}key"
_ONE_WEIGHT = _WEIGHT.format("") + ", str kernel"
_Grads = tuple[Tensor | None, ...]


def _weight(arguments: Sequence[Any]) -> tuple[Packed, Spec]:
    return Packed._make(arguments[:4]), Spec.from_key(arguments[4])


def _linear(x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    return KERNELS[weight[-1]].linear(x, *_weight(weight), bias)


def _linear_fake(x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], _weight(weight)[1].out_features)


def _linear_gradients(grad: Tensor, x_ndim: int, bias: Tensor | None, *weight: Any) -> _Grads:
    return linear_backward(grad, *weight), None if bias is None else grad.reshape(-1, grad.shape[-1]).sum(0)


def _experts(x: Tensor, ids: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    return KERNELS[weight[-1]].experts(x, ids, *_weight(weight), bias)


def _experts_fake(x: Tensor, ids: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    return x.new_empty(*ids.shape, _weight(weight)[1].out_features)


def _experts_gradients(grad: Tensor, x_ndim: int, ids: Tensor, bias: Tensor | None, *weight: Any) -> _Grads:
    grad_x = experts_backward(grad, ids, *weight)
    grad_bias = None
    if bias is not None:
        chosen = torch.arange(len(bias), device=ids.device).unsqueeze(1) == ids.flatten()
        grad_bias = chosen.to(grad.dtype) @ grad.flatten(0, 1)
    return grad_x.sum(1) if x_ndim == 2 else grad_x, None, grad_bias


def _swiglu(x: Tensor, ids: Tensor, topk_weights: Tensor, *weights: Any) -> Tensor:
    return KERNELS[weights[-1]].swiglu_experts(x, ids, topk_weights, _weight(weights), _weight(weights[5:]))


def _swiglu_fake(x: Tensor, ids: Tensor, topk_weights: Tensor, *weights: Any) -> Tensor:
    return x.new_empty(x.shape[0], _weight(weights[5:])[1].out_features)


def _swiglu_gradients(grad: Tensor, x: Tensor, ids: Tensor, topk_weights: Tensor, *weights: Any) -> _Grads:
    gate_up, down = (*weights[:5], weights[-1]), weights[5:]
    # The fused forward keeps none of its intermediate results.
    gate, up = experts(x, ids, None, *gate_up).chunk(2, -1)
    activated = silu(gate)
    grad = grad.unsqueeze(1).to(torch.promote_types(grad.dtype, torch.float32))
    grad_topk = (experts(activated * up, ids, None, *down) * grad).sum(-1).to(topk_weights.dtype)
    grad_hidden = experts_backward((grad * topk_weights.unsqueeze(-1)).to(x.dtype), ids, *down)
    grad_gate = torch.ops.aten.silu_backward(grad_hidden * up, gate)
    return experts_backward(torch.cat([grad_gate, grad_hidden * activated], -1), ids, *gate_up).sum(1), None, grad_topk


def _embedding(ids: Tensor, dtype: torch.dtype, *weight: Any) -> Tensor:
    packed, spec = _weight(weight)
    if not ids.numel():
        return _embedding_fake(ids, dtype, *weight)
    # A layout's padding would answer for an id that is too large, and indexing counts a negative one from the end.
    valid = ((ids >= 0) & (ids < spec.out_features)).all()
    message = f"an id is out of range for a table of {spec.out_features} rows"
    if not ids.is_cpu:
        assert_async(valid, message)
    elif not valid:
        raise IndexError(message)
    rows = KERNELS[weight[-1]].rows(packed, spec, ids.reshape(-1).long())
    return rows.dequantize(dtype).view(*ids.shape, spec.in_features)


def _embedding_fake(ids: Tensor, dtype: torch.dtype, *weight: Any) -> Tensor:
    return ids.new_empty(*ids.shape, _weight(weight)[1].in_features, dtype=dtype)


def _linear_backward(grad: Tensor, *weight: Any) -> Tensor:
    with torch.autocast(grad.device.type, enabled=False):
        return (grad @ KERNELS[weight[-1]].dequantize(*_weight(weight), grad.dtype)).contiguous()


def _experts_backward(grad: Tensor, ids: Tensor, *weight: Any) -> Tensor:
    packed, spec = _weight(weight)
    out = grad.new_zeros(*ids.shape, spec.in_features)
    for expert in ids.unique().tolist():
        if 0 <= expert < len(packed.codes):
            chosen = ids == expert
            out[chosen] = _linear_backward(grad[chosen], *packed.expert(expert), *weight[4:])
    return out


def _backward_fake(grad: Tensor, *rest: Any) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], Spec.from_key(rest[-2]).in_features)


def _no_second_derivative(*_: Any) -> _Grads:
    raise NotImplementedError("quantized layers give first derivatives only: call aoquant.dequantize(model) first")


def _define(name: str, schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor], gradients: Any) -> Any:
    """Register one op. `gradients` takes the output's gradient and the op's arguments, and may stop short.

    Only the fused block needs its input again. The others are given its ndim, so that it can be freed.
    """

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        if gradients is not _swiglu_gradients:
            inputs = (inputs[0].ndim, *inputs[1:])
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
        ctx.plain = [None if isinstance(value, Tensor) else value for value in inputs]

    def backward(ctx: Any, grad: Tensor) -> _Grads:
        inputs = [plain or tensor for plain, tensor in zip(ctx.plain, ctx.saved_tensors, strict=True)]
        found = gradients(grad, *inputs)
        return *found, *[None] * (len(inputs) - len(found))

    qualified = f"aoquant::{name}"
    torch.library.define(qualified, f"({schema}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    # A kernel may return a view of its own buffer, which autograd would not let a model add to in place.
    torch.library.impl(qualified, "default", lambda *arguments: run(*arguments).data)
    torch.library.register_fake(qualified, fake)
    torch.library.register_autograd(qualified, backward, setup_context=save)
    return getattr(torch.ops.aoquant, name).default


linear = _define("linear", f"Tensor x, Tensor? bias, {_ONE_WEIGHT}", _linear, _linear_fake, _linear_gradients)
experts = _define(
    "experts", f"Tensor x, Tensor ids, Tensor? bias, {_ONE_WEIGHT}", _experts, _experts_fake, _experts_gradients
)
swiglu_experts = _define(
    "swiglu_experts",
    f"Tensor x, Tensor ids, Tensor shares, {_WEIGHT.format('gate_up_')}, {_WEIGHT.format('down_')}, str kernel",
    _swiglu,
    _swiglu_fake,
    _swiglu_gradients,
)
embedding = _define(
    "embedding", f"Tensor ids, ScalarType dtype, {_ONE_WEIGHT}", _embedding, _embedding_fake, lambda *_: ()
)
linear_backward = _define(
    "linear_backward", f"Tensor grad, {_ONE_WEIGHT}", _linear_backward, _backward_fake, _no_second_derivative
)
experts_backward = _define(
    "experts_backward",
    f"Tensor grad, Tensor ids, {_ONE_WEIGHT}",
    _experts_backward,
    _backward_fake,
    _no_second_derivative,
)
