"""Limits on connections: how many are open, how long a client may stall, and how much unfinished uploads hold.

uvicorn has none of these. It accepts until the process runs out of file descriptors, and waits for ever on a client.
"""

from __future__ import annotations

import asyncio
import errno
import json
import logging
import math
import socket
import sys
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from aoquant.serve.errors import ApiError

TIMEOUT = 30.0  # seconds that a client may fall behind
MIN_RATE = 1000  # bytes a second; a request that arrives more slowly falls behind
MAX_CONNECTIONS = 10_000
MAX_UPLOADS = 64  # unfinished requests together hold at most so many times --max-request-bytes
LINGER = 3  # seconds for a last reply to reach its client
_BUSY_TIMEOUT = 1.0  # replaces `TIMEOUT` while a new connection waits for room
_POLL = 0.1  # seconds
_LOG_INTERVAL = 60  # seconds
_log = logging.getLogger("aoquant.serve")


class Connections:
    """A listener's open connections. Past a limit, the one whose client is furthest behind gives way."""

    def __init__(self, max_request_bytes: int) -> None:
        self.open: set[Connection] = set()
        self.uploads: dict[Connection, int] = {}  # the bytes so far of each unfinished request
        self._max_connections, self._max_bytes = _connection_limit(), MAX_UPLOADS * max_request_bytes
        self._logged = -math.inf

    async def accept(self, listener: socket.socket, **uvicorn_state: Any) -> None:
        """Accept one connection at a time, since asyncio's own server takes the whole backlog before it asks."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    await self._make_room()
                elif not isinstance(error, ConnectionError):
                    self._warn(f"a connection could not be accepted ({error})")
                    await asyncio.sleep(_POLL)
                continue
            try:
                while len(self.open) >= self._max_connections:
                    await self._make_room()
                await loop.connect_accepted_socket(lambda: Connection(self, **uvicorn_state), client)
            except BaseException as error:
                client.close()
                if not isinstance(error, OSError):
                    raise

    async def expire(self) -> None:
        """End the connections of clients that have stalled."""
        message = f"the request stalled: it fell {TIMEOUT:g} seconds behind {MIN_RATE} bytes a second. Send it again."
        while True:
            await asyncio.sleep(TIMEOUT / 30)
            for connection in [each for each in self.open if each.lag() > TIMEOUT and not each.is_kept_alive()]:
                connection.refuse(ApiError(408, message, code="request_timeout"))

    def limit_uploads(self) -> None:
        while sum(self.uploads.values()) > self._max_bytes:
            self._warn(f"unfinished uploads hold over {self._max_bytes} bytes, so the slowest are refused")
            max(self.uploads, key=Connection.lag).refuse(_busy("unfinished uploads"))

    async def _make_room(self) -> None:
        self._warn(f"{len(self.open)} connections are open, which is the limit (see ulimit -n), so idle ones are ended")
        slowest = max(self.open, key=Connection.lag, default=None)
        if slowest is None or slowest.lag() < _BUSY_TIMEOUT:
            return await asyncio.sleep(_POLL)
        slowest.refuse(_busy("connections"))
        slowest.transport.abort()
        await asyncio.sleep(0)  # the socket is closed on the loop's next turn

    def _warn(self, message: str) -> None:
        if (now := time.monotonic()) - self._logged > _LOG_INTERVAL:
            self._logged = now
            _log.warning(message)


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 connection, with a measure of how long it has been waiting on its client."""

    def __init__(self, connections: Connections, **uvicorn_state: Any) -> None:
        super().__init__(**uvicorn_state, app_state={"write_body": self.write_body})  # each request's `state`
        self._all, self._refused = connections, False
        self._caught_up = time.monotonic()  # when the client last owed nothing
        self._unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all.open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.open.discard(self)
        self._all.uploads.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        now = time.monotonic()
        self._caught_up = now if self.is_kept_alive() else min(now, self._caught_up + len(data) / MIN_RATE)
        super().data_received(data)
        held = self._all.uploads.pop(self, 0)
        if self._is_uploading():
            self._all.uploads[self] = held + len(data)
            self._all.limit_uploads()

    def on_response_complete(self) -> None:
        self._caught_up = time.monotonic()
        self._all.uploads.pop(self, None)
        super().on_response_complete()

    def shutdown(self) -> None:
        if self._is_uploading():
            self.refuse(ApiError(503, "the server is shutting down."))
        elif not self._refused:
            super().shutdown()
            self.loop.call_later(LINGER, self.transport.abort)

    def write_body(self, data: bytes) -> bool:
        """Send more of a reply that has begun, past ASGI's layers, and say whether the client was ready for it."""
        if ready := not (self.flow.write_paused or self.transport.is_closing() or self.cycle.disconnected):
            self.transport.write(self.conn.send(h11.Data(data=data)))
        return ready

    def lag(self) -> float:
        """The seconds for which the client has failed to send its request, or to read its reply."""
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        answering = self.cycle is not None and not (self.cycle.more_body or self.cycle.response_complete)
        if unsent < self._unsent or (answering and not unsent):
            self._caught_up = now
        self._unsent = unsent
        return now - self._caught_up

    def is_kept_alive(self) -> bool:
        """Whether it is idle between two requests, where uvicorn's own timeout applies."""
        return self.timeout_keep_alive_task is not None and not self.transport.get_write_buffer_size()

    def refuse(self, error: ApiError) -> None:
        """End the connection. A client that is in the middle of a request is told why."""
        if self._refused:
            return
        uploading, self._refused = self._is_uploading(), True
        self._all.uploads.pop(self, None)
        if not uploading:
            return self.transport.abort()
        if self.cycle is not None:  # the route stops reading, and its own reply is dropped
            self.cycle.disconnected, self.cycle.waiting_for_100_continue = True, False
            self.cycle.message_event.set()
        # Closing on unread bytes would reset the connection and lose the reply, so they are discarded for a while.
        self.transport.write(_reply(error))
        with suppress(OSError):
            self.transport.write_eof()
        self.flow.resume_reading()
        self.loop.call_later(LINGER, self.transport.abort)

    def _is_uploading(self) -> bool:
        """Whether part of a request has come, and nothing of its reply has gone."""
        if self._refused or self.transport.is_closing():
            return False
        if self.conn.their_state is h11.IDLE:
            return bool(self.conn.trailing_data[0])
        return self.conn.their_state is h11.SEND_BODY and self.conn.our_state is h11.SEND_RESPONSE


def _connection_limit() -> int:
    """Three quarters of the process's file descriptors: the model and the compiler open files too."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if files == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, files * 3 // 4)


def _busy(what: str) -> ApiError:
    message = f"the server has too many {what}, and this request was arriving the most slowly. Try again shortly."
    return ApiError(429, message, code="rate_limit_exceeded")


def _reply(error: ApiError) -> bytes:
    body = json.dumps(error.body())
    head = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}", "content-type: application/json"]
    head += [f"content-length: {len(body)}", "connection: close", *["retry-after: 1"] * (error.status == 429)]
    return "\r\n".join([*head, "", body]).encode()
