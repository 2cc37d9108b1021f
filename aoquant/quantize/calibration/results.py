"""The result of calibrating one block, its form in the journal, and its size on disk."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits
from aoquant.models.state import Method
from aoquant.models.structure import Site

_GROUP_BYTES = 4  # a float32 scale, or a 16-bit one and a zero point
_MATRIX_BYTES = 2048  # for its tensors' names and headers


@dataclass
class BlockResult:
    """What replaces a block's parameters, by their names in the block."""

    folded: dict[str, Tensor]  # float parameters into which AWQ scales were folded
    weights: dict[str, list[Weight]]  # one for each expert
    notes: dict[str, Method]

    def to_entry(self) -> dict[str, Any]:
        weights = {name: list(map(_packed, stack)) for name, stack in self.weights.items()}
        return {"folded": self.folded, "weights": weights, "notes": self.notes}

    @staticmethod
    def from_entry(entry: dict[str, Any]) -> BlockResult:
        weights = {name: [_unpacked(**each) for each in stack] for name, stack in entry["weights"].items()}
        return BlockResult(entry["folded"], weights, entry["notes"])


def stored_bytes(site: Site, scheme: Scheme) -> int:
    """An upper estimate of a weight's bytes in the journal or a checkpoint, whose groups must divide in_features."""
    width = site.tensor.shape[-2 if site.transposed else -1]
    groups = site.elements // math.gcd(width, scheme.group_size or width)
    return site.elements * scheme.bits // 8 + groups * _GROUP_BYTES + site.tensor.shape[:-2].numel() * _MATRIX_BYTES


def _packed(weight: Weight) -> dict[str, Any]:
    codes = bits.pack(weight.codes, weight.scheme.bits).cpu()
    return vars(weight) | {"scheme": asdict(weight.scheme), "codes": codes, "width": weight.in_features}


def _unpacked(scheme: dict[str, Any], codes: Tensor, width: int, **others: Any) -> Weight:
    parsed = Scheme(**scheme)
    return Weight(parsed, bits.unpack(codes, parsed.bits, width), **others)
