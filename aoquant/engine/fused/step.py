"""The `Step` that replays a `FusedModel`, once that has been seen to agree with the model's own forward pass."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from aoquant.engine import anatomy, causal, graphs
from aoquant.engine.fused.model import FusedModel
from aoquant.engine.fused.prefill import Prefill
from aoquant.engine.prompts import Prompts
from aoquant.engine.sampler import Sampler
from aoquant.kernels.cuda.gemm.plan import WEIGHT_ONLY_MAX_M
from aoquant.kernels.cuda.sampling.greedy import Greedy

_TRIAL_TOKENS = 6
_TRIAL_ERROR = 0.15  # of the logits' spread, for the median token; rounding costs about a hundredth


class FusedStep:
    """There is a graph for each batch size and kind of sampling, made on first use, which serves every length."""

    path, runs_ahead = "fused", True

    def __init__(self, model: Any, max_length: int) -> None:
        self._model, self._max_length = model, max_length
        self._fused: FusedModel | None = None
        self._prefill: Prefill
        self._graphs: dict[tuple[Sampler, int], graphs.Graph] = {}
        self._greedy: dict[Sampler, Greedy] = {}

    def prefill(self, prompts: Prompts) -> Tensor:
        rows = len(prompts.ids)
        if self._fused is None:
            _try(self._model, min(rows, WEIGHT_ONLY_MAX_M))  # where it can, with launches that the batch needs anyway
            self._fused = FusedModel(self._model, self._max_length)
        if not self._fused.has_room(rows):
            self._graphs = {}
            self._fused.make_room(rows)
            self._prefill = Prefill(self._fused, self._max_length)
        return self._prefill(prompts)

    def advance(self, sampler: Sampler) -> None:
        assert self._fused is not None
        key = sampler, sampler.kind
        if key not in self._graphs:
            forward = partial(self._fused, sampler.last, sampler.column, sampler.starts)
            sibling = next(iter(self._graphs.values()), None)
            if not sampler.kind:
                self._greedy[sampler] = Greedy(self._fused.gpu, self._model.dtype, sampler.sequences())
            pick = sampler.pick if sampler.kind else self._greedy[sampler]
            self._graphs[key] = graphs.capture(forward, pick, sampler.last.device, sibling)
        self._graphs[key].replay()

    def finish(self) -> None:
        """The cache stays, since the graphs hold its addresses."""


def _try(whole: Any, rows: int) -> None:
    """The model's classes are known, but their code can be patched, or change with transformers' version.

    A few blocks show that. Through many, one tipped router can change everything.
    """
    model, generator = anatomy.shallow(whole), torch.Generator().manual_seed(0)
    ids = torch.randint(causal.vocabulary(model), (1, _TRIAL_TOKENS), generator=generator).to(model.device)
    expected = model(input_ids=ids, use_cache=False, return_dict=True).logits[0].float()
    fused, starts = FusedModel(model, _TRIAL_TOKENS), ids.new_zeros(rows)
    fused.make_room(rows)
    columns = [ids.new_full([1], column) for column in range(_TRIAL_TOKENS)]
    found = torch.stack([fused(ids[:, column].repeat(rows, 1), column, starts)[-1].float() for column in columns])
    error = ((found - expected).std(1) / expected.std(1).clamp(min=1e-30)).median().item()
    if expected.isfinite().all() and not error <= _TRIAL_ERROR:
        raise RuntimeError(f"its logits differ from the model's own by {error:.0%} of their spread")
