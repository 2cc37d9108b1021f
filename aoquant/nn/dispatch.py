"""The torch operations that a `QuantTensor` supports. Any other raises: none falls back to float values.

Matmuls are caught by `__torch_function__`, above autograd, where they are quick and where `torch.compile` can trace
them. Views and copies are caught by `__torch_dispatch__`, and so are matmuls made inside torch's own functions.
Each handler takes the tensor's class first, because this module cannot import it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from aoquant.kernels.base import Packed
from aoquant.nn import functional
from aoquant.utils.compat import torch as compat

if TYPE_CHECKING:
    from aoquant.nn.tensor import QuantTensor

    Class = type[QuantTensor]

aten = torch.ops.aten
_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_OPERATORS: dict[Any, Callable[..., Any]] = {}


def function(cls: Class, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
    if func in _FUNCTIONS:
        return _FUNCTIONS[func](cls, *args, **kwargs) if kwargs else _FUNCTIONS[func](cls, *args)
    with compat.DisableTorchFunctionSubclass():
        return func(*args, **(kwargs or {}))


def operator(cls: Class, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func in _OPERATORS:
        return _OPERATORS[func](cls, *args, **kwargs)
    # Inference mode hands over composite operators whole.
    if func.has_kernel_for_dispatch_key(compat.DispatchKey.CompositeImplicitAutograd):
        return func.decompose(*args, **kwargs)
    raise unsupported(str(func))


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"a quantized weight does not support {what}. Use weight.dequantize() for its float values, or "
        "aoquant.dequantize(model) to put float weights back, or leave this layer in float with exclude=."
    )


def _handles(*targets: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        for target in targets:
            (_OPERATORS if isinstance(target, compat.OpOverload) else _FUNCTIONS)[target] = handler
        return handler

    return register


# Matmuls


def _wrong_axis() -> NotImplementedError:
    return unsupported("a matmul over its out_features, or with another quantized weight")


@_handles(nn.functional.linear)
def _linear(cls: Class, input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    if type(input) is cls or type(weight) is not cls or weight.transposed:
        raise _wrong_axis()
    if weight.experts is not None:
        raise unsupported("linear on a whole stack of experts (pick one with weight[index])")
    return functional.linear(input, weight, bias)


@_handles(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul)
def _matmul(cls: Class, input: Any, other: Any, *, out: Tensor | None = None) -> Tensor:
    if out is not None:
        return out.copy_(_matmul(cls, input, other))
    on_right = type(other) is cls
    x, weight = (input, other) if on_right else (other, input)
    if type(x) is cls or weight.transposed != on_right:
        raise _wrong_axis()
    if on_right or x.ndim == 1:
        return _over_in_features(x, weight)
    return _over_in_features(x.mT, weight).mT.contiguous()


def _over_in_features(x: Tensor, weight: QuantTensor) -> Tensor:
    if weight.experts is None:
        return functional.linear(x, weight)
    if x.ndim == 1:
        return _over_in_features(x.unsqueeze(0), weight).squeeze(-2)
    x = x.expand(*x.shape[:-3], weight.experts, *x.shape[-2:])
    ids = torch.arange(weight.experts, device=x.device).unsqueeze(1).expand(x.shape[:-1])
    return functional.experts(x.flatten(0, -2), ids.reshape(-1, 1), weight).view(*x.shape[:-1], weight.out_features)


@_handles(torch.mm, Tensor.mm)
def _mm(cls: Class, input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    if input.ndim != 2 or mat2.ndim != 2:
        raise RuntimeError(f"mm takes two matrices, not shapes {list(input.shape)} and {list(mat2.shape)}")
    return _matmul(cls, input, mat2, out=out)


@_handles(aten.mm.default)
def _mm_below_autograd(cls: Class, input: Tensor, mat2: Any) -> Tensor:
    # Autograd saw this one, as in `nn.MultiheadAttention`, and so its backward pass asks for the other axis.
    if type(mat2) is cls and not mat2.transposed and compat.current_graph_task_id() != -1:
        return functional.linear_backward(input, mat2)
    return _matmul(cls, input, mat2)


@_handles(torch.bmm, Tensor.bmm, aten.bmm.default)
def _bmm(cls: Class, input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    if input.ndim != 3 or mat2.ndim != 3 or input.shape[0] != mat2.shape[0]:
        raise RuntimeError(f"bmm takes two batches of one size, not shapes {list(input.shape)} and {list(mat2.shape)}")
    return _matmul(cls, input, mat2, out=out)


@_handles(torch.addmm, Tensor.addmm, aten.addmm.default)
def _addmm(
    cls: Class, input: Tensor, mat1: Tensor, mat2: Any, *, beta: float = 1, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    if type(mat2) is not cls or type(mat1) is cls or not mat2.transposed or mat2.experts is not None or mat1.ndim != 2:
        raise unsupported("addmm, other than with a float matrix times a quantized one of shape [K, N]")
    if beta == 1 and alpha == 1:
        result = functional.linear(mat1, mat2, input)
    else:
        result = alpha * functional.linear(mat1, mat2)
        result = result if beta == 0 else result + beta * input
    return result if out is None else out.copy_(result)


@_handles(compat.grouped_mm, compat.aten_grouped_mm.default)
def _grouped_mm(
    cls: Class, input: Tensor, mat2: Any, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    if type(mat2) is not cls or type(input) is cls or not mat2.transposed:
        raise _wrong_axis()
    if offs is None or offs.shape != (mat2.experts,) or input.ndim != 2 or bias is not None:
        raise unsupported("grouped_mm, other than with sorted rows, an offset for each expert and no bias")
    ids = torch.searchsorted(offs, torch.arange(input.shape[0], dtype=offs.dtype, device=offs.device), right=True)
    return functional.experts(input, ids.unsqueeze(1), mat2).squeeze(1).to(out_dtype or input.dtype)


# Lookup


@_handles(nn.functional.embedding)
def _embedding(
    cls: Class, input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Tensor:
    """An embedding lookup. The other options bear only on the table's gradient, and it has none."""
    if max_norm is not None:
        raise unsupported("max_norm, which rewrites the rows that it looks up")
    if type(weight) is not cls or weight.transposed or weight.experts is not None:
        raise unsupported("a lookup, other than of the rows of one matrix")
    return functional.embedding(input, weight)


@_handles(aten.embedding.default)
def _embedding_operator(cls: Class, weight: Any, indices: Tensor, *_: Any, **__: Any) -> Tensor:
    return _embedding(cls, indices, weight)


# Views


def _view(weight: QuantTensor, packed: Packed | None = None, **changes: Any) -> QuantTensor:
    # A view shares its base's version counter, which a tensor made in inference mode cannot take.
    if torch.is_inference_mode_enabled() and not weight.is_inference():
        with torch.inference_mode(False):
            return weight.derive(packed, **changes)
    return weight.derive(packed, **changes)


def _index_experts(weight: QuantTensor, which: Any) -> Packed:
    return Packed._make(None if tensor is None else tensor[which] for tensor in weight.packed)


@_handles(aten.detach.default, aten.alias.default)
def _alias(cls: Class, weight: QuantTensor) -> QuantTensor:
    return _view(weight)


@_handles(aten.permute.default)
def _permute(cls: Class, weight: QuantTensor, dims: list[int]) -> QuantTensor:
    order = [dim % weight.ndim for dim in dims]
    if sorted(order) != list(range(weight.ndim)) or (weight.experts is not None and order[0] != 0):
        raise unsupported(f"permuting to {dims}")
    return _view(weight, transposed=weight.transposed != (order[-1] < order[-2]))


@_handles(aten.transpose.int, aten.t.default)
def _transpose(cls: Class, weight: QuantTensor, first: int = 0, second: int = 1) -> QuantTensor:
    dims = list(range(weight.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(cls, weight, dims)


@_handles(aten.select.int)
def _select(cls: Class, weight: QuantTensor, dim: int, index: int) -> QuantTensor:
    if weight.experts is None or dim not in (0, -3):
        raise unsupported("selecting rows or columns")
    return _view(weight, weight.packed.expert(index), experts=None)


@_handles(aten.unbind.int)
def _unbind(cls: Class, weight: QuantTensor, dim: int = 0) -> list[QuantTensor]:
    return [_select(cls, weight, dim, index) for index in range(weight.shape[dim])]


@_handles(aten.slice.Tensor)
def _slice(
    cls: Class, weight: QuantTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> QuantTensor:
    kept = len(range(weight.shape[dim])[start:end:step])
    if kept == weight.shape[dim]:
        return _view(weight)
    if weight.experts is None or dim not in (0, -3) or step != 1 or not kept:
        raise unsupported("slicing, other than a contiguous range of experts")
    return _view(weight, _index_experts(weight, slice(start, end)), experts=kept)


@_handles(aten.split.Tensor)
def _split(cls: Class, *_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "a quantized weight does not support being split into chunks, which is how FSDP shards a parameter. Leave the "
        "frozen weights out, in each call: fully_shard(module, ignored_params={p for p in model.parameters() if not "
        "p.requires_grad}). For its float values, use weight.dequantize() or aoquant.dequantize(model)."
    )


@_handles(aten.view.default, aten.expand.default)
def _same_shape(cls: Class, weight: QuantTensor, size: list[int], implicit: bool = False) -> QuantTensor:
    if tuple(size) != weight.shape:
        raise unsupported(f"reshaping from {list(weight.shape)} to {list(size)}")
    return _view(weight)


# Copies


@_handles(aten.index.Tensor)
def _gather(cls: Class, weight: QuantTensor, indices: list[Tensor | None]) -> QuantTensor:
    ids, *others = indices
    if weight.experts is None or others or ids is None or ids.ndim > 1 or ids.dtype not in (torch.int32, torch.int64):
        raise unsupported("indexing, other than by a list of experts")
    return weight.derive(_index_experts(weight, ids), experts=ids.shape[0] if ids.ndim else None).written()


@_handles(aten.clone.default, compat.aten_to_copy.default)
def _copy(cls: Class, weight: QuantTensor, dtype: Any = None, device: Any = None, **_: Any) -> QuantTensor:
    return weight.copied(device or weight.device, dtype or weight.dtype)


@_handles(aten.empty_like.default)
def _empty_like(cls: Class, weight: QuantTensor, dtype: Any = None, device: Any = None, **_: Any) -> QuantTensor:
    """For `Module.to_empty`, before a `load_state_dict`."""
    device, dtype = torch.empty(0, device=device or weight.device).device, dtype or weight.dtype
    return cls.placed(None, weight.spec, weight.experts, weight.transposed, device, dtype, weight.forced)


def _float_into_quantized(weight: QuantTensor) -> ValueError:
    return ValueError(
        f"float values cannot be written into a weight that is quantized to {weight.spec.scheme}. Call "
        "aoquant.dequantize(model), load or change the float weights, and quantize again."
    )


@_handles(aten.copy_.default)
def _copy_into(cls: Class, target: Any, source: Any, non_blocking: bool = False) -> Tensor:
    if type(source) is not cls:
        raise _float_into_quantized(target)
    if type(target) is cls:
        target.overwrite(source)
    elif target.shape != source.shape or not target.is_floating_point():
        raise unsupported(f"copying from shape {list(source.shape)} into {list(target.shape)} in {target.dtype}")
    elif not target.is_meta:
        source.dequantize_into(target)
    return target


@_handles(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(cls: Class, weight: QuantTensor, value: Any) -> None:
    if type(value) is not cls:
        raise _float_into_quantized(weight)
    fresh = value.derive()
    with compat.DisableTorchFunctionSubclass():
        weight.data = fresh
    weight.__dict__.update(vars(fresh))


@_handles(aten.equal.default)
def _equal(cls: Class, first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        raise unsupported("comparison with a float tensor")
    if first.shape != second.shape:
        return False
    pairs = [(first, second)] if first.experts is None else zip(first, second, strict=True)
    return all(torch.equal(mine.dequantize(), theirs.dequantize()) for mine, theirs in pairs)


# Being a parameter


@_handles(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _stay_frozen(cls: Class, weight: QuantTensor, requires_grad: bool = True) -> QuantTensor:
    # `nn.Parameter(weight)` asks by default, and `load_state_dict(assign=True)` by habit: neither means to train it.
    if requires_grad and isinstance(weight, nn.Parameter):
        warnings.warn(
            "a quantized weight cannot be trained, so its requires_grad stays False. Train an adapter beside it, or "
            "call aoquant.dequantize(model) first.",
            stacklevel=3,
        )
    return weight


@_handles(Tensor.data_ptr)
def _identity(cls: Class, weight: QuantTensor) -> int:
    """A stand-in address, by which accelerate tells tied weights from others. The real one is 0 for all of them.

    The high bit keeps it from being an address, so that no foreign kernel reads packed codes as floats.
    """
    return 0 if weight.codes.is_meta else weight.codes.data_ptr() | 1 << 62


@_handles(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
def _no_export(cls: Class, *_: Any, **__: Any) -> None:
    raise unsupported("export as an array, which offloading to disk also needs")


@_handles(Tensor.storage)
def _no_storage(cls: Class, weight: QuantTensor) -> None:
    # safetensors ends up here. It would take a NotImplementedError to mean that all such weights are one and the same.
    raise RuntimeError("a quantized weight is not one block of memory: save it with aoquant.save or torch.save")


@_handles(Tensor.share_memory_)
def _share_memory(cls: Class, weight: QuantTensor) -> QuantTensor:
    """Another process is sent a copy, as by pickle. The weight is never trained, so that serves."""
    return weight
