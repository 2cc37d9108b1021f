"""How far a paged runner's logits are from a model's own, at every step."""

import torch

from aoquant.engine import families
from aoquant.engine.pages import PagePool
from aoquant.engine.request import Request
from aoquant.engine.scheduler import Scheduler
from tests.tiny_models import VOCABULARY

# Rounding gives a float32 logit an error of about 10 eps for each matmul that is behind it.
FLOAT32_TOLERANCE = 200 * torch.finfo(torch.float32).eps


def errors(model, runner, prompts=(3, 37, 21), steps=64, budget=16):
    """`[len(prompts), steps + 1]` relative errors: after each prompt, and after each further random token.

    `prompts` are lengths. They are cut to the token `budget`, so the first rows decode beside chunks of the last. The
    runner must be ready for `len(prompts)` sequences and `budget` tokens.
    """
    rows = sequences(prompts, steps)
    wanted = own_logits(model, rows, steps)
    return (runner_logits(runner, rows, steps, budget) - wanted).norm(dim=2) / wanted.norm(dim=2)


def sequences(prompts, steps):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, VOCABULARY, [length + steps], generator=generator).tolist() for length in prompts]


@torch.no_grad()
def own_logits(model, rows, steps):
    """transformers' logits for the last `steps + 1` tokens of each row, from passes that use no cache."""
    long_from, found = families.read(model).needs.long_from, []
    for row in rows:
        ids = torch.tensor([row], device=model.device)
        logits = model(input_ids=ids, use_cache=False).logits[0]
        if 0 < long_from < len(row):  # until then the sequence had the short frequencies
            logits[:long_from] = model(input_ids=ids[:, :long_from], use_cache=False).logits[0]
        found.append(logits[-steps - 1 :].float())
    return torch.stack(found)


@torch.no_grad()
def runner_logits(runner, rows, steps, budget):
    """The runner's logits for the same tokens, when all but the last `steps` of each row are its prompt."""
    scheduler = Scheduler(PagePool(10**6), len(rows), budget, needs=runner.needs)
    found = {Request(row[: len(row) - steps], steps + 1, None): [] for row in rows}
    following = dict(zip(found, rows, strict=True))
    scheduler.waiting.extend(found)
    while batch := scheduler.schedule({}):
        for request, logits in zip(batch.sampled, runner.forward(batch, None), strict=True):
            found[request].append(logits.float().clone())
            request.tokens += following[request][len(request.tokens) :][:1]
    return torch.stack([torch.stack(logits) for logits in found.values()])
