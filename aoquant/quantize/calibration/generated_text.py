"""Self-generated calibration data, sampled from the language model itself."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from aoquant.models import running
from aoquant.quantize.calibration.blocks import Float32Matmuls, work_device
from aoquant.utils.progress import progress

_BATCH_SIZE = 32
_CACHES = ("cache", "past_key_values", "cache_params")


@torch.no_grad()
def write(model: Any, count: int, length: int, prefix: list[int]) -> list[Tensor]:
    """Sequences sampled from the model. Each starts with a random token, so that their subjects differ."""
    embedding = running.token_table(model)
    assert embedding is not None
    generator = torch.Generator().manual_seed(0)
    rows: list[Tensor] = []
    bar = progress("Writing calibration text", count * length, " tokens")
    with running.evaluating(model), Float32Matmuls(work_device(model)), bar:
        while (size := min(_BATCH_SIZE, count - len(rows))) > 0:
            # Vocabularies end with rare and unused tokens.
            starts = torch.randint(-(-embedding.num_embeddings // 2), (size, 1), generator=generator, device="cpu")
            ids, cache = torch.cat([starts.new_tensor([prefix]).expand(size, -1), starts], 1), dict[str, Any]()
            bar.update(ids.numel())
            while ids.shape[1] < length:
                new = (ids[:, -1:] if cache else ids).to(embedding.weight.device)
                if hasattr(model, "can_generate"):
                    output = model(new, use_cache=True, **cache)
                    logits, cache = output.logits, _cache_argument(model, output)
                else:
                    logits = running.logits(model, new)
                ids = torch.cat([ids, _sample(logits[:, -1, : embedding.num_embeddings], generator)], 1)
                bar.update(size)
            rows += ids
    return rows


def _cache_argument(model: Any, output: Any) -> dict[str, Any]:
    """The KV cache as a keyword argument, whose name varies by family and release. Empty if the model has none."""
    names = [name for name in _CACHES if name in inspect.signature(model.forward).parameters]
    caches = [value for name, value in output.items() if name in _CACHES]
    return dict(zip(names[:1], caches, strict=False))


def _sample(logits: Tensor, generator: torch.Generator) -> Tensor:
    cdf = logits.float().softmax(1).cumsum(1)
    if not cdf[:, -1].isfinite().all():
        raise ValueError("the model's logits are not finite, so it cannot write calibration text. Try it in bfloat16.")
    uniform = torch.rand(len(cdf), 1, generator=generator, device="cpu").to(cdf) * cdf[:, -1:]
    return torch.searchsorted(cdf, uniform).clamp_(max=cdf.shape[1] - 1).cpu()
