"""A model's logits with its KV cache in fp8.

They come from the plain-torch runner, on any device. It rounds keys and values as the fused step does, and each token
attends to rounded ones, its own too. So one pass over a window gives what decoding it token by token would.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from aoquant.engine import causal, families, torch_runner
from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.pages import pages_for
from aoquant.engine.request import Request
from aoquant.models import running

LABEL = " + fp8 KV"  # after a config's name


def check(model: Any) -> None:
    """Refuse a model that no path could give an fp8 cache. It must be in eval mode."""
    if not hasattr(model, "can_generate") or not running.predicts_tokens(model):
        reason: str | None = f"a {type(model).__name__} is not one of transformers' causal language models"
    else:
        reason = causal.why_not_replaced(model) or families.why_not(model)
    if reason := reason or torch_runner.why_not(families.read(model), True):
        raise ValueError(f"the KV cache cannot be in fp8: {reason}. Leave kv_cache_dtype out.")


class Fp8Logits:
    """A function from `[1, length]` ids to their `[1, length, vocabulary]` logits."""

    def __init__(self, model: Any) -> None:
        check(model)
        self._runner = torch_runner.TorchRunner(families.read(model), fp8_kv=True)
        self._runner.prepare(model)

    def __call__(self, ids: Tensor) -> Tensor:
        needs, request, length = self._runner.needs, Request(ids[0].tolist(), 1), ids.shape[1]
        request.pages, slots = list(range(pages_for(length))), (0,) if needs.slot_cost else ()
        request.window_pages, request.long_rope = request.pages if needs.window else [], 0 < needs.long_from < length
        chunk = Chunk(request, 0, length, True, write_slots=slots, num_logits=length)
        batch = Batch([chunk], False, len(request.pages), len(slots), len(request.window_pages))
        return self._runner.forward(batch, None)[None]
