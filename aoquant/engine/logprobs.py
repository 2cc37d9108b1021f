"""Log-probabilities of sampled tokens and of prompts. They are the model's own, before any penalty or temperature."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.head import Head
from aoquant.engine.paths import PagedRunner
from aoquant.engine.request import Logprobs, Request
from aoquant.kernels.cuda.sampling.sample import upload

_BLOCK_VALUES = 1 << 24  # of a prompt's logits, which are in float32 at one time


class Scores(NamedTuple):
    """Some tokens' log-probabilities on their way to the host."""

    targets: list[tuple[Request, int]]  # each row's request, and its token's position
    values: Tensor  # [rows, 1 + top]: of the token, and then of the likeliest ones
    ids: Tensor  # [rows, top]
    done: torch.cuda.Event | None

    def record(self) -> None:
        """Put them in `Request.logprobs`. It waits for their own step alone."""
        if self.done is not None:
            self.done.synchronize()
        rows = zip(self.targets, self.values.tolist(), self.ids.tolist(), strict=True)
        for (request, position), (own, *values), ids in rows:
            request.logprobs[position] = Logprobs(own, list(zip(ids, values, strict=True))[: _top(request)])


def of_sampled(logits: Tensor, tokens: Tensor, requests: Sequence[Request]) -> Scores | None:
    """The scores of a step's tokens, for the requests that ask for them. Nothing here waits for the device."""
    rows = [row for row, each in enumerate(requests) if each.sampling and each.sampling.logprobs is not None]
    if not rows:
        return None
    index = upload(torch.tensor(rows, device="cpu"), logits.device)
    return _score(logits[index], tokens[index], [(requests[row], requests[row].length - 1) for row in rows])


def score_chunks(runner: PagedRunner, batch: Batch) -> None:
    """Score the parts of prompts that a paged runner has just read."""
    hidden, first = None, 0
    for chunk in batch.chunks:
        if chunk.request.has_unscored_prompt:
            hidden = runner.final_hidden() if hidden is None else hidden
            for rows in _blocks(chunk, len(runner.spec.head.weight)):
                own = hidden[first + rows.start : first + rows.stop]
                logits = Head(runner.spec)(own, [chunk.request] * len(own))
                _score_prompt(logits, chunk.request, chunk.start + rows.start)
        first += chunk.count


def score_prompts(model: Any, batch: Batch) -> None:
    """Score the prompts that another runner is about to read. It keeps only the last logits, so this is a pass more."""
    for chunk in batch.chunks:
        if (request := chunk.request).has_unscored_prompt:
            ids = torch.tensor([request.tokens[: request.prompt_length]], device=model.device)
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
            for rows in _blocks(chunk, logits.shape[1]):
                _score_prompt(logits[rows], request, rows.start)


def _blocks(chunk: Chunk, vocabulary: int) -> Iterator[slice]:
    """The chunk's rows that a token of the prompt follows."""
    count, step = min(chunk.count, chunk.request.prompt_length - 1 - chunk.start), max(_BLOCK_VALUES // vocabulary, 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _score_prompt(logits: Tensor, request: Request, start: int) -> None:
    positions = range(start + 1, start + 1 + len(logits))
    tokens = upload(torch.tensor(request.tokens[positions.start : positions.stop], device="cpu"), logits.device)
    _score(logits, tokens, [(request, position) for position in positions]).record()
    request.scored = positions.stop


def _score(logits: Tensor, tokens: Tensor, targets: list[tuple[Request, int]]) -> Scores:
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    values, ids = logprobs.topk(min(max(_top(request) for request, _ in targets), logits.shape[1]))
    values = torch.cat([logprobs.gather(1, tokens[:, None]), values], 1)
    if not logits.is_cuda:
        return Scores(targets, values.cpu(), ids.cpu(), None)
    values, ids = values.to("cpu", non_blocking=True), ids.to("cpu", non_blocking=True)  # into pinned memory
    return Scores(targets, values, ids, torch.cuda.current_stream(logits.device).record_event())


def _top(request: Request) -> int:
    return (request.sampling and request.sampling.logprobs) or 0
