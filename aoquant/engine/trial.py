"""The trial of a runner against the model's own forward pass.

A model's classes may be known while their code is patched, or has changed with transformers' version. A few layers
show that. Through many, one tipped router could change everything.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from aoquant.engine import families
from aoquant.engine.batch import Batch, Chunk, Needs
from aoquant.engine.request import Request
from aoquant.engine.spec import ModelSpec

Forward = Callable[[Batch, None], Tensor]

_PROMPT, _TOKENS, _PROMPTS = 3, 7, 4
_TOLERANCE = 0.15  # of the logits' spread, for the median token; rounding costs about a hundredth


def run(model: Any, forward_of: Callable[[ModelSpec], Forward], seed: int = 0) -> tuple[Tensor, Tensor]:
    """The runner's logits and the model's, for a short prompt and a few decode steps through a layer of each kind."""
    model = families.shallow(model)
    spec = families.read(model)
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(len(spec.embed.weight), (1, _TOKENS), generator=generator, device="cpu")
    inputs = {"input_ids": ids.to(spec.device), "position_ids": torch.arange(_TOKENS, device=spec.device)[None]}
    expected = model(**inputs, use_cache=False, return_dict=True).logits[0, _PROMPT - 1 :]
    forward = forward_of(spec)
    return torch.cat(
        [forward(batch, None).clone() for batch in _batches(ids[0].tolist(), spec.needs)]
    ).float(), expected.float()


def _batches(ids: list[int], needs: Needs) -> Iterator[Batch]:
    """The steps of one request, which has the first page of each kind and the first slot."""
    request, slots, window_pages = Request(ids, 1), (0,) if needs.slot_cost else (), [0] if needs.window else []
    request.pages, request.window_pages, request.long_rope = [0], window_pages, 0 < needs.long_from < len(ids)
    for start, end in pairwise([0, *range(_PROMPT, len(ids) + 1)]):
        chunk = Chunk(request, start, end - start, True, read_slot=0 if slots and start else None, write_slots=slots)
        yield Batch([chunk], start > 0, num_pages=1, num_slots=len(slots), num_window_pages=len(window_pages))


def check(model: Any, forward_of: Callable[[ModelSpec], Forward]) -> None:
    """Raise unless the runner passes with one of a few prompts. Wrong code fails with all, a tipped router with few."""
    for seed in range(_PROMPTS):
        found, expected = run(model, forward_of, seed)
        error = ((found - expected).std(1) / expected.std(1).clamp(min=1e-30)).median().item()
        if error <= _TOLERANCE or not expected.isfinite().all():
            return
    raise RuntimeError(f"its logits differ from the model's own by {error:.0%} of their spread")
