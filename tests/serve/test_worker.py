import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import torch

from aoquant.engine.pages import PAGE_SIZE
from aoquant.serve import generation
from aoquant.serve.text import TextStream
from tests.serve.servers import StepGate, encode, generating, greedy, queued, unpaged, until

PROMPTS = ["Go", "One", "Two", "Bad~", "Three"]
(BAD,) = encode("~")


def outcomes(server, gate):
    """The first prompt runs alone, and the others come as one batch."""
    calls = [partial(server.text, prompt, 1 if prompt == "Go" else 3) for prompt in PROMPTS]
    with ThreadPoolExecutor(len(calls)) as pool, gate:
        return [future.exception() or future.result() for future in queued(server, gate, pool, calls)][1:]


def expected(model):
    return [greedy(model, f"<s>{prompt}", 3) for prompt in PROMPTS[1:]]


def test_a_row_that_breaks_its_batch_fails_alone(server, model):
    found, right = (
        outcomes(server, gate := StepGate(server, lambda chunks: any(BAD in chunk.ids for chunk in chunks))),
        expected(model),
    )
    assert 4 in gate.sizes and found[:2] + found[3:] == right[:2] + right[3:]
    assert found[2].status_code == 500 and "OutOfMemoryError: no room)" in str(found[2])


def test_a_batch_that_is_too_large_is_finished_in_parts(server, model):
    assert outcomes(server, gate := StepGate(server, lambda chunks: len(chunks) > 2)) == expected(model)
    assert 4 in gate.sizes


def test_a_row_of_nan_fails_alone(model):
    right, model = expected(model), copy.deepcopy(model)
    model.model.embed_tokens.weight.data[BAD] = torch.nan
    with generating(model) as server:
        found = outcomes(server, StepGate(server))
        with pytest.raises(openai.APIError, match="NaN"):
            list(server.complete(prompt="~", stream=True))
    assert found[:2] + found[3:] == right[:2] + right[3:] and "NaN" in str(found[2])


def test_answers_that_are_set_back_midway_go_on_unchanged(server):
    def answers():
        options = {"n": 4, "seed": 3, "max_tokens": 12, "extra_body": {"ignore_eos": True, "repetition_penalty": 1.5}}
        reply = server.complete(prompt="Hi", **options)
        return reply.choices, reply.usage

    with StepGate(server, lambda chunks: len(chunks) > 2 and chunks[0].start == 8) as gate:
        gate.open()
        disturbed = answers()
    assert [(0, 9)] * 2 in gate.steps and disturbed == answers()


def test_an_answer_that_outgrows_the_memory_fails_alone(model, monkeypatch):
    monkeypatch.setattr("aoquant.engine.torch_runner.TorchRunner.affordable_pages", lambda self: 2)
    with generating(model, max_length=4 * PAGE_SIZE) as server, ThreadPoolExecutor() as pool, StepGate(server) as gate:
        long = partial(server.text, "a" * (2 * PAGE_SIZE - 3), 9, extra_body={"ignore_eos": True})
        failed, other = queued(server, gate, pool, [long, partial(server.text, "Hi", 8)])
        assert other.result() == greedy(model, "<s>Hi", 8)
        assert failed.exception().status_code == 500 and "cannot hold the KV cache" in str(failed.exception())


def test_a_token_that_cannot_be_decoded_fails_its_own_request(server, model, monkeypatch):
    add = TextStream.add
    monkeypatch.setattr(TextStream, "add", lambda self, *args: 1 / 0 if self._stops else add(self, *args))
    calls = [partial(server.text, "Hi", 8, stop="never"), partial(server.text, "Yo", 8)]
    with ThreadPoolExecutor() as pool, StepGate(server) as gate:
        failed, other = queued(server, gate, pool, calls)
        assert other.result() == greedy(model, "<s>Yo", 8) and "tokenizer failed" in str(failed.exception())


def test_dropped_clients_leave_no_pages_behind(model):
    with generating(model, max_length=4 * PAGE_SIZE) as server:
        pool = server.worker.engine.scheduler.pool
        with StepGate(server, pause=0.05) as gate:
            bodies = [
                {"prompt": [5 + n] * 2 * PAGE_SIZE, "n": 2, "ignore_eos": True, "stream": n > 2} for n in range(6)
            ]
            connections = [server.send("/v1/completions", body | {"max_tokens": 2 * PAGE_SIZE}) for body in bodies]
            gate.open()
            until(lambda: pool.size > pool.retain and server.load("waiting"))
            for connection in connections:
                connection.close()
            until(lambda: server.load("requests") == pool.used == 0 and pool.size == pool.retain)
        assert not server.worker.engine.busy and max(gate.steps[-1])[0] < 4 * PAGE_SIZE - 2
        assert server.text("Hi", 8) == greedy(model, "<s>Hi", 8)


def test_a_padded_batch_holds_only_so_many_tokens(model, monkeypatch):
    monkeypatch.setattr(generation, "MAX_PADDED_TOKENS", 10)
    with generating(unpaged(model)) as server, StepGate(server) as gate:
        gate.open()
        server.complete(prompt=["One", "Two", "Six", "Far too long"], max_tokens=1)
    assert gate.steps == [[(0, 4), (0, 4)], [(0, 4)], [(0, 13)]]


def test_a_model_that_can_do_nothing_more_ends_the_server(model, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", (raised := []).append)
    with generating(model) as server, StepGate(server, lambda chunks: True) as gate:
        gate.open()
        with pytest.raises(openai.InternalServerError, match="no room"):
            server.text("Hi", 1)
        server.thread.join(60)
        assert [each.exc_type for each in raised] == [torch.OutOfMemoryError]
