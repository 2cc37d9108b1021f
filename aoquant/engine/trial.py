"""The trial of a runner against the model's own forward pass.

A model's classes may be known while their code is patched, or has changed with transformers' version. A few layers
show that. Through many, one tipped router could change everything.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aoquant.engine import families
from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.request import Request
from aoquant.engine.spec import ModelSpec

Forward = Callable[[Batch, None], Tensor]

_PROMPT, _TOKENS = 3, 7
_TOLERANCE = 0.15  # of the logits' spread, for the median token; rounding costs about a hundredth


def run(model: Any, forward_of: Callable[[ModelSpec], Forward]) -> tuple[Tensor, Tensor]:
    """The logits of a short prompt and of a few decode steps through the first layers: the runner's and the model's."""
    model = families.shallow(model)
    spec = families.read(model)
    ids = torch.randint(len(spec.embed.weight), (1, _TOKENS), generator=torch.Generator().manual_seed(0), device="cpu")
    expected = model(input_ids=ids.to(spec.device), use_cache=False, return_dict=True).logits[0, _PROMPT - 1 :]
    request, forward = Request(ids[0].tolist(), 1), forward_of(spec)
    request.pages = [0]
    chunks = [Chunk(request, 0, _PROMPT, True), *(Chunk(request, at, 1, True) for at in range(_PROMPT, _TOKENS))]
    found = [forward(Batch([chunk], chunk.start > 0, 1), None).clone() for chunk in chunks]
    return torch.cat(found).float(), expected.float()


def check(found: Tensor, expected: Tensor) -> None:
    error = ((found - expected).std(1) / expected.std(1).clamp(min=1e-30)).median().item()
    if expected.isfinite().all() and not error <= _TOLERANCE:
        raise RuntimeError(f"its logits differ from the model's own by {error:.0%} of their spread")
