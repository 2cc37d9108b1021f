"""The routes, and what every request must pass: its key, its size and a place in the queue."""

from __future__ import annotations

import asyncio
import hmac
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from aoquant.serve import bodies, replies
from aoquant.serve.embedding import Embedding
from aoquant.serve.errors import ApiError
from aoquant.serve.generation import Generation
from aoquant.serve.worker import Job

B = TypeVar("B", bound=bodies.Body)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def create_app(worker: Generation | Embedding, name: str, *, api_key: str | None, max_request_bytes: int) -> FastAPI:
    routes = _Routes(worker, name, api_key, max_request_bytes)
    app = FastAPI(openapi_url=None)
    app.state.max_request_bytes = max_request_bytes
    app.get("/health")(routes.health)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(routes.check_key)])
    v1.get("/models")(routes.models)
    v1.get("/models/{name:path}")(routes.model)
    v1.post("/chat/completions")(routes.chat)
    v1.post("/completions")(routes.completions)
    v1.post("/embeddings")(routes.embeddings)
    app.include_router(v1)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refusal)
    return app


class _Routes:
    def __init__(self, worker: Generation | Embedding, name: str, api_key: str | None, max_request_bytes: int) -> None:
        self._worker, self._name, self._key, self._max_bytes = worker, name, api_key, max_request_bytes
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "aoquant"}
        self._card["max_model_len"] = worker.max_length
        # Parsing and tokenizing would hold up the streams, and a tokenizer encodes for one thread at a time.
        self._reader = ThreadPoolExecutor(1, "aoquant-reader")
        self._watchers: set[asyncio.Task[None]] = set()

    async def check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self._key is not None and not hmac.compare_digest(given, os.fsencode(self._key)):
            message = "the API key is missing or wrong. Send the server's as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")

    async def health(self) -> Response:
        return _json({"status": "ok", **self._worker.load()})

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return _json(self._card)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, bodies.Chat)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, bodies.Completion)

    async def embeddings(self, request: Request) -> Response:
        if not isinstance(self._worker, Embedding):
            raise ApiError(400, f"{self._name} generates text. For vectors, serve an embedding model.", "model")
        job, body, _, tokens = await self._submit(request, bodies.Embeddings)
        return _json(await replies.embeddings(job, self._name, body, tokens))

    async def _generate(self, request: Request, kind: type[bodies.Generating]) -> Response:
        if not isinstance(self._worker, Generation):
            raise ApiError(400, f"{self._name} is an embedding model. Use /v1/embeddings.", "model")
        job, body, choices, tokens = await self._submit(request, kind)
        reply = replies.Completions(job, self._name, kind is bodies.Chat, choices, tokens)
        if not body.stream:
            return _json(await reply.whole())
        events = reply.events(body.stream_options.include_usage, request.state.write_body)
        return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")

    async def _submit(self, request: Request, kind: type[B]) -> tuple[Job, B, int, int]:
        """The job, its body, and how many rows and prompt tokens it has."""
        worker: Any = self._worker
        data = await self._read(request)
        job = worker.open()
        self._watchers.add(watcher := asyncio.create_task(self._close_at_end(request, job)))
        watcher.add_done_callback(self._watchers.discard)

        def prepare() -> tuple[Job, B, int, int]:
            body = kind.parse(data)
            self._check_name(body.model or self._name)
            rows, tokens = worker.rows(job, body)
            worker.submit(rows)
            return job, body, len(rows), tokens

        return await asyncio.wrap_future(self._reader.submit(prepare))

    async def _close_at_end(self, request: Request, job: Job) -> None:
        """ASGI gives this message when the client goes, and also when the reply, of any kind, has been sent."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._worker.close(job)

    async def _read(self, request: Request) -> bytes:
        message = f"the request is larger than this server's --max-request-bytes, {self._max_bytes}. Send less at once."
        if int(request.headers.get("content-length", 0)) > self._max_bytes:
            raise ApiError(413, message, code="request_too_large")
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > self._max_bytes:
                raise ApiError(413, message, code="request_too_large")
        return bytes(data)

    def _check_name(self, name: str) -> None:
        if name != self._name:
            raise ApiError(404, f"this server has {self._name!r}, not {name!r:.200}.", "model", "model_not_found")


def _json(data: Any, status: int = 200, headers: Any = None) -> Response:
    # In ASCII, since an error may quote half of a character.
    return Response(json.dumps(data), status, headers, "application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    headers = getattr(error, "headers", None)
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, /v1/completions and /v1/embeddings, and GET /v1/models and /health"
        error = ApiError(
            error.status_code, f"there is no {request.method} {request.scope['path']:.200}, only {routes}."
        )
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "the client has gone.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed ({type(error).__name__}). Its log has the details.")
    return _json(error.body(), error.status, headers or _HEADERS.get(error.status))
