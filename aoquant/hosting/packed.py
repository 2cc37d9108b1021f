"""`PackedWeight`: a weight as plain tensors in a kernel's layout, and the matmuls that take it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from aoquant.core import lossless
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme, parse
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.kernels import KERNELS
from aoquant.kernels.base import Packed
from aoquant.kernels.cuda.runtime import precompiling
from aoquant.nn import ops
from aoquant.nn.tensor import QuantTensor

_WARMED: set[object] = set()
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _form(tensors: Sequence[Any]) -> tuple[Any, ...]:
    """What `Module.to` would change. A kernel would misread the tensors after that."""
    return tensors[0].device.type, *[each.dtype for each in tensors if each is not None]


class _Block(nn.Module):
    """Rows of one `Spec`. It may have more columns than its input, which is then padded with zeros."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    order: Tensor | None

    def __init__(self, weight: QuantTensor, in_features: int) -> None:
        super().__init__()
        self.key, self.kernel, self.padding = weight.key, weight.kernel, weight.in_features - in_features
        self.description = "; ".join([f"{weight.spec.scheme} on the {weight.kernel} kernel", *weight.notes])
        for name, tensor in zip(Packed._fields, weight.packed, strict=True):
            self.register_buffer(name, tensor, persistent=False)
        self._made_as = _form(weight.packed)

    def _tensors(self) -> tuple[Any, ...]:
        tensors = self.codes, self.scales, self.zeros, self.order
        if _form(tensors) != self._made_as:
            raise ValueError("a PackedWeight was moved or converted, as by .to() or .half(). Pack the weight again.")
        return tensors

    def for_op(self) -> tuple[Any, ...]:
        return *self._tensors(), self.key

    def for_kernel(self) -> tuple[Packed, Spec]:
        return Packed(*self._tensors()), Spec.from_key(self.key)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x = nn.functional.pad(x, (0, self.padding)) if self.padding else x
        if is_compiling():
            return ops.linear(x, bias, *self.for_op(), self.kernel)
        return KERNELS[self.kernel].linear(x, *self.for_kernel(), bias)

    def experts(self, x: Tensor, ids: Tensor) -> Tensor:
        x = nn.functional.pad(x, (0, self.padding)) if self.padding else x
        if is_compiling():
            return ops.experts(x, ids, None, *self.for_op(), self.kernel)
        return KERNELS[self.kernel].experts(x, ids, *self.for_kernel(), None)


class _FloatBlock(nn.Module):
    """Rows that a quantized checkpoint holds in float."""

    values: Tensor
    key, description = "", "float, as in the checkpoint"

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values, persistent=False)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(x, self.values, bias)


class PackedWeight(nn.Module):
    """A matrix `[N, K]` or a stack of experts `[E, N, K]`, from `pack` or a `ShardLoader`.

    It is packed for one device and dtype, and is not to be moved or converted. Its tensors are buffers, so that
    `torch.compile` takes them as inputs.
    """

    blocks: Any

    def __init__(self, shape: Sequence[int], like: Tensor, blocks: Iterable[QuantTensor | Tensor]) -> None:
        super().__init__()
        self.shape, self.dtype, self.device = tuple(shape), like.dtype, like.device
        self.blocks = nn.ModuleList(
            _Block(each, shape[-1]) if isinstance(each, QuantTensor) else _FloatBlock(each) for each in blocks
        )

    @property
    def description(self) -> str:
        """Its scheme and kernel, with any reason why a better kernel was passed over."""
        return " and ".join(dict.fromkeys(block.description for block in self.blocks))


def pack(weight: Tensor, config: str) -> PackedWeight:
    """Quantize a float `[N, K]` matrix or `[E, N, K]` stack to a config string's scheme, on its own device."""
    scheme = parse(config)
    if not isinstance(weight, Tensor) or isinstance(weight, QuantTensor):
        raise TypeError(f"pack needs a plain torch.Tensor, not a {type(weight).__name__}")
    if weight.is_meta or (weight.is_floating_point() and weight.dtype not in _DTYPES):
        raise ValueError(f"pack needs values in bfloat16, float16 or float32, not {weight.dtype} on {weight.device}")
    if scheme is None or weight.ndim not in (2, 3) or not weight.is_floating_point() or not weight.numel():
        raise ValueError(
            f"pack needs a float matrix or a stack of them and a config string such as 'int4wo-128', not "
            f"{weight.dtype} {list(weight.shape)} and {config!r}"
        )
    matrices = [[rounded(matrix, scheme, "the weight")] for matrix in (weight if weight.ndim == 3 else [weight])]
    return assemble(weight.shape, weight, matrices)


def rounded(matrix: Tensor, scheme: Scheme, name: str) -> Weight:
    if not torch.stack(torch.aminmax(matrix)).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values. It is damaged, or overflowed {matrix.dtype}.")
    return round_to_nearest(matrix, scheme)


def assemble(shape: Sequence[int], like: Tensor, matrices: Sequence[Sequence[Any]]) -> PackedWeight:
    """Pack the matrix or the experts, each given as blocks of rows. Experts that differ raise `lossless.Unfit`."""
    if len(shape) == 2:
        (blocks,) = matrices
        if all(isinstance(each, Tensor) for each in blocks):
            return PackedWeight(shape, like, [torch.cat(list(blocks))])
        try:
            blocks = [_joined(blocks)]
        except lossless.Unfit:  # such as a q and a k of different schemes, which are then multiplied apart
            blocks = list(blocks)
        made = (each if isinstance(each, Tensor) else QuantTensor.from_weight(each, like.dtype) for each in blocks)
        return PackedWeight(shape, like, made)
    experts = [_joined(blocks) for blocks in matrices]
    spec = _common(experts)
    stack = QuantTensor.from_experts((lossless.widen(each, spec) for each in experts), len(experts), like.dtype)
    return PackedWeight(shape, like, [stack])


def _common(blocks: Sequence[Any]) -> Spec:
    if not all(isinstance(each, Weight) for each in blocks):
        raise lossless.Unfit("the checkpoint holds it, or a part of it, in float")
    if len({each.in_features for each in blocks}) > 1:
        raise lossless.Unfit("this rank's columns cut the groups of each act-order matrix differently")
    return lossless.common(map(Spec.of, blocks))


def _joined(blocks: Sequence[Any]) -> Weight:
    _common(blocks)
    return lossless.join(blocks)


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for `x` of shape `[..., K]`. It can be compiled and captured, and has no gradient."""
    _check_input(x, weight, 2)
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype != x.dtype or bias.device != x.device):
        raise ValueError(f"a weight of {weight.shape[0]} rows needs a bias of as many, of x's dtype and device")
    if len(weight.blocks) == 1:
        return weight.blocks[0].linear(x, bias)
    y = torch.cat([block.linear(x, None) for block in weight.blocks], -1)
    return y if bias is None else y + bias


def moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    activation: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`sum(topk_weights * down(activation(gate_up(x))))` over each token's experts, from `[T, K]` to `[T, N]`.

    `topk_ids` and `topk_weights` are `[T, top_k]`. An id that names no expert, such as -1 for another rank's, adds
    nothing. The default activation is `silu(first half) * second half`, which is fused with the matmuls.
    """
    _check_input(x, gate_up, 3)
    alike = topk_ids.shape == topk_weights.shape and topk_ids.device == topk_weights.device == x.device
    if (
        x.ndim != 2
        or topk_ids.ndim != 2
        or topk_ids.shape[0] != x.shape[0]
        or topk_ids.is_floating_point()
        or not alike
    ):
        raise ValueError("moe needs x as [T, K], and integer topk_ids and topk_weights as [T, top_k] on its device")
    if down.shape[:-2] != gate_up.shape[:-2] or (down.dtype, down.device) != (x.dtype, x.device):
        raise ValueError("gate_up and down need the same number of experts, dtype and device")
    first, second, ids = gate_up.blocks[0], down.blocks[0], topk_ids.long().contiguous()
    is_fused = activation is None and gate_up.shape[1] == 2 * down.shape[2] and first.kernel == second.kernel
    if is_fused and not first.padding and not second.padding:
        if is_compiling():
            return ops.swiglu_experts(x, ids, topk_weights, *first.for_op(), *second.for_op(), first.kernel)
        return KERNELS[first.kernel].swiglu_experts(x, ids, topk_weights, first.for_kernel(), second.for_kernel())
    hidden = (activation or _swiglu)(first.experts(x, ids))
    _check_input(hidden, down, 3)
    return (second.experts(hidden, ids).float() * topk_weights.unsqueeze(-1)).sum(1).to(x.dtype)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return nn.functional.silu(gate) * up


def _check_input(x: Tensor, weight: PackedWeight, ndim: int) -> None:
    if not isinstance(weight, PackedWeight):
        raise TypeError(f"the weight must be a PackedWeight from pack or a ShardLoader, not a {type(weight).__name__}")
    if len(weight.shape) != ndim:
        raise ValueError(f"linear takes a matrix and moe stacks of experts, not a weight of {list(weight.shape)}")
    if x.shape[-1:] != weight.shape[-1:] or x.dtype != weight.dtype or x.device != weight.device:
        raise ValueError(
            f"a weight of {list(weight.shape)} that was packed for {weight.dtype} on {weight.device} cannot take "
            f"{x.dtype} {list(x.shape)} on {x.device}"
        )


def warm_up(
    token_counts: Iterable[int],
    weight: PackedWeight,
    down: PackedWeight | None = None,
    top_k: int = 1,
    activation: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Compile, side by side, the CUDA kernels of `linear` at these numbers of tokens, or with `down` those of `moe`.

    Without it each is compiled at its first use. Calling it again for weights of the same shape costs nothing.
    """
    counts, keys = sorted(set(token_counts)), [block.key for each in (weight, down) if each for block in each.blocks]
    done = (*keys, weight.shape, weight.dtype, weight.device, top_k, activation, *counts)
    if not counts or done in _WARMED or not any(getattr(each, "kernel", "") == "marlin" for each in weight.blocks):
        return
    x = torch.zeros(counts[-1], weight.shape[-1], dtype=weight.dtype, device=weight.device)
    ids, topk_weights = (x.new_zeros(counts[-1], top_k, dtype=dtype) for dtype in (torch.int64, torch.float32))
    with precompiling():
        for count in counts:
            if down is None:
                linear(x[:count], weight)
            else:
                moe(x[:count], ids[:count], topk_weights[:count], weight, down, activation)
    _WARMED.add(done)
