import http.client
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from aoquant.serve.connections import Connection
from tests.serve.servers import NAME, Client, StepGate, generating, greedy, until


def test_the_model_is_listed_and_no_other_is_served(server):
    assert [model.id for model in server.openai.models.list()] == [NAME]
    assert server.openai.models.retrieve(NAME).max_model_len == 128
    for call in (partial(server.openai.models.retrieve, "gpt-4"), partial(server.complete, model="gpt-4", prompt="Hi")):
        with pytest.raises(openai.NotFoundError, match=NAME) as caught:
            call()
        assert caught.value.code == "model_not_found"


def test_the_manuals_request_as_curl_sends_it(server, model):
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text("utf-8")
    path, body = re.search(r"curl http://[^/]+(\S+) -d '(.*)'", page).groups()
    status, reply = server.raw(path, body, **{"Content-Type": "application/x-www-form-urlencoded"})
    expected = greedy(model, "user: Why is the sky blue?</s>assistant: ", 64)
    assert (status, reply["choices"][0]["message"]["content"]) == (200, expected)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/rerank", b"{}", 404, "/v1/chat/completions"),
        ("/v1/completions", None, 405, "no GET"),
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", {"prompt": "Hi", "\ud83d": 1}, 400, "not supported"),
        ("/v1/completions", {"prompt": "a" * 100_000}, 413, "--max-request-bytes"),
        ("/v1/completions", [b" " * 60_000] * 2, 413, "--max-request-bytes"),  # in chunks, of no stated length
        ("/v1/embeddings", {"input": "Hi"}, 400, "generates text"),
    ],
    ids=range(7),
)
def test_every_error_has_openais_shape(server, path, body, status, words):
    found, reply = server.raw(path, body)
    assert found == status and words in reply["error"]["message"]
    assert list(reply["error"]) == ["message", "type", "param", "code"]
    until(lambda: server.load("requests") == 0)


def test_the_client_sees_the_413_of_a_body_that_it_is_still_sending(server):
    with pytest.raises(openai.APIStatusError) as caught:
        server.text("a" * 20_000_000, 1)
    assert caught.value.status_code == 413


def test_a_fault_of_our_own_is_a_500_that_frees_its_place(server, monkeypatch):
    monkeypatch.setattr(server.worker, "rows", lambda *_: 1 / 0)
    status, reply = server.raw("/v1/completions", {"prompt": "Hi"})
    assert (status, reply["error"]["type"]) == (500, "server_error")
    until(lambda: server.load("requests") == 0)


def test_a_key_guards_everything_but_health(model):
    with generating(model, api_key="secret") as server:
        assert server.text("Hi", 2) == greedy(model, "<s>Hi", 2)
        with pytest.raises(openai.AuthenticationError), Client(server.port, "secre").openai as stranger:
            stranger.models.list()
        assert server.raw("/metrics")[0] == 401
        for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/embeddings"):
            assert server.raw(path, b"{}")[0] == server.raw(path, b"{}", Authorization="Bearer é")[0] == 401
        assert server.raw("/health")[0] == server.raw("/v1/models", Authorization="bearer secret")[0] == 200


def test_only_the_allowed_origins_may_read_replies(model, server):
    def allowed(server, origin, method):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request(method, "/v1/completions", headers={"Origin": origin} | asks)
            reply = connection.getresponse()
            return reply.status, reply.getheader("Access-Control-Allow-Origin")

    page = "http://localhost:3000"
    assert allowed(server, page, "OPTIONS") == (405, None)
    with generating(model, api_key="secret", allowed_origins=[page]) as shared:
        assert [allowed(shared, page, method) for method in ("OPTIONS", "POST")] == [(200, page), (401, page)]
        assert allowed(shared, "http://localhost:3001", "OPTIONS") == (400, None)


def test_the_metrics_count_what_was_served(model):
    with generating(model) as server:
        usages = [server.complete(prompt="a" * 40, max_tokens=5, n=2, temperature=0).usage for _ in range(2)]
        assert [server.raw(path, b"{}")[0] for path in ("/v1/completions", "/made/up")] == [400, 404]
        until(lambda: server.load("requests") == 0)
        with closing(server.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
    found = {
        (each.name.removeprefix("aoquant_"), *each.labels.values()): each.value
        for own in families
        for each in own.samples
    }
    wanted = {
        ("prompt_tokens_total",): 82,
        ("cached_tokens_total",): usages[1].prompt_tokens_details.cached_tokens,
        ("generation_tokens_total",): sum(usage.completion_tokens for usage in usages),
        ("http_requests_total", "completions", "200"): 2,
        ("http_requests_total", "completions", "400"): 1,
        ("http_requests_total", "other", "404"): 1,
        ("time_to_first_token_seconds_count",): 2,
        ("sequences_running",): 0,
    }
    assert {key: found[key] for key in wanted} == wanted and found["cached_tokens_total",] == 32
    assert 0 < found["time_to_first_token_seconds_sum",] < found["request_seconds_sum",]


def test_a_full_queue_answers_429_until_there_is_room(model):
    with generating(model, max_requests=2) as server, ThreadPoolExecutor() as pool, StepGate(server) as gate:
        held = [pool.submit(server.text, "Hi", 2) for _ in range(2)]
        until(lambda: server.load("requests") == 2)
        with pytest.raises(openai.RateLimitError) as caught:
            server.text("Hi", 2)
        assert caught.value.response.headers["retry-after"] == "1"
        gate.open()
        assert held[0].result() == held[1].result() == server.text("Hi", 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_stops_its_answers(server, model, stream):
    body = {"prompt": "Hi", "max_tokens": 100, "n": 9, "ignore_eos": True, "stream": stream}
    with StepGate(server) as gate:
        connection = server.send("/v1/completions", body)
        until(lambda: gate.steps)
        assert server.raw("/health")[1] == {"status": "ok", "requests": 1, "running": 8, "waiting": 1}
        connection.close()
        until(lambda: server.load("requests") == 0)
        gate.open()
        server.text("Next", 1)
    assert gate.steps == [[(0, 3)] * 8, [(0, 5)]]


def test_a_stream_keeps_its_order_when_the_client_is_not_always_ready(model, monkeypatch):
    write, rng, written = Connection.write_body, random.Random(0), []

    def sometimes(self, data):
        written.append(rng.random() < 0.5 and write(self, data))
        return written[-1]

    monkeypatch.setattr(Connection, "write_body", sometimes)
    with generating(model) as server, StepGate(server, pause=0.002) as gate:
        gate.open()
        text = "".join(chunk.choices[0].text for chunk in server.complete(prompt="Hi", max_tokens=80, stream=True))
    assert text == greedy(model, "<s>Hi", 80) and set(written) == {False, True}


def test_stopping_tells_those_who_wait(model):
    with generating(model) as server, ThreadPoolExecutor() as pool, StepGate(server):
        calls = [pool.submit(server.text, "Hi", 9), pool.submit(list, server.complete(prompt="Hi", stream=True))]
        until(lambda: server.load("requests") == 2)
        server.worker.stop()
        for call in [*calls, pool.submit(server.text, "Late", 9)]:
            with pytest.raises(openai.APIError, match="shutting down"):
                call.result()
