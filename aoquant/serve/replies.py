"""A job's events as OpenAI's replies, whole or streamed."""

from __future__ import annotations

import base64
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from aoquant.serve import bodies
from aoquant.serve.errors import ApiError
from aoquant.serve.generation import Piece
from aoquant.serve.worker import Job


class Completions:
    """The reply to one request for `choices` answers."""

    def __init__(self, job: Job, model: str, chat: bool, choices: int, prompt_tokens: int) -> None:
        self._job, self._chat, self._choices = job, chat, choices
        self._prompt_tokens, self._new_tokens = prompt_tokens, 0
        self._head = {"id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        pieces: list[list[Piece]] = [[] for _ in range(self._choices)]
        async for piece in self._pieces():
            pieces[piece.choice].append(piece)
        joined = [own[-1]._replace(text="".join(piece.text for piece in own)) for own in pieces]
        choices = [self._choice(piece, "message", role="assistant") for piece in joined]
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    async def events(self, include_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}
        head |= {"usage": None} if include_usage else {}
        try:
            for choice in range(self._choices if self._chat else 0):
                yield _event(head | {"choices": [self._choice(Piece(choice, ""), "delta", role="assistant")]})
            async for piece in self._pieces():
                yield _event(head | {"choices": [self._choice(piece, "delta")]})
            if include_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        except ApiError as error:  # too late for a status, and OpenAI's clients raise at this event
            yield _event(error.body())
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[Piece]:
        unfinished = self._choices
        while unfinished:
            piece = await self._job.receive()
            unfinished -= piece.finish_reason is not None
            self._new_tokens += piece.tokens
            yield piece

    def _choice(self, piece: Piece, key: str, **role: str) -> dict[str, Any]:
        text = {key: role | {"content": piece.text}} if self._chat else {"text": piece.text}
        return {"index": piece.choice, **text, "logprobs": None, "finish_reason": piece.finish_reason}

    def _usage(self) -> dict[str, int]:
        prompt, new = self._prompt_tokens, self._new_tokens
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"  # in ASCII, since some readers end a line at U+2028


async def embeddings(job: Job, model: str, body: bodies.Embeddings, tokens: int) -> dict[str, Any]:
    vectors = {}
    for _ in body.input:
        index, vector = await job.receive()
        if body.dimensions not in (None, len(vector)):
            vector = vector[: body.dimensions] / (np.linalg.norm(vector[: body.dimensions]) or 1)
        packed = body.encoding_format == "base64"
        vectors[index] = base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()
    data = [{"object": "embedding", "index": index, "embedding": vectors[index]} for index in sorted(vectors)]
    return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
