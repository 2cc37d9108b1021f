"""A router as the kernels that include topk.cuh read it, and the same in plain torch for what they cannot take."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from aoquant.kernels.cuda.norm.rms_norm import Norm, NormKind, value_bytes
from aoquant.kernels.cuda.runtime import Constant, Struct

MAX_EXPERTS = 1024
ROUTING = Struct(
    "Routing",
    weight="const uint4*",
    shared_gate="const uint4*",
    norm_weight="const uint4*",
    bias="const void*",
    choice_bias="const void*",
    expert_scales="const void*",
    topk_ids="i64*",
    topk_weights="float*",
    shared_weights="float*",
)


class RouterForm(NamedTuple):
    """All that a kernel must know of a `Router`, apart from its values."""

    num_experts: int = 1
    top_k: int = 1
    normalize: bool = True
    sigmoid: bool = False
    float32_logits: bool = False
    num_groups: int = 1
    top_groups: int = 1
    logit_scale: float = 1.0
    routed_scale: float = 1.0
    router_norm: NormKind = NormKind.NO_NORM
    router_eps: float = 0.0
    router_bias_bytes: int = 0
    choice_bias_bytes: int = 0
    expert_scale_bytes: int = 0
    shared_gate: bool = False
    shared_slots: int = 0
    float32_weight: bool = False

    @property
    def num_logits(self) -> int:
        return self.num_experts + self.shared_gate

    @property
    def config(self) -> dict[str, Constant]:
        return {name.upper(): value for name, value in self._asdict().items()}


class Routed(NamedTuple):
    topk_ids: Tensor
    topk_weights: Tensor
    shared_weights: Tensor | None


class Router(NamedTuple):
    """The fields of the engine's `Router`, which describes them, and the sigmoid gate of a shared expert."""

    weight: Tensor
    top_k: int
    normalize: bool = True
    bias: Tensor | None = None
    sigmoid: bool = False
    float32: bool = False
    choice_bias: Tensor | None = None
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    expert_scales: Tensor | None = None
    norm: Norm | None = None
    shared_gate: Tensor | None = None  # a plain row in the stream's dtype; not with `norm`
    shared_slots: int = 0  # list the shared expert among the choices, as this many experts after the last

    @property
    def logit_scale(self) -> float:
        return self.weight.shape[1] ** -0.5 if self.norm else 1.0

    @property
    def form(self) -> RouterForm:
        groups = (self.num_groups, self.top_groups) if self.top_groups < self.num_groups else (1, 1)
        return RouterForm(
            len(self.weight),
            self.top_k,
            bool(self.normalize),
            self.sigmoid,
            self.float32,
            *groups,
            self.logit_scale,
            float(self.scale),
            *NormKind.of(self.norm),
            value_bytes(self.bias),
            value_bytes(self.choice_bias),
            value_bytes(self.expert_scales),
            self.shared_gate is not None,
            self.shared_slots,
            self.weight.dtype == torch.float32,
        )

    def kernels_multiply(self, dtype: torch.dtype) -> bool:
        """Whether topk.cuh can read its weight."""
        return is_plain(self.weight, dtype) or (is_plain(self.weight, torch.float32) and self.shared_gate is None)

    def kernels_choose(self, dtype: torch.dtype) -> bool:
        """Whether topk.cuh can choose its experts, from products that any matmul gave."""
        small = [each for each in (self.bias, self.choice_bias, self.expert_scales) if each is not None]
        size = len(self.weight) // self.num_groups
        grouped = self.num_groups <= 32 and size >= 2 and size * self.top_groups >= self.top_k
        return (
            self.top_k <= 32
            and len(self.weight) <= MAX_EXPERTS
            and (grouped or self.top_groups >= self.num_groups)
            and all(each.dtype in (dtype, torch.float32) and each.is_contiguous() for each in small)
        )

    def pack(self, x: Tensor) -> tuple[Routed, bytes]:
        """Room for the routing of x's tokens, and the `ROUTING` of the kernel that is to fill it."""
        shape = len(x), self.top_k + self.shared_slots
        shared_weights = None if self.shared_gate is None else x.new_empty(len(x), dtype=torch.float32)
        routed = Routed(x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=torch.float32), shared_weights)
        return routed, ROUTING.pack(
            weight=self.weight if self.kernels_multiply(x.dtype) else None,
            shared_gate=self.shared_gate,
            norm_weight=self.norm.weight if self.norm else None,
            bias=self.bias,
            choice_bias=self.choice_bias,
            expert_scales=self.expert_scales,
            **routed._asdict(),
        )

    def products(self, x: Tensor) -> Tensor:
        """`x @ weight.T` in float32. The weight may be quantized, or of any dtype."""
        weight = self.weight
        if type(weight) not in (Tensor, nn.Parameter):
            return nn.functional.linear(x, weight).float()
        if x.is_cuda and weight.dtype == x.dtype:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return x.float() @ weight.float().T

    def choose_in_torch(self, x: Tensor, products: Tensor) -> Routed:
        logits = products * self.logit_scale + (0 if self.bias is None else self.bias.float())
        logits = logits if self.float32 else logits.to(x.dtype).float()
        choice = scores = logits.sigmoid() if self.sigmoid else logits.softmax(1)
        if self.choice_bias is not None:
            choice = scores + self.choice_bias.float()
        if self.top_groups < self.num_groups:
            groups = choice.unflatten(1, (self.num_groups, -1))
            sums = groups.topk(min(2, groups.shape[2])).values.sum(2)
            dropped = torch.ones_like(sums, dtype=torch.bool).scatter_(1, sums.topk(self.top_groups).indices, False)
            choice = groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        ids = choice.topk(self.top_k).indices
        weights = scores.gather(1, ids)
        weights = self.scale * (weights / (weights.sum(1, True) + 1e-20) if self.normalize else weights)
        if self.expert_scales is not None:
            weights = weights * self.expert_scales.float()[ids]
        shared_weights = None if self.shared_gate is None else (x @ self.shared_gate.T).float().sigmoid().flatten()
        return Routed(ids.contiguous(), weights.contiguous(), shared_weights)


def is_plain(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether a kernel can read it as rows of that dtype, 16 bytes at a time."""
    plain = type(weight) in (Tensor, nn.Parameter) and weight.dtype == dtype
    return plain and weight.is_contiguous() and weight.data_ptr() % 16 == 0
