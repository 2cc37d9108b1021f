"""Running uvicorn beside the model."""

from __future__ import annotations

import socket
import threading
from typing import Any

import uvicorn

from aoquant.serve.worker import Worker

_GRACE = 3  # seconds for the last replies to reach their clients


def serve(app: Any, worker: Worker[Any], listener: socket.socket) -> None:
    """Answer until the worker is stopped or interrupted, and then tell the clients that are still waiting.

    The model keeps the calling thread, so that Ctrl-C ends even a long prompt's forward pass.
    """
    # A client's idle connection must not be closed just as it is used again, and OpenAI's keeps one for 5 seconds.
    timeouts: dict[str, Any] = {"timeout_keep_alive": 75, "timeout_graceful_shutdown": _GRACE}
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none", **timeouts))

    def answer() -> None:
        try:
            server.run([listener])
        finally:
            worker.stop()

    thread = threading.Thread(target=answer, name="aoquant-http", daemon=True)
    thread.start()
    try:
        worker.run()
    finally:
        worker.stop()
        server.should_exit = True
        thread.join()
    if not server.started:
        raise RuntimeError("the HTTP server did not start.")
