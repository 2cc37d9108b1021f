"""Calibration text that a language model writes itself."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from aoquant.models import running
from aoquant.quantize.calibration.blocks import WideProducts, work_device
from aoquant.utils.progress import progress

_BATCH = 32
_CACHES = ("cache", "past_key_values", "cache_params")


@torch.no_grad()
def write(model: Any, count: int, length: int, prefix: list[int]) -> list[Tensor]:
    """Rows sampled from the model's own distribution. Each opens with a random token, so that their subjects differ."""
    table = running.token_table(model)
    assert table is not None
    generator = torch.Generator().manual_seed(0)
    rows: list[Tensor] = []
    bar = progress("Writing calibration text", count * length, " tokens")
    with running.evaluating(model), WideProducts(work_device(model)), bar:
        while (size := min(_BATCH, count - len(rows))) > 0:
            # Vocabularies end with rare and unused tokens.
            openers = torch.randint(-(-table.num_embeddings // 2), (size, 1), generator=generator, device="cpu")
            ids, cache = torch.cat([openers.new_tensor([prefix]).expand(size, -1), openers], 1), dict[str, Any]()
            bar.update(ids.numel())
            while ids.shape[1] < length:
                new = (ids[:, -1:] if cache else ids).to(table.weight.device)
                if hasattr(model, "can_generate"):
                    output = model(new, use_cache=True, **cache)
                    logits, cache = output.logits, _cache_argument(model, output)
                else:
                    logits = running.logits(model, new)
                ids = torch.cat([ids, _draw(logits[:, -1, : table.num_embeddings], generator)], 1)
                bar.update(size)
            rows += ids
    return rows


def _cache_argument(model: Any, output: Any) -> dict[str, Any]:
    """Empty for a model with no cache, which then reads each row anew. The name varies by family and release."""
    names = [name for name in _CACHES if name in inspect.signature(model.forward).parameters]
    caches = [value for name, value in output.items() if name in _CACHES]
    return dict(zip(names[:1], caches, strict=False))


def _draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    sums = logits.float().softmax(1).cumsum(1)
    if not sums[:, -1].isfinite().all():
        raise ValueError("the model's logits are not finite, so it cannot write calibration text. Try it in bfloat16.")
    marks = torch.rand(len(sums), 1, generator=generator, device="cpu").to(sums) * sums[:, -1:]
    return torch.searchsorted(sums, marks).clamp_(max=sums.shape[1] - 1).cpu()
