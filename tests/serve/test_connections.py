"""Clients that stall, against real servers on loopback."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

import pytest

from aoquant.embedding.embedder import Embedder
from aoquant.serve import connections
from aoquant.serve.embedding import Embedding
from tests.pretrained import embedding_model
from tests.serve.servers import Client, Gate, serving, until

BODY = json.dumps({"input": "Hi"}).encode()


def head(length):
    return f"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


def reply(client):
    with closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        return response.status, json.loads(response.read())


@pytest.fixture
def connect():
    def connect(server, data=b""):
        client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=20))
        client.sendall(data)
        return client

    with ExitStack() as stack:
        yield connect


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return embedding_model(tmp_path_factory.mktemp("bert"), model_max_length=20)


@pytest.fixture(scope="module")
def embedder(folder):
    return Embedder(folder)


@pytest.fixture
def start(embedder, monkeypatch):
    def start(**limits):
        for name, value in limits.items():
            monkeypatch.setattr(connections, name, value)
        return serving(Embedding(embedder, max_batch_size=256, max_requests=4))

    monkeypatch.setattr(connections, "LINGER", 0.2)
    return start


def test_a_client_that_stalls_at_any_point_is_dropped_and_told_why(start, connect, caplog):
    with start(TIMEOUT=0.5) as server:
        silent = connect(server)
        stalled = [connect(server, data) for data in (b"POST /v1/emb", head(99), head(99) + b"{")]
        stalled.append(connect(server, head(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked") + b"5\r\n"))
        stalled.append(second := connect(server, head(len(BODY)) + BODY))
        assert reply(second)[0] == 200
        second.sendall(b"GET")
        for client in stalled:
            status, body = reply(client)
            assert (status, body["error"]["code"]) == (408, "request_timeout")
        assert silent.recv(1) == b"" and server.load("requests") == 0
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


def test_a_trickle_is_a_stall_but_a_slow_upload_is_not(start, connect):
    with start(TIMEOUT=1) as server:
        trickle, steady = connect(server, head(10_000)), connect(server, head(40 * 500 + len(BODY)))
        for _ in range(40):
            with suppress(OSError):
                trickle.sendall(b" ")
            steady.sendall(b" " * 500)
            time.sleep(0.04)
        steady.sendall(BODY)
        assert (reply(trickle)[0], reply(steady)[0]) == (408, 200)


def test_waiting_for_the_model_or_between_requests_is_no_stall(start, connect, embedder):
    with start(TIMEOUT=0.3, MAX_CONNECTIONS=2) as server, Gate(embedder.model) as gate:
        client = connect(server, head(len(BODY)) + BODY)
        assert connect(server).recv(1) == b""  # so the timeout has passed
        gate.open()
        assert reply(client)[0] == 200
        assert connect(server).recv(1) == b""
        client.sendall(head(len(BODY)) + BODY)
        assert reply(client)[0] == 200


def test_a_client_that_does_not_read_its_reply_gives_up_its_place(start, connect, monkeypatch):
    def with_small_buffer(self, transport, made=connections.Connection.connection_made):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        made(self, transport)

    monkeypatch.setattr(connections.Connection, "connection_made", with_small_buffer)
    body = json.dumps({"input": ["a"] * 1024}).encode()  # whose reply is more than the sockets' buffers hold
    with start(TIMEOUT=0.3, MAX_CONNECTIONS=1) as server:
        deaf = connect(server, head(len(body)) + body)
        assert deaf.recv(1, socket.MSG_PEEK) and server.raw("/health")[0] == 200
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            reply(deaf)


def test_unfinished_uploads_hold_a_bounded_number_of_bytes(start, connect):
    with start(MAX_UPLOADS=2) as server:
        clients = []
        for _ in range(3):
            clients.append(connect(server, head(90_000 + len(BODY)) + b" " * 90_000))
            assert server.raw("/v1/embeddings", BODY)[0] == 200
        assert reply(clients[0])[1]["error"]["type"] == "rate_limit_error"
        for client in clients[1:]:
            client.sendall(BODY)
            assert reply(client)[0] == 200


@pytest.mark.skipif(sys.platform == "win32", reason="there is no ulimit")
def test_a_process_with_few_files_serves_past_stalled_clients_and_tells_uploads_of_sigterm(folder, connect):
    line = [sys.executable, "-m", "aoquant", "serve", "--model", folder, "--port", "0", "--device", "cpu"]
    line = ["sh", "-c", 'ulimit -n 256 && unset AOQUANT_API_KEY && exec "$@"', "sh", *line, "--max-requests", "8"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as child, ExitStack() as stack:
        stack.callback(child.kill)
        port = next(int(found[1]) for row in child.stderr if (found := re.search(r"Serving .*:(\d+)/v1", row)))
        stack.enter_context((server := Client(port)).openai)
        silent = [connect(server) for _ in range(270)]
        uploads = [connect(server, head(1_000_000) + b"{") for _ in range(100)]
        assert server.raw("/v1/embeddings", BODY)[0] == 200 and silent[0].recv(1) == b""
        status, body = server.raw("/v1/embeddings", {"input": "word " * 780_000})
        assert (status, body["error"]["code"]) == (400, "context_length_exceeded")

        child.terminate()
        until(lambda: uploads[0].recv(1, socket.MSG_PEEK))
        uploads[0].sendall(b" " * 999_999)  # most clients finish sending before they read
        error = {"message": "the server is shutting down.", "type": "server_error", "param": None, "code": None}
        for client in uploads:
            assert reply(client) == (503, {"error": error})
            client.close()
        log = child.communicate(timeout=60)[1]
        assert child.returncode == 0 and log.count("\n") < 8 and log.count("ulimit -n") == 1, log
