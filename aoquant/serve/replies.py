"""A job's events as OpenAI's replies, whole or streamed."""

from __future__ import annotations

import base64
import json
import operator
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import numpy as np

from aoquant.serve import bodies
from aoquant.serve.answer import Piece, Scored, Usage
from aoquant.serve.errors import ApiError
from aoquant.serve.worker import Job


class Completions:
    """The reply to one request for `choices` answers."""

    def __init__(
        self, job: Job, model: str, body: bodies.Chat | bodies.Completion, choices: int, prompt_tokens: int
    ) -> None:
        self._job, self._chat, self._choices = job, isinstance(body, bodies.Chat), choices
        self._unfinished, self._prompt_tokens, self._used = choices, prompt_tokens, Usage()
        self._has_logprobs = body.num_logprobs is not None
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        pieces: list[list[Piece]] = [[] for _ in range(self._choices)]
        while self._unfinished:
            for piece in await self._job.receive():
                self._count(piece)
                pieces[piece.choice].append(piece)
        choices = [self._choice(_joined(own), "message", role="assistant") for own in pieces]
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    async def events(self, include_usage: bool, write: Callable[[bytes], bool]) -> AsyncIterator[str]:
        """The events of a stream. Those with only text go straight to `write`, if it takes them."""
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}
        head |= {"usage": None} if include_usage else {}
        # Between a choice's first and last events only the text differs, so the rest is written once.
        frames = [self._frame(head, choice) for choice in range(self._choices)]

        def write_text(pieces: list[Piece]) -> bool:
            text = ""
            for piece in pieces:
                if not piece.is_only_text:
                    return False
                text += json.dumps(piece.text).join(frames[piece.choice])
            return write(text.encode())

        if self._chat:
            roles = (self._choice(Piece(choice, ""), "delta", role="assistant") for choice in range(self._choices))
            yield "".join(_event(head | {"choices": [role]}) for role in roles)
        events = []
        try:
            while self._unfinished:
                for piece in await self._job.receive(write_text):
                    self._count(piece)
                    events.append(_event(head | {"choices": [self._choice(piece, "delta")]}))
                if self._unfinished:
                    yield "".join(events)
                    events.clear()
            if include_usage:
                events.append(_event(head | {"choices": [], "usage": self._usage()}))
        except ApiError as error:  # too late for a status, and OpenAI's clients raise at this event
            events.append(_event(error.body()))
        yield "".join([*events, "data: [DONE]\n\n"])

    def _frame(self, head: dict[str, Any], choice: int) -> tuple[str, str]:
        """What comes before and after the text in an event."""
        before, _, after = _event(head | {"choices": [self._choice(Piece(choice, ""), "delta")]}).rpartition('""')
        return before, after

    def _count(self, piece: Piece) -> None:
        if piece.finish_reason:
            self._unfinished -= 1
            self._used = Usage(*map(operator.add, self._used, piece.usage))

    def _choice(self, piece: Piece, key: str, **role: str) -> dict[str, Any]:
        text = {key: role | _message(piece, is_delta=key == "delta")} if self._chat else {"text": piece.text}
        logprobs = None
        if piece.scored or (self._has_logprobs and key == "message"):
            logprobs = {"content": [each.entry for each in piece.scored]} if self._chat else _columns(piece.scored)
        return {"index": piece.choice, **text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _usage(self) -> dict[str, Any]:
        used, rejected = self._used, self._used.drafted - self._used.accepted
        drafts = {"accepted_prediction_tokens": used.accepted, "rejected_prediction_tokens": rejected}
        details = (drafts if used.drafted else {}) | ({"reasoning_tokens": used.reasoning} if used.reasoning else {})
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": used.completion,
            "total_tokens": self._prompt_tokens + used.completion,
            "prompt_tokens_details": {"cached_tokens": used.cached},
            **({"completion_tokens_details": details} if details else {}),
        }


def _joined(pieces: list[Piece]) -> Piece:
    return pieces[-1]._replace(
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        calls=[call for piece in pieces for call in piece.calls],
        scored=[each for piece in pieces for each in piece.scored],
    )


def _message(piece: Piece, is_delta: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"content": piece.text or (None if piece.calls or piece.reasoning else "")}
    if piece.reasoning:
        message["reasoning_content"] = piece.reasoning
    for call in piece.calls:
        own = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        message.setdefault("tool_calls", []).append({"index": call.number, **own} if is_delta else own)
    return message


def _columns(scored: Sequence[Scored]) -> dict[str, list[Any]]:
    """Log-probabilities as `/v1/completions` lists them."""
    return {
        "tokens": [each.entry["token"] for each in scored],
        "token_logprobs": [each.entry["logprob"] for each in scored],
        "top_logprobs": [_alternatives(each.entry) for each in scored],
        "text_offset": [each.offset for each in scored],
    }


def _alternatives(entry: dict[str, Any]) -> dict[str, float] | None:
    """The likeliest tokens, and the one that came. Of two with the same text, the likelier stays."""
    if entry["logprob"] is None:
        return None
    found: dict[str, float] = {}
    for each in (*entry["top_logprobs"], entry):
        found.setdefault(each["token"], each["logprob"])
    return found


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"  # in ASCII, since some readers end a line at U+2028


async def embeddings(job: Job, model: str, body: bodies.Embeddings, tokens: int) -> dict[str, Any]:
    vectors: dict[int, str | list[float]] = {}
    packed = body.encoding_format == "base64"
    while len(vectors) < len(body.input):
        for index, vector in await job.receive():
            if body.dimensions not in (None, len(vector)):
                vector = vector[: body.dimensions] / (np.linalg.norm(vector[: body.dimensions]) or 1)
            vectors[index] = base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()
    data = [{"object": "embedding", "index": index, "embedding": vectors[index]} for index in sorted(vectors)]
    return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
