"""An answer: one choice of a completion, and how the engine's tokens become pieces of it."""

from __future__ import annotations

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from aoquant.engine.request import FinishReason, Request
from aoquant.serve.errors import ApiError, not_finite
from aoquant.serve.images import Pictures
from aoquant.serve.parsing import Call, MessageStream
from aoquant.serve.text import TextStream
from aoquant.serve.vocabulary import Vocabulary
from aoquant.serve.worker import Job, Row

_COALESCE_SECONDS = 0.008
_log = logging.getLogger("aoquant.serve")


class Usage(NamedTuple):
    """Counts of tokens."""

    completion: int = 0
    reasoning: int = 0
    cached: int = 0
    drafted: int = 0
    accepted: int = 0


class Scored(NamedTuple):
    """A token with its log-probabilities."""

    entry: dict[str, Any]  # see `Vocabulary.entry`
    offset: int  # of its first character in the choice's text


class Piece(NamedTuple):
    """More of one choice. Its last piece has the reason for its end, and its share of the usage."""

    choice: int
    text: str
    reasoning: str = ""
    calls: Sequence[Call] = ()
    scored: Sequence[Scored] = ()
    finish_reason: str | None = None
    usage: Usage = Usage()

    @property
    def is_only_text(self) -> bool:
        return not (self.finish_reason or self.reasoning or self.calls or self.scored)


class Echo(NamedTuple):
    """A prompt with which its answer starts."""

    text: str
    offsets: list[int]  # of its tokens, if their log-probabilities are wanted
    is_all: bool  # no new token is wanted


@dataclass(eq=False)
class Answer(Row):
    """`tokens` is the request's own list, which the engine appends to. `add` is for the event loop's thread."""

    request: Request
    text: TextStream
    vocabulary: Vocabulary
    counts_prompt: bool  # the usage counts a prompt once, with the first of its choices
    is_chat: bool = False
    echo: Echo | None = None
    message: MessageStream | None = None
    pictures: Pictures | None = None  # until the model has read them
    completion_tokens: int = 0
    _reasoning_tokens: int = 0
    _taken: int = 0  # of `tokens`, by the model's thread

    @property
    def running(self) -> bool:
        return self.request.computed > 0

    @property
    def has_begun(self) -> bool:
        """Whether the model's thread has handed any of it over."""
        return self._taken > 0

    def set_back(self) -> None:
        """Replace the request, which was cancelled, by one that goes on from its tokens so far."""
        old, new = self.request, replace(self.request)
        new.prompt_length, new.logprobs, new.scored = old.prompt_length, old.logprobs, old.scored
        new.cached_tokens, new.drafted, new.accepted = old.cached_tokens, old.drafted, old.accepted
        self.request = new

    def take_new(self) -> StepOutput:
        """The tokens that a step has added, and after them a failure if there was one."""
        reason, start = self.request.finish_reason, self._taken or self.request.prompt_length
        tokens, self._taken = self.tokens[start:], len(self.tokens)
        tokens += [0] * (reason in ("not_finite", "out_of_memory"))
        return [(self, token, reason if count == len(tokens) else None) for count, token in enumerate(tokens, 1)]

    def add(self, token: int, finish_reason: FinishReason | None) -> list[Piece]:
        if self.text.stopped:  # the engine had gone on by the time that the stop string was seen
            return []
        self._raise_if_failed(finish_reason)
        pieces = [self._echoed(self.echo)] if self.echo and not self.completion_tokens else []
        if self.echo and self.echo.is_all:
            return [self._last(pieces[0], "length")]
        scored = self._score(token, is_end=finish_reason == "stop")
        self.completion_tokens += 1
        may_stop = self.completion_tokens > self.request.min_new_tokens
        text = "" if finish_reason == "stop" else self.text.add(token, may_stop)
        reason: str | None = "stop" if self.text.stopped else finish_reason
        piece = Piece(self.index, text + self.text.rest() if reason else text, scored=scored)
        if message := self.message:
            was_reasoning, parts = message.is_reasoning, message.add(token, piece.text, reason)
            self._reasoning_tokens += was_reasoning or message.is_reasoning
            piece = Piece(self.index, parts.content, parts.reasoning, parts.calls, scored)
            if message.is_full or (reason == "stop" and message.num_calls):
                self.text.stopped, reason = True, "tool_calls"
        if reason:
            return [*pieces, self._last(piece, reason)]
        return [*pieces, piece] if piece.text or not piece.is_only_text else pieces

    def _raise_if_failed(self, finish_reason: FinishReason | None) -> None:
        if finish_reason == "not_finite":
            raise not_finite()
        if finish_reason == "out_of_memory":
            message = f"the server's memory cannot hold the KV cache of {len(self.tokens)} tokens. Ask for fewer."
            raise ApiError(500, message)
        if finish_reason and (error := self.request.grammar_error):
            raise ApiError(400, f"the schema could not be followed to the end: {error}. Simplify it.")

    def _echoed(self, echo: Echo) -> Piece:
        logprobs, entry = self.request.logprobs, self.vocabulary.entry
        scored = [Scored(entry(self.tokens[at], logprobs.pop(at, None)), own) for at, own in enumerate(echo.offsets)]
        return Piece(self.index, echo.text, scored=scored)

    def _score(self, token: int, is_end: bool) -> Sequence[Scored]:
        """A completion lists its end token, since evaluators count on the last entry being the new token."""
        found = self.request.logprobs.pop(self.request.prompt_length + self.completion_tokens, None)
        if found is None or (is_end and self.is_chat):
            return ()
        return [
            Scored(self.vocabulary.entry(token, found), self.text.length + len(self.echo.text if self.echo else ""))
        ]

    def _last(self, piece: Piece, reason: str) -> Piece:
        self.done, request = True, self.request
        cached = (request.cached_tokens or 0) * self.counts_prompt
        usage = Usage(self.completion_tokens, self._reasoning_tokens, cached, request.drafted, request.accepted)
        return piece._replace(finish_reason=reason, usage=usage)


StepOutput: TypeAlias = list[tuple[Answer, int, FinishReason | None]]  # the new tokens of each answer


def deliver_later(steps: deque[StepOutput]) -> None:
    """Coalesce a few steps, since a write to a socket costs more than all else that is done for a token."""
    asyncio.get_running_loop().call_later(_COALESCE_SECONDS, deliver, steps)


def deliver(steps: deque[StepOutput]) -> None:
    """Give each job its text of the steps that are waiting. So an event loop that falls behind writes less often."""
    pieces: defaultdict[Job, list[Piece]] = defaultdict(list)
    for _ in range(len(steps)):
        for answer, token, finish_reason in steps.popleft():
            try:
                if new := answer.add(token, finish_reason):
                    pieces[answer.job] += new
            except ApiError as error:
                answer.job.fail(error)
            except Exception as error:  # or the other answers would miss a token
                _log.exception("token %d could not be decoded", token)
                answer.text.stopped = True
                answer.job.fail(ApiError(500, f"the tokenizer failed on this answer ({type(error).__name__})."))
    for job, own in pieces.items():
        job.put(own)
    if steps:  # which came meanwhile
        deliver_later(steps)
