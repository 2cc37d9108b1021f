"""The routes, and what every request must pass: its key, its size and a place in the queue."""

from __future__ import annotations

import asyncio
import hmac
import json
import os
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from aoquant.serve import bodies, replies, responses
from aoquant.serve.embedding import Embedding
from aoquant.serve.errors import ApiError
from aoquant.serve.fields import Body
from aoquant.serve.generation import Generation
from aoquant.serve.metrics import CountReplies, Metrics
from aoquant.serve.responses_body import Responses, in_own_terms
from aoquant.serve.worker import Job

B = TypeVar("B", bound=Body)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_SLOW_READERS = 4


def create_app(
    worker: Generation | Embedding,
    name: str,
    *,
    api_key: str | None,
    max_request_bytes: int,
    allowed_origins: Sequence[str] = (),
) -> FastAPI:
    metrics = Metrics(worker)
    routes = _Routes(worker, name, api_key, max_request_bytes, metrics)
    app = FastAPI(openapi_url=None)
    app.state.max_request_bytes = max_request_bytes
    app.get("/health")(routes.health)
    guarded = APIRouter(dependencies=[Depends(routes.check_key)])
    guarded.get("/metrics")(routes.metrics)
    guarded.get("/v1/models")(routes.models)
    guarded.get("/v1/models/{name:path}")(routes.model)
    guarded.post("/v1/chat/completions")(routes.chat)
    guarded.post("/v1/completions")(routes.completions)
    guarded.post("/v1/responses")(routes.responses)
    guarded.post("/v1/embeddings")(routes.embeddings)
    app.include_router(guarded)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refusal)
    app.add_middleware(CountReplies, metrics=metrics)
    if allowed_origins:
        allowed: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=allowed_origins, expose_headers=["Retry-After"], **allowed)
    return app


class _Routes:
    def __init__(
        self, worker: Generation | Embedding, name: str, api_key: str | None, max_request_bytes: int, metrics: Metrics
    ) -> None:
        self._worker, self._name, self._key, self._max_bytes = worker, name, api_key, max_request_bytes
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "aoquant"}
        self._card["max_model_len"] = worker.max_length
        # Parsing and tokenizing would hold up the streams, and schemas and images would hold up those two.
        self._reader = ThreadPoolExecutor(1, "aoquant-reader")
        self._slow_readers = ThreadPoolExecutor(_SLOW_READERS, "aoquant-slow-reader")
        self._watchers: set[asyncio.Task[None]] = set()
        self._metrics = metrics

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

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, bodies.Chat)

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, bodies.Completion)

    async def responses(self, request: Request) -> Response:
        self._check_generates()
        try:
            job, body, _, tokens = await self._submit(request, Responses)
        except ApiError as error:
            raise in_own_terms(error) from None
        reply = responses.Response(job, self._name, body, tokens)
        return _stream(reply.events()) if body.stream else _json(await reply.whole())

    async def embeddings(self, request: Request) -> Response:
        if not isinstance(self._worker, Embedding):
            raise ApiError(400, f"{self._name} generates text. For vectors, serve an embedding model.", "model")
        job, body, _, tokens = await self._submit(request, bodies.Embeddings)
        return _json(await replies.embeddings(job, self._name, body, tokens))

    async def _complete(self, request: Request, kind: Any) -> Response:
        self._check_generates()
        job, body, choices, tokens = await self._submit(request, kind)
        reply = replies.Completions(job, self._name, body, choices, tokens)
        if body.stream:
            return _stream(reply.events(body.stream_options.include_usage, request.state.write_body))
        return _json(await reply.whole())

    def _check_generates(self) -> None:
        if not isinstance(self._worker, Generation):
            raise ApiError(400, f"{self._name} is an embedding model. Use /v1/embeddings.", "model")

    async def _submit(self, request: Request, kind: type[B]) -> tuple[Job, B, int, int]:
        """The job, its body, and how many rows and prompt tokens it has."""
        worker: Any = self._worker
        data = await self._read(request)
        job = worker.open()
        self._watchers.add(watcher := asyncio.create_task(self._close_at_end(request, job)))
        watcher.add_done_callback(self._watchers.discard)

        def queue(body: B) -> tuple[int, int]:
            if job.failure:  # its client has gone meanwhile, or the server is stopping
                raise ApiError(job.failure.status, str(job.failure))
            rows, tokens = worker.rows(job, body.chat if isinstance(body, Responses) else body)
            worker.submit(rows)
            return len(rows), tokens

        def parse() -> tuple[B, tuple[int, int] | None]:
            body = kind.parse(data)
            self._check_name(body.model or self._name)
            return body, None if body.is_slow_to_read else queue(body)

        body, counts = await asyncio.wrap_future(self._reader.submit(parse))
        if counts is None:
            counts = await asyncio.wrap_future(self._slow_readers.submit(queue, body))
        return job, body, counts[0], counts[1]

    async def _close_at_end(self, request: Request, job: Job) -> None:
        """ASGI gives this message when the client goes, and also when the reply, of any kind, has been sent."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._metrics.observe(job)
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


def _stream(events: AsyncIterator[str]) -> Response:
    return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


async def _refusal(request: Request, error: Exception) -> Response:
    headers = getattr(error, "headers", None)
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, /v1/completions, /v1/responses and /v1/embeddings"
        routes += ", and GET /v1/models, /health and /metrics"
        error = ApiError(
            error.status_code, f"there is no {request.method} {request.scope['path']:.200}, only {routes}."
        )
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "the client has gone.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed ({type(error).__name__}). Its log has the details.")
    return _json(error.body(), error.status, headers or _HEADERS.get(error.status))
