"""The server's figures for Prometheus."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aoquant.serve.worker import Job, Worker

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_LOAD = {
    "requests": ("requests_open", "Requests that have arrived whole, and have not ended"),
    "running": ("sequences_running", "Sequences that the model is at work on"),
    "waiting": ("sequences_waiting", "Sequences that wait for a place in the batch"),
}
_TOKENS = {
    "prompt": "Tokens of prompts and of texts to embed",
    "cached": "Tokens of prompts that were found in the prefix cache",
    "generation": "New tokens",
    "draft": "Drafts that were verified",
    "accepted": "Drafts that were accepted",
}


class Metrics:
    """One server's figures, in a registry of their own."""

    def __init__(self, worker: Worker[Any]) -> None:
        self._worker, self.registry = worker, CollectorRegistry()
        own: dict[str, Any] = {"namespace": "aoquant", "registry": self.registry}
        self.replies = Counter("http_requests", "Replies, by their route and status", ["route", "status"], **own)
        own["buckets"] = _SECONDS
        self._first = Histogram("time_to_first_token_seconds", "From a request's arrival to its first output", **own)
        self._whole = Histogram("request_seconds", "From a request's arrival to its end, if it had any output", **own)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)  # type: ignore[arg-type]

    def observe(self, job: Job) -> None:
        """Take note of a request that has ended."""
        if job.first_output is not None:
            self._first.observe(job.first_output - job.arrival)
            self._whole.observe(time.monotonic() - job.arrival)

    def collect(self) -> Iterator[Metric]:
        for key, value in self._worker.load().items():
            name, meaning = _LOAD[key]
            yield GaugeMetricFamily(f"aoquant_{name}", meaning, value)
        for kind, meaning in _TOKENS.items():
            yield CounterMetricFamily(f"aoquant_{kind}_tokens", meaning, self._worker.token_counts[kind])


class CountReplies:
    """The middleware that counts replies. It names a route by its handler, so that clients cannot add labels."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 500

        async def note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note)
        finally:
            self._metrics.replies.labels(getattr(scope.get("endpoint"), "__name__", "other"), status).inc()
