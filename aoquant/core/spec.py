"""`Spec`: a quantized weight's scheme, shape and scale dtype, without its values."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property

import torch

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight


@dataclass(frozen=True)
class Spec:
    """All that a kernel must know about a weight, apart from its values. Experts share one."""

    scheme: Scheme
    out_features: int
    in_features: int
    scale_dtype: torch.dtype
    reordered: bool = False

    @staticmethod
    def of(weight: Weight) -> Spec:
        return Spec(
            weight.scheme, weight.out_features, weight.in_features, weight.scales.dtype, weight.order is not None
        )

    def with_rows(self, count: int) -> Spec:
        return replace(self, out_features=count)

    @cached_property
    def key(self) -> str:
        """The spec as text, which is how it passes through a `torch.library` op."""
        scale_dtype = str(self.scale_dtype).removeprefix("torch.")
        return json.dumps([asdict(self.scheme), self.out_features, self.in_features, scale_dtype, self.reordered])

    @staticmethod
    @cache
    def from_key(key: str) -> Spec:
        scheme, out_features, in_features, scale_dtype, reordered = json.loads(key)
        return Spec(Scheme(**scheme), out_features, in_features, getattr(torch, scale_dtype), reordered)
