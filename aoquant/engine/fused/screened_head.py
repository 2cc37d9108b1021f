"""A head that reads half the bytes: an int8 copy scores the vocabulary, and the float head only the likely tokens.

The top-k of its logits are the float head's, and the others lie below them. So it serves the requests that look at no
others, and in a greedy step those with a grammar too. The rest get the whole float head.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from aoquant import kernels
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.engine import graphs
from aoquant.engine.bitmasks import Bitmasks
from aoquant.engine.head import Head
from aoquant.engine.request import Request
from aoquant.engine.spec import ModelSpec
from aoquant.kernels.cuda.head.screen import MAX_TOP_K, MAX_VOCABULARY, Screen, checksums
from aoquant.models.generate_state import note_while_alive
from aoquant.utils.table import size

SWITCH = "AOQUANT_HEAD_COPY"
_LEAST_BYTES = 1 << 25  # a smaller head is read in the time of the added launches
_MAX_ROWS = 32
_ROOM = 8  # the memory that must be free for making a copy, as a multiple of its size
_BLOCK_VALUES = 1 << 24  # whose errors are measured at once
_FIRST_COUNT, _COUNT_EVERY = 8, 128  # in steps; reading the count of rescored tokens waits for the device
_MOST_RESCORED = 0.3  # of the vocabulary, in a step; past it the float head alone is faster


class Int8Copy:
    """A head's int8 copy, and for each row a radius: the most that its logit can be off, for an input of norm 1."""

    def __init__(self, weight: Tensor) -> None:
        self.checksums, rounded = checksums(weight), round_to_nearest(weight, Scheme("int8"))
        # Both heads add up in float32, where each term may cost one unit in the last place.
        sums_error, step, radii = 2 * weight.shape[1] * 2.0**-23, max(1, _BLOCK_VALUES // weight.shape[1]), []
        for first in range(0, len(weight), step):
            exact, rough = weight[first : first + step].float(), rounded.rows(slice(first, first + step)).dequantize()
            errors = (exact - rough).norm(dim=1)
            radii.append(errors + sums_error * (exact.norm(dim=1) + errors))
        self.radii, self._kernel, self._spec = torch.cat(radii), kernels.named("marlin"), Spec.of(rounded)
        self._packed = self._kernel.pack(rounded)
        self._kernel.written(self._packed)

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in (*self._packed, self.radii, self.checksums) if each is not None)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernel.linear(x, self._packed, self._spec, None)


_COPIES: WeakValueDictionary[tuple[object, ...], Int8Copy] = WeakValueDictionary()  # a model's engines share one


class ScreenedHead(Head):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._copy: Int8Copy | None = None
        self._prepared = self._trusted = self._paused = self._first_token = False
        self._steps = self._counted = 0

    def __call__(self, hidden: Tensor, requests: Sequence[Request], mask: Bitmasks | None = None) -> Tensor:
        usable = self._prepared and requests and hidden.shape[0] <= _MAX_ROWS
        top_k = max(map(_tokens_that_matter, requests)) if usable else MAX_TOP_K + 1
        has_grammar = usable and any(request.sampling and request.sampling.grammar for request in requests)
        if has_grammar and (top_k > 1 or mask is None):  # a grammar may allow too few tokens to rule any out
            top_k = MAX_TOP_K + 1
        if top_k <= MAX_TOP_K and self._first_token:  # which should not wait for the comparison
            self._first_token = False
        elif top_k <= MAX_TOP_K and (copy := self._current_copy()) and self._pays():
            return self._screened(copy, hidden, len(requests), top_k, mask)
        return super().__call__(hidden, requests)

    def prepare(self) -> None:
        vocabulary, hidden_size = self._spec.head.weight.shape
        self._screen = Screen(vocabulary, hidden_size, self._spec.logit_scale, self._spec.logit_cap)
        self._rescored = torch.zeros(1, dtype=torch.int32, device=self._spec.device)
        self._prepared = True
        self._current_copy()
        self.doubt()  # so that the first call goes as later ones do

    def warm(self, hidden: Tensor) -> None:
        super().warm(hidden)
        if self._copy and len(hidden) <= _MAX_ROWS:
            self._screened(self._copy, hidden, len(hidden), 1)

    def doubt(self) -> None:
        """Compare the copy with the head before its next use. A write through `.data` leaves no other trace."""
        self._trusted, self._first_token = False, True

    def _screened(self, copy: Int8Copy, hidden: Tensor, count: int, top_k: int, mask: Bitmasks | None = None) -> Tensor:
        logits = copy(hidden)[:count]
        if mask:
            mask(logits, torch.finfo(logits.dtype).min)  # an infinity would be rescored
        self._screen(logits, hidden, self._spec.head.weight, copy.radii, top_k, self._rescored)
        return logits

    def _pays(self) -> bool:
        """Whether few enough tokens were rescored lately. Equal calls get equal answers, whatever their timing."""
        self._steps += 1
        if self._steps % _COUNT_EVERY == _FIRST_COUNT:
            most = _MOST_RESCORED * self._screen.vocabulary * (self._steps - self._counted)
            self._paused, self._counted = int(self._rescored) > most, self._steps
            self._rescored.zero_()
        return not self._paused

    def _current_copy(self) -> Int8Copy | None:
        if not self._trusted:
            self._steps, self._counted, self._paused = 0, 0, False
            self._rescored.zero_()
            note_while_alive(self, self._spec.head, self._renew())
            self._trusted = True
        return self._copy

    def _renew(self) -> str | None:
        """Make the copy match the head, or drop it. The result is what the report says."""
        head, weight = self._spec.head, self._spec.head.weight
        key = weight.device, weight.data_ptr(), weight.shape, weight.dtype
        copy, self._copy = _COPIES.get(key), None
        if type(weight) is not nn.Parameter or weight.nbytes < _LEAST_BYTES:
            return None
        if os.environ.get(SWITCH) == "0":
            return f"the engine has no int8 copy of the head, since {SWITCH} is 0"
        if self._spec.is_split or head.bias is not None or len(weight) > MAX_VOCABULARY:
            return "the engine has no int8 copy of the head, which is split over ranks, has a bias, or is too large"
        if copy is None or not copy.checksums.equal(checksums(weight)):
            del copy
            if weight.is_cuda and graphs.free_bytes(weight.device) < _ROOM * weight.numel():
                return "the engine has no int8 copy of the head, since memory is short"
            if not torch.stack(torch.aminmax(weight)).isfinite().all():
                return "the engine has no int8 copy of the head, which has weights that are NaN or infinite"
            copy = _COPIES[key] = Int8Copy(weight.detach())
        self._copy = copy
        return (
            f"the engine holds an int8 copy of the head, of {size(copy.bytes)}, to find the same tokens sooner; "
            f"{SWITCH}=0 leaves it out"
        )


def _tokens_that_matter(request: Request) -> int:
    """How many of the best allowed logits decide the request's token. More than `MAX_TOP_K` if any might."""
    sampling = request.sampling
    if sampling is None or not sampling.uses_raw_ranking:
        return MAX_TOP_K + 1
    top_k = (sampling.top_k or MAX_TOP_K + 1) if sampling.temperature else 1
    return top_k + (len(request.eos_token_ids) if request.min_new_tokens else 0)
