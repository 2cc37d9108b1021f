"""Running uvicorn beside the model."""

from __future__ import annotations

import asyncio
import socket
import threading
from typing import Any

import uvicorn

from aoquant.serve.connections import LINGER, Connections
from aoquant.serve.worker import Worker


class _Server(uvicorn.Server):
    """uvicorn, with the listener in the hands of `Connections`."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, connections: Connections) -> None:
        super().__init__(config)
        self._listener, self._connections = listener, connections

    async def main_loop(self) -> None:
        state = {"config": self.config, "server_state": self.server_state}
        self._listener.listen(self.config.backlog)
        with self._listener:
            async with asyncio.TaskGroup() as group:
                loops = self._connections.accept(self._listener, **state), self._connections.expire()
                tasks = [group.create_task(loop) for loop in loops]
                await super().main_loop()
                for task in tasks:
                    task.cancel()


def serve(app: Any, worker: Worker[Any], listener: socket.socket) -> None:
    """Answer until the worker is stopped or interrupted, and then tell the clients that are still waiting.

    The model keeps the calling thread, so that Ctrl-C ends even a long prompt's forward pass.
    """
    # A client's idle connection must not be closed just as it is used again, and OpenAI's keeps one for 5 seconds.
    timeouts: dict[str, Any] = {"timeout_keep_alive": 75, "timeout_graceful_shutdown": LINGER + 1}
    config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", **timeouts)
    server = _Server(config, listener, Connections(app.state.max_request_bytes))

    def answer() -> None:
        try:
            server.run(sockets=[])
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
