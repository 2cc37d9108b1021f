"""A job's events as OpenAI's replies, whole or streamed."""

from __future__ import annotations

import base64
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np

from aoquant.serve import bodies
from aoquant.serve.answer import Piece
from aoquant.serve.errors import ApiError
from aoquant.serve.worker import Job


class Completions:
    """The reply to one request for `choices` answers."""

    def __init__(self, job: Job, model: str, chat: bool, choices: int, prompt_tokens: int) -> None:
        self._job, self._chat, self._choices = job, chat, choices
        self._unfinished, self._prompt_tokens = choices, prompt_tokens
        self._completion_tokens = self._cached_tokens = self._drafted = self._accepted = 0
        self._head = {"id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        pieces: list[list[Piece]] = [[] for _ in range(self._choices)]
        while self._unfinished:
            for piece in await self._job.receive():
                self._count(piece)
                pieces[piece.choice].append(piece)
        joined = [own[-1]._replace(text="".join(piece.text for piece in own)) for own in pieces]
        choices = [self._choice(piece, "message", role="assistant") for piece in joined]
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
                if piece.finish_reason:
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
        self._unfinished -= piece.finish_reason is not None
        self._completion_tokens += piece.completion_tokens
        self._cached_tokens += piece.cached_tokens
        self._drafted += piece.drafted
        self._accepted += piece.accepted

    def _choice(self, piece: Piece, key: str, **role: str) -> dict[str, Any]:
        text = {key: role | {"content": piece.text}} if self._chat else {"text": piece.text}
        return {"index": piece.choice, **text, "logprobs": None, "finish_reason": piece.finish_reason}

    def _usage(self) -> dict[str, Any]:
        rejected = self._drafted - self._accepted
        drafts = {"accepted_prediction_tokens": self._accepted, "rejected_prediction_tokens": rejected}
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            **({"completion_tokens_details": drafts} if self._drafted else {}),
        }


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
