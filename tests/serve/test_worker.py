import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import torch

from aoquant.serve import worker
from tests.serve.servers import Gate, encode, generating, greedy, queued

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
    found, right = outcomes(server, gate := Gate(model, lambda ids: BAD in ids)), expected(model)
    assert (4, 6) in gate.shapes and found[:2] + found[3:] == right[:2] + right[3:]
    assert found[2].status_code == 500 and "OutOfMemoryError: no room)" in str(found[2])


def test_a_batch_that_is_too_large_is_finished_in_parts(server, model):
    assert outcomes(server, gate := Gate(model, lambda ids: len(ids) > 2)) == expected(model)
    assert (4, 6) in gate.shapes


def test_a_row_of_nan_fails_alone(model):
    right, model = expected(model), copy.deepcopy(model)
    model.model.embed_tokens.weight.data[BAD] = torch.nan
    with generating(model) as server:
        found = outcomes(server, Gate(model))
        with pytest.raises(openai.APIError, match="NaN"):
            list(server.complete(prompt="~", stream=True))
    assert found[:2] + found[3:] == right[:2] + right[3:] and "NaN" in str(found[2])


def test_a_batch_holds_only_so_many_tokens(server, model, monkeypatch):
    monkeypatch.setattr(worker, "_BATCH_TOKENS", 8)
    with Gate(model) as gate:
        gate.open()
        server.complete(prompt=["One", "Two", "Six", "Far too long"], max_tokens=1)
    assert gate.shapes == [(2, 4), (1, 4), (1, 13)]


def test_a_model_that_can_do_nothing_more_ends_the_server(model, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", (raised := []).append)
    with generating(model) as server, Gate(model, lambda ids: True) as gate:
        gate.open()
        with pytest.raises(openai.InternalServerError, match="no room"):
            server.text("Hi", 1)
        server.thread.join(60)
        assert [each.exc_type for each in raised] == [torch.OutOfMemoryError]
