"""`QuantTensor`: the tensor subclass that replaces a float weight, and calls its kernel."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchao.utils import TorchAOBaseTensor

from aoquant import kernels, stored
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.kernels.base import Kernel, Packed
from aoquant.nn import dispatch, functional
from aoquant.utils.compat.torch import is_fake, make_wrapper_subclass
from aoquant.version import __version__


class QuantTensor(TorchAOBaseTensor):
    """A kernel's packed tensors, with the shape and dtype of the float parameter that they replace.

    The operations that it supports are the tables in `dispatch`.
    """

    tensor_data_names: ClassVar = ["codes"]
    tensor_attribute_names: ClassVar = ["key", "kernel", "experts", "transposed", "dtype", "forced", "remarks"]
    optional_tensor_data_names: ClassVar = ["scales", "zeros", "order"]

    overwrites: ClassVar[int] = 0  # in this process; torch does not count the writes of a dispatch handler

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    order: Tensor | None
    key: str  # `Spec.key`
    kernel: str
    experts: int | None
    transposed: bool  # the shape is [..., K, N]
    forced: str | None  # the kernel that the user asked for, which is tried first after each move
    remarks: tuple[str, ...]
    in_features: int
    out_features: int
    plan: functional.Plan

    def __new__(cls, codes: Tensor, *fields: Any, requires_grad: bool = False, **rest: Tensor | None) -> Any:
        if not fields:
            # accelerate rebuilds each parameter that it moves as `type(parameter)(value, requires_grad=...)`.
            return nn.Parameter(codes, requires_grad)
        key, kernel, experts, transposed, dtype, forced, remarks = fields
        spec, packed = Spec.from_key(key), Packed(codes, **rest)
        stack = () if experts is None else (experts,)
        matrix = (spec.in_features, spec.out_features) if transposed else (spec.out_features, spec.in_features)
        self = make_wrapper_subclass(cls, (*stack, *matrix), dtype=dtype, device=codes.device)
        device = None if codes.is_meta else codes.device
        plan = functional.Plan(
            kernels.KERNELS[kernel], packed, spec, dtype, device, spec.in_features, (*stack, spec.out_features)
        )
        self.__dict__.update(packed._asdict(), in_features=spec.in_features, out_features=spec.out_features, plan=plan)
        self.__dict__.update(
            key=key, kernel=kernel, experts=experts, transposed=transposed, forced=forced, remarks=remarks
        )
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def from_weight(
        weight: Weight, dtype: torch.dtype, *, transposed: bool = False, kernel: str | None = None
    ) -> QuantTensor:
        """Pack a matrix or a stack of experts where it lies. `transposed` is for parameters of shape `[..., K, N]`."""
        if weight.codes.ndim == 2:
            return _build([weight], None, dtype, transposed, kernel)
        if weight.codes.ndim > 3:
            raise ValueError(f"a weight is a matrix or a stack of them, not of shape {list(weight.codes.shape)}")
        count = len(weight.codes)
        return _build(map(weight.expert, range(count)), count, dtype, transposed, kernel)

    @staticmethod
    def from_experts(
        experts: Iterable[Weight],
        count: int,
        dtype: torch.dtype,
        *,
        transposed: bool = False,
        kernel: str | None = None,
    ) -> QuantTensor:
        """Pack `count` experts of one `Spec` as they arrive, so that only one is ever unpacked."""
        return _build(experts, count, dtype, transposed, kernel)

    @staticmethod
    def placed(
        matrices: Iterable[Weight] | None,
        spec: Spec,
        experts: int | None,
        transposed: bool,
        device: torch.device,
        dtype: torch.dtype,
        forced: str | None,
    ) -> QuantTensor:
        """A weight packed for `device`, on the forced kernel if that can run there. Without matrices it is zero."""
        kernel, notes = _reselect_kernel(spec, device, dtype, forced)
        if matrices is None:
            matrices = [_zero(spec, device)] * (experts or 1)
        packed = _pack(kernel, spec, matrices, experts)
        return _wrap(packed, spec.key, kernel.name, experts, transposed, dtype, forced, notes).written()

    @property
    def spec(self) -> Spec:
        return self.plan.spec

    @property
    def packed(self) -> Packed:
        return self.plan.packed

    @property
    def packed_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.packed if tensor is not None)

    @property
    def notes(self) -> list[str]:
        """Why better kernels were passed over, and how this one departs from the scheme."""
        return list(self.remarks)

    def unpack(self, expert: int | None = None) -> Weight:
        """The unpacked `Weight`, `[..., N, K]` even where the parameter is transposed; or one expert of it."""
        if self.experts is not None and expert is None:
            return Weight.stack(list(self.matrices()))
        return self.plan.kernel.unpack(self._values(expert), self.spec)

    def matrices(self) -> Iterator[Weight]:
        """Each expert in turn, or the one matrix."""
        return map(self.unpack, self._indices())

    def dequantize(self) -> Tensor:
        """The float parameter that this stands for."""
        out = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return out if out.is_meta else self.dequantize_into(out)

    def dequantize_into(self, out: Tensor) -> Tensor:
        """Fill a float tensor of the same shape, one expert at a time."""
        rows = out.mT if self.transposed else out
        for index in self._indices():
            values = self.plan.kernel.unpack(self._values(index), self.spec).dequantize(out.dtype)
            (rows if index is None else rows[index]).copy_(values)
        return out

    def derive(self, packed: Packed | None = None, **changes: Any) -> QuantTensor:
        """The same weight with other packed tensors or attributes."""
        known = {**vars(self), "dtype": self.plan.dtype, **changes}
        return _wrap(packed or self.packed, *(known[name] for name in self.tensor_attribute_names))

    def copied(self, device: torch.device, dtype: torch.dtype) -> QuantTensor:
        """A copy on the best kernel for `device` and `dtype`."""
        if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise dispatch.unsupported(f"conversion to {dtype}")
        device = torch.empty(0, device=device).device  # "cuda" gains its index
        here = self.codes.device
        if device.type == "meta" or (device, dtype) == (here, self.plan.dtype):
            kernel, notes = self.plan.kernel, self.remarks
        else:
            self._values(None)
            kernel, notes = _reselect_kernel(self.spec, device, dtype, self.forced)
        if kernel.name == self.kernel and device.type in (here.type, "meta"):
            packed = Packed._make(None if tensor is None else tensor.to(device, copy=True) for tensor in self.packed)
        else:
            packed = self._repacked(kernel, device)
        return self.derive(packed, kernel=kernel.name, dtype=dtype, remarks=notes).written()

    def overwrite(self, source: QuantTensor) -> None:
        """Take the values of a weight of the same kind, in place: views and CUDA graphs see the new ones."""
        if (source.key, source.experts, source.transposed) != (self.key, self.experts, self.transposed):
            raise ValueError(
                f"{source._kind()} cannot be copied into {self._kind()}. Quantize the model as the saved one was, or "
                "pass assign=True to load_state_dict to take the saved weights as they are."
            )
        kernel, device = self.plan.kernel, self.codes.device
        if device.type == "meta":
            return
        alike = source.kernel == self.kernel and source.codes.device.type == device.type
        # Whatever can fail is done before the first write.
        packed = source.packed if alike else source._repacked(kernel, device)
        for mine, theirs in zip(self.packed, packed, strict=True):
            if mine is not None and theirs is not None:
                mine.copy_(theirs)
        QuantTensor.overwrites += 1
        self.written()

    def written(self) -> QuantTensor:
        """Tell the kernel that the packed tensors were filled. It may synchronize with the device."""
        if not is_fake(self.codes) and not self.codes.is_meta:
            self.plan.kernel.written(self.packed)
        return self

    def _repacked(self, kernel: Kernel, device: torch.device) -> Packed:
        moved = (weight.map(lambda tensor: tensor.to(device, copy=True)) for weight in self.matrices())
        return _pack(kernel, self.spec, moved, self.experts)

    def _indices(self) -> Iterable[int | None]:
        return [None] if self.experts is None else range(self.experts)

    def _values(self, expert: int | None) -> Packed:
        if self.codes.is_meta:
            raise NotImplementedError(
                "this quantized weight is on the meta device and has no values. If it is offloaded, load it first; "
                "to allocate it, use to_empty() and then load_state_dict()."
            )
        return self.packed if expert is None else self.packed.expert(expert)

    def _kind(self) -> str:
        spec = self.spec
        extras = ", transposed" * self.transposed + ", reordered" * spec.reordered
        return f"{spec.scheme} of shape {list(self.shape)} ({spec.scale_dtype} scales{extras})"

    __torch_function__ = classmethod(dispatch.function)  # type: ignore[assignment]
    __torch_dispatch__ = classmethod(dispatch.operator)  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        where = f"dtype={self.dtype}, device='{self.device}', kernel={self.kernel}"
        return f"QuantTensor({self.spec.scheme}, shape={list(self.shape)}, {where})"

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantTensor:
        twin = memo[id(self)] = self.copied(self.device, self.dtype)
        twin.__dict__.update(copy.deepcopy({k: v for k, v in vars(self).items() if k not in vars(twin)}, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return stored.rebuild_tensor, (stored.record(self),)

    def _stable_hash_for_caching(self) -> str:
        """The key of this weight in `torch.compile`'s caches on disk."""
        inner = [None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in self.packed]
        return repr((__version__, self.key, self.kernel, self.experts, self.transposed, self.plan.dtype, inner))


def _wrap(packed: Packed, *fields: Any) -> QuantTensor:
    return QuantTensor(packed.codes, *fields, scales=packed.scales, zeros=packed.zeros, order=packed.order)


def _build(
    matrices: Iterable[Weight], experts: int | None, dtype: torch.dtype, transposed: bool, forced: str | None
) -> QuantTensor:
    matrices = iter(matrices)
    if (first := next(matrices, None)) is None:
        raise ValueError("a stack of experts needs at least one")
    spec = Spec.of(first)
    kernel, notes = kernels.choose(spec, first.codes.device, dtype, forced)
    matrices = chain(iter([first]), matrices)
    del first  # the iterator lets go of it once it is packed
    packed = _pack(kernel, spec, matrices, experts)
    return _wrap(
        packed, spec.key, kernel.name, experts, transposed, dtype, forced and kernel.name, tuple(notes)
    ).written()


def _reselect_kernel(
    spec: Spec, device: torch.device, dtype: torch.dtype, forced: str | None
) -> tuple[Kernel, tuple[str, ...]]:
    lost = []
    if forced is not None:
        wanted = kernels.KERNELS.get(forced)
        reason = "this release has no such kernel" if wanted is None else kernels.objection(wanted, spec, device, dtype)
        if reason:
            lost, forced = [f"{forced} was asked for, but {reason}"], None
    kernel, notes = kernels.choose(spec, device, dtype, forced)
    return kernel, (*lost, *notes)


def _pack(kernel: Kernel, spec: Spec, matrices: Iterable[Weight], experts: int | None) -> Packed:
    packed, count = None, 0
    for count, weight in enumerate(matrices, 1):
        if count > (experts or 1):
            raise ValueError(f"there are more than the {experts or 1} matrices that were announced")
        if Spec.of(weight) != spec or weight.codes.ndim != 2:
            raise ValueError(f"matrix {count - 1} is {Spec.of(weight)}, but should be a single {spec}")
        one = kernel.pack(weight)
        if experts is None:
            packed = one
            continue
        packed = packed or Packed._make(None if t is None else t.new_empty(experts, *t.shape) for t in one)
        for whole, part in zip(packed, one, strict=True):
            if whole is not None and part is not None:
                whole[count - 1] = part
    if packed is None or count < (experts or 1):
        raise ValueError(f"{experts or 1} matrices were announced, but there are {count}")
    return packed


def _zero(spec: Spec, device: torch.device) -> Weight:
    shape = (spec.out_features, spec.in_features)
    groups = (spec.out_features, -(-spec.in_features // (spec.scheme.group_size or spec.in_features)))
    zeros = None if spec.scheme.symmetric else torch.zeros(groups, dtype=torch.uint8, device=device)
    order = torch.arange(spec.in_features, dtype=torch.int32, device=device) if spec.reordered else None
    scales = torch.zeros(groups, dtype=spec.scale_dtype, device=device)
    row_scales = scales.new_ones(shape[0], 1, dtype=torch.float32) if spec.scheme.has_tensor_scale else None
    return Weight(spec.scheme, torch.zeros(shape, dtype=torch.uint8, device=device), scales, zeros, order, row_scales)
