"""The queue between requests and the model, and the loop that takes batches from it."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from aoquant.models.running import check_token_ids
from aoquant.serve.errors import ApiError
from aoquant.utils.heap import Heap

MAX_PADDED_TOKENS = 32768  # where rows are padded, none joins a batch that would then hold more
_TOKEN_ELEMENTS = 4096  # about what one token leaves in temporaries
_NAP = 0.2  # seconds; a signal that another thread took does not end a wait
_STOPPING = "the server is shutting down."
_log = logging.getLogger("aoquant.serve")


class Job:
    """One request, with the events that its handler awaits. Only `call_soon` and `fail` are for any thread."""

    def __init__(self) -> None:
        self.over, self.arrival = False, time.monotonic()
        self.first_output: float | None = None
        self.failure: ApiError | None = None  # why it is over, which `receive` raises after the events before it
        self._loop, self._ready = asyncio.get_running_loop(), asyncio.Event()
        self._events: list[Any] = []
        self._error: ApiError | None = None
        self._shortcut: Callable[[list[Any]], bool] | None = None

    def call_soon(self, callback: Callable[[Any], None], argument: object) -> None:
        """Have the event loop make a call, from any thread."""
        with suppress(RuntimeError):  # the loop has ended, and so nobody waits
            self._loop.call_soon_threadsafe(callback, argument)

    def put(self, events: list[Any]) -> None:
        self.first_output = self.first_output or time.monotonic()
        if self._events or not (self._shortcut and self._shortcut(events)):
            self._events += events
            self._ready.set()

    def fail(self, error: ApiError) -> None:
        if not self.over:
            self.over, self.failure = True, error
            self.call_soon(self._put_error, error)

    async def receive(self, shortcut: Callable[[list[Any]], bool] | None = None) -> list[Any]:
        """All the events that are waiting, of which there is at least one. After the last, an error is raised.

        Meanwhile `shortcut` is offered the events as they come. Those that it takes do not wake the handler.
        """
        while not self._events:
            if self._error:
                raise self._error
            self._ready.clear()
            self._shortcut = shortcut
            try:
                await self._ready.wait()
            finally:
                self._shortcut = None
        events, self._events = self._events, []
        return events

    def _put_error(self, error: ApiError) -> None:
        self._error = error
        self._ready.set()


@dataclass(eq=False)
class Row:
    """One sequence of a request, which is one row of a batch."""

    job: Job
    index: int
    tokens: list[int]
    done = False

    @property
    def live(self) -> bool:
        return not (self.done or self.job.over)

    @property
    def running(self) -> bool:
        """Whether the model is at work on it, given that it is in the batch."""
        return True


R = TypeVar("R", bound=Row)


class Worker(ABC, Generic[R]):
    """Serves rows in the order of their coming. `run` has the model's thread; the other methods are for any thread."""

    def __init__(self, max_length: int, max_batch_size: int, max_requests: int) -> None:
        self.max_length, self.max_batch_size, self._max_requests = max_length, max_batch_size, max_requests
        self.token_counts: Counter[str] = Counter()  # since the start, by the kinds that `metrics` names
        self._jobs: set[Job] = set()
        self._waiting: deque[R] = deque()
        self._batch: list[R] = []
        self._changed = threading.Condition()
        self._stopped = False

    @abstractmethod
    def _probe(self) -> None:
        """Run the model on an input that cannot be at fault."""

    @abstractmethod
    def _step(self, batch: list[R]) -> None:
        """Take the rows some way or all the way. Those that are then still live come again."""

    def _has_room(self, batch: list[R], row: R) -> bool:
        return len(batch) < self.max_batch_size

    def _drop_batch(self) -> None:
        """Free what the rows of the last step hold."""

    def _trim(self) -> None:
        """Give back the memory that a burst of requests took."""

    def open(self) -> Job:
        """A place for one request, until it is closed."""
        with self._changed:
            if self._stopped:
                raise ApiError(503, _STOPPING)
            if len(self._jobs) >= self._max_requests:
                message = f"the server has {len(self._jobs)} requests, which is its --max-requests. Try again shortly."
                raise ApiError(429, message, code="rate_limit_exceeded")
            self._jobs.add(job := Job())
        return job

    def submit(self, rows: list[R]) -> None:
        with self._changed:
            self._waiting.extend(row for row in rows if row.live)
            self._changed.notify()

    def close(self, job: Job) -> None:
        job.fail(ApiError(499, "the client has gone."))
        with self._changed:
            self._jobs.discard(job)
            self._waiting = deque(row for row in self._waiting if row.live)

    def stop(self) -> None:
        """End every request with an error, take no more, and let `run` return."""
        with self._changed:
            self._stopped = True
            for job in self._jobs:
                job.fail(ApiError(503, _STOPPING))
            self._changed.notify()

    def load(self) -> dict[str, int]:
        with self._changed:
            batch = live(self._batch)
            running = sum(row.running for row in batch)
            return {
                "requests": len(self._jobs),
                "running": running,
                "waiting": len(self._waiting) + len(batch) - running,
            }

    def run(self) -> None:
        heap, tokens = Heap(), 0
        while not self._stopped:
            with self._changed:
                batch = self._batch = live(self._batch)
                while self._waiting and self._has_room(batch, self._waiting[0]):
                    batch.append(self._waiting.popleft())
                    tokens += len(batch[-1].tokens)
            if batch:
                tokens += len(batch)
                self._attempt(batch)
                continue
            self._drop_batch()
            with self._changed:
                woken = self._waiting or self._changed.wait(_NAP)
            if tokens and not woken:
                self._trim()
                heap.worked_on(tokens * _TOKEN_ELEMENTS)
                tokens = 0

    def _attempt(self, batch: list[R]) -> None:
        """A batch that fails is finished in halves, so that only a row that also fails alone ends its request."""
        try:
            return self._step(batch)
        except Exception as error:
            cause = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:300]
        # Out here the traceback is gone, and with it the memory that the failure may have been about.
        _log.warning("a batch of %d failed (%s)", len(batch), cause)
        self._drop_batch()
        if len(batch) == 1:
            batch[0].job.fail(ApiError(500, f"the model failed on this request ({cause})."))
            return self._probe()  # after some faults a GPU does nothing more, and then the server had better end
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            while half := live(half):
                self._attempt(half)


def live(rows: list[R]) -> list[R]:
    return [row for row in rows if row.live]


def check_ids(ids: list[int], vocab_size: int, param: str) -> None:
    try:
        check_token_ids(ids, vocab_size)
    except ValueError as error:
        raise ApiError(400, f"{param}: {error}", param) from None
