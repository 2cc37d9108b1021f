"""A drafter's head, which reads a quarter of the bytes: an int4 copy finds the tokens that the float head scores.

No bound says that the best token is among those, so only logits that will be verified may come from it. The int4 copy
alone would lose about a tenth of the accepted drafts.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from aoquant import kernels
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.engine import graphs
from aoquant.engine.bitmasks import Bitmasks
from aoquant.engine.fused.screened_head import SWITCH
from aoquant.engine.head import Head
from aoquant.engine.request import Request
from aoquant.engine.spec import ModelSpec
from aoquant.kernels.cuda.head.screen import MAX_VOCABULARY, Screen
from aoquant.models.generate_state import note_while_alive
from aoquant.utils.table import size

_GROUP_SIZE = 128
_RESCORED = 32
_LEAST_BYTES = 1 << 26
_ROOM = 4  # the memory that must be free for making the copy, as a multiple of the float head's


def suits(spec: ModelSpec) -> bool:
    weight = spec.head.weight
    if type(weight) is not nn.Parameter or spec.head.bias is not None or os.environ.get(SWITCH) == "0":
        return False
    if weight.nbytes < _LEAST_BYTES or len(weight) > MAX_VOCABULARY or weight.shape[1] % _GROUP_SIZE:
        return False
    return not weight.is_cuda or graphs.free_bytes(weight.device) >= _ROOM * weight.nbytes


class DraftHead(Head):
    """For a spec that it `suits`."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        weight, self._kernel = spec.head.weight, kernels.named("marlin")
        rounded = round_to_nearest(weight, Scheme("int4", _GROUP_SIZE))
        self._copy, self._packed = Spec.of(rounded), self._kernel.pack(rounded)
        self._kernel.written(self._packed)
        self._screen = Screen(len(weight), weight.shape[1], spec.logit_scale, spec.logit_cap)
        self._radii = weight.new_zeros(len(weight), dtype=torch.float32)
        self._count = weight.new_zeros(1, dtype=torch.int32)
        held = sum(each.nbytes for each in (*self._packed, self._radii) if each is not None)
        note_while_alive(self, spec.head, f"drafts come from an int4 copy of the head, of {size(held)}")

    def __call__(self, hidden: Tensor, requests: Sequence[Request], mask: Bitmasks | None = None) -> Tensor:
        return self._rough(hidden, len(requests)) if requests else super().__call__(hidden, requests)

    def warm(self, hidden: Tensor) -> None:
        self._rough(hidden, len(hidden))

    def doubt(self) -> None:
        """A copy that is out of date costs only drafts."""

    def _rough(self, hidden: Tensor, count: int) -> Tensor:
        logits = self._kernel.linear(hidden, self._packed, self._copy, None)[:count]
        self._screen(logits, hidden, self._spec.head.weight, self._radii, _RESCORED, self._count)
        return logits
