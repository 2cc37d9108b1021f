"""`QuantTensor`: the parameter that stands in for a float weight, and calls its kernel."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchao.utils import TorchAOBaseTensor

from aoquant import kernels
from aoquant.kernels.base import Packed, Spec
from aoquant.weight import Weight


class QuantTensor(TorchAOBaseTensor):
    """A kernel's packed tensors, with the shape and dtype of the float parameter that they replace."""

    tensor_data_names: ClassVar = ["codes"]
    tensor_attribute_names: ClassVar = ["key", "kernel", "experts", "transposed", "dtype"]
    optional_tensor_data_names: ClassVar = ["scales", "zeros", "order"]

    def __new__(
        cls, codes: Tensor, key: str, kernel: str, experts: int | None, transposed: bool, dtype: torch.dtype, **_: Any
    ) -> QuantTensor:
        spec = Spec.from_key(key)
        matrix = (spec.in_features, spec.out_features) if transposed else (spec.out_features, spec.in_features)
        shape = matrix if experts is None else (experts, *matrix)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)

    def __init__(
        self,
        codes: Tensor,
        key: str,
        kernel: str,
        experts: int | None,
        transposed: bool,
        dtype: torch.dtype,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        self.codes, self.scales, self.zeros, self.order = codes, scales, zeros, order
        self.key, self.kernel, self.experts, self.transposed = key, kernel, experts, transposed

    @property
    def spec(self) -> Spec:
        return Spec.from_key(self.key)

    @property
    def packed(self) -> Packed:
        return Packed(self.codes, self.scales, self.zeros, self.order)

    @property
    def packed_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.packed if tensor is not None)

    @property
    def notes(self) -> list[str]:
        chosen, notes = kernels.choose(self.spec, self.device, self.dtype)
        return notes if chosen.name == self.kernel else []

    def dequantize(self) -> Tensor:
        values = self.unpack().dequantize(self.dtype)
        return values.mT.contiguous() if self.transposed else values

    @staticmethod
    def from_weight(
        weight: Weight, dtype: torch.dtype, *, transposed: bool = False, kernel: str | None = None
    ) -> QuantTensor:
        """Pack a matrix or a stack of experts where it lies. `transposed` is for parameters of shape `[..., K, N]`."""
        if weight.codes.ndim == 3:
            count = len(weight.codes)
            experts = map(weight.expert, range(count))
            return QuantTensor.from_experts(experts, count, dtype, transposed=transposed, kernel=kernel)
        spec = Spec.of(weight)
        chosen, _ = kernels.choose(spec, weight.codes.device, dtype, kernel)
        packed = chosen.pack(weight)
        chosen.written(packed)
        rest = {"scales": packed.scales, "zeros": packed.zeros, "order": packed.order}
        return QuantTensor(packed.codes, spec.key, chosen.name, None, transposed, dtype, **rest)

    @staticmethod
    def from_experts(
        experts: Iterable[Weight], count: int, dtype: torch.dtype, *, transposed: bool = False, kernel: str | None = None
    ) -> QuantTensor:
        """Pack `count` experts of one `Spec` as they arrive, so that only one is ever unpacked."""
        for index, weight in zip(range(count), experts, strict=True):
            if index == 0:
                spec = Spec.of(weight)
                chosen, _ = kernels.choose(spec, weight.codes.device, dtype, kernel)
            elif Spec.of(weight) != spec:
                raise ValueError(f"expert {index} is {Spec.of(weight)}, but expert 0 is {spec}")
            one = chosen.pack(weight)
            if index == 0:
                packed = Packed._make(None if t is None else t.new_empty(count, *t.shape) for t in one)
            for whole, part in zip(packed, one, strict=True):
                if whole is not None and part is not None:
                    whole[index] = part
        chosen.written(packed)
        rest = {"scales": packed.scales, "zeros": packed.zeros, "order": packed.order}
        return QuantTensor(packed.codes, spec.key, chosen.name, count, transposed, dtype, **rest)

    def unpack(self, expert: int | None = None) -> Weight:
        """The neutral weight, `[..., N, K]` even where the parameter is transposed; or one expert of it."""
        if self.experts is not None and expert is None:
            return Weight.stack([self.unpack(index) for index in range(self.experts)])
        packed = self.packed if expert is None else self.packed.expert(expert)
        return kernels.KERNELS[self.kernel].unpack(packed, self.spec)


@QuantTensor.implements_torch_function(torch.nn.functional.linear)
def _linear(func: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    x, weight, *rest = args
    bias = rest[0] if rest else kwargs.get("bias")
    return kernels.KERNELS[weight.kernel].linear(x, weight.packed, weight.spec, bias)
