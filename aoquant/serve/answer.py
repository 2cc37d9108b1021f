"""An answer: one choice of a completion, and how the engine's tokens become pieces of its text."""

from __future__ import annotations

import logging
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from aoquant.engine.request import FinishReason, Request
from aoquant.serve.errors import ApiError, not_finite
from aoquant.serve.text import TextStream
from aoquant.serve.worker import Job, Row

_log = logging.getLogger("aoquant.serve")


class Piece(NamedTuple):
    """More text of one choice. Its last piece has the reason for its end, and its share of the usage."""

    choice: int
    text: str
    finish_reason: str | None = None
    completion_tokens: int = 0
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass(eq=False)
class Answer(Row):
    """`tokens` is the request's own list, which the engine appends to. `add` is for the event loop's thread."""

    request: Request
    text: TextStream
    counts_prompt: bool  # the usage counts a prompt once, with the first of its choices
    completion_tokens: int = 0
    _taken: int = 0  # of `tokens`, by the model's thread

    @property
    def running(self) -> bool:
        return self.request.computed > 0

    def set_back(self) -> None:
        """Replace the request, which was cancelled, by one that goes on from its tokens so far."""
        old = self.request
        new = replace(old, max_new_tokens=old.max_new_tokens - len(old.new_tokens))
        new.cached_tokens, new.drafted, new.accepted = old.cached_tokens, old.drafted, old.accepted
        self.request = new

    def take_new(self) -> StepOutput:
        """The tokens that a step has added, and after them a failure if there was one."""
        reason, start = self.request.finish_reason, self._taken or self.request.prompt_length
        tokens, self._taken = self.tokens[start:], len(self.tokens)
        tokens += [0] * (reason in ("not_finite", "out_of_memory"))
        return [(self, token, reason if count == len(tokens) else None) for count, token in enumerate(tokens, 1)]

    def add(self, token: int, finish_reason: FinishReason | None) -> Piece | None:
        if self.text.stopped:  # the engine had gone on by the time that the stop string was seen
            return None
        if finish_reason == "not_finite":
            raise not_finite()
        if finish_reason == "out_of_memory":
            message = f"the server's memory cannot hold the KV cache of {len(self.tokens)} tokens. Ask for fewer."
            raise ApiError(500, message)
        self.completion_tokens += 1
        text = "" if finish_reason == "stop" else self.text.add(token)
        if reason := "stop" if self.text.stopped else finish_reason:
            self.done = True
            cached_tokens = (self.request.cached_tokens or 0) * self.counts_prompt
            counts = self.completion_tokens, cached_tokens, self.request.drafted, self.request.accepted
            return Piece(self.index, text + self.text.rest(), reason, *counts)
        return Piece(self.index, text) if text else None


StepOutput: TypeAlias = list[tuple[Answer, int, FinishReason | None]]  # the new tokens of each answer


def deliver(steps: deque[StepOutput]) -> None:
    """Give each job its text of the steps that are waiting. So an event loop that falls behind writes less often."""
    pieces: defaultdict[Job, list[Piece]] = defaultdict(list)
    for _ in range(len(steps)):
        for answer, token, finish_reason in steps.popleft():
            try:
                if piece := answer.add(token, finish_reason):
                    pieces[answer.job].append(piece)
            except ApiError as error:
                answer.job.fail(error)
            except Exception as error:  # or the other answers would miss a token
                _log.exception("token %d could not be decoded", token)
                answer.text.stopped = True
                answer.job.fail(ApiError(500, f"the tokenizer failed on this answer ({type(error).__name__})."))
    for job, own in pieces.items():
        job.put(own)
