"""Rows whose masks are late: they hold up no plain request, and their tokens are those of a step that waited."""

import random
import threading

import pytest
import torch

from aoquant.engine import engine as engine_module
from aoquant.engine import masker, paths
from aoquant.engine.engine import Engine
from aoquant.engine.fused import screened_head
from aoquant.engine.request import Request, Sampling
from tests.engine.arguments import AheadRunner
from tests.engine.batches import drain
from tests.engine.families import tiny
from tests.engine.fused.models import build
from tests.engine.test_adjustments import END, Sevens, SevensMatcher, check, mixed


class SplitRunner(AheadRunner):
    """It has the fused runner's two halves, with the logits for hidden states and a row of padding."""

    def hidden_states(self, batch, previous):
        logits = self.forward(batch, previous) if batch.chunks else torch.empty(0, len(self.spec.head.weight))
        return torch.nn.functional.pad(logits, (0, 0, 0, 1), value=torch.nan)

    def logits(self, hidden, requests, mask):
        return hidden[: len(requests)].clone()


@pytest.fixture
def split(monkeypatch):
    monkeypatch.setattr(paths, "TorchRunner", SplitRunner)
    monkeypatch.setattr(engine_module, "FusedRunner", SplitRunner)


def make_late(monkeypatch, seed):
    """Jobs that may be late are so at random. The result counts them."""
    rng, wait, counts = random.Random(seed), masker.Masker._wait, []

    def some_late(self, jobs, seconds):
        wait(self, jobs, None)
        done = len(jobs) if seconds is None else rng.randint(0, len(jobs))
        counts.append(len(jobs) - done)
        return jobs[:done], jobs[done:]

    monkeypatch.setattr(masker.Masker, "_wait", some_late)
    return counts


def constrained(prompt, count, grammar, **settings):
    return Request(prompt, count, Sampling(grammar=grammar, **settings), frozenset({END}))


def crowd(count):
    sampled = constrained([5, 6], count, Sevens(99), temperature=1.5, seed=3, repetition_penalty=1.5)
    return [sampled, *mixed(count), constrained([7], count, Sevens(3))]


@pytest.mark.parametrize("limits", [{}, {"max_batch_tokens": 5}, {"max_num_seqs": 3}, {"num_pages": 8}], ids=str)
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_held_rows_get_the_tokens_that_they_get_alone(split, family, limits, monkeypatch):
    model = tiny.build(family, torch.float32)
    alone = [drain(Engine(model, 64), [each])[0].tokens for each in crowd(14)]
    late = make_late(monkeypatch, str(limits))
    engine = Engine(model, 64, **limits | ({"num_pages": 24} if "num_pages" in limits and family == "qwen3_5" else {}))
    together = drain(engine, crowd(14), staggered=True)
    assert [each.tokens for each in together] == alone and any(late) and isinstance(engine.runner, SplitRunner)
    for each in together[1:]:
        check(model, each)


def test_held_rows_on_the_fused_path(fused_device, monkeypatch):
    monkeypatch.setattr(screened_head, "_LEAST_BYTES", 0)
    model, late = build("llama", fused_device), make_late(monkeypatch, 1)
    count = 4 if fused_device.type == "cpu" else 40
    requests = [Request([5, 7], count), *(constrained([5, n], count, Sevens(count - n)) for n in range(1, 4))]
    engine = Engine(model, 64, False, max_num_seqs=8, max_batch_tokens=16)
    for each in drain(engine, requests, staggered=True):
        check(model, each, tolerance=64 * torch.finfo(model.dtype).eps)
    assert engine.runner.path == "fused" and any(late)


@pytest.fixture
def gate(monkeypatch):
    """No mask is worked out before it is set."""
    event, advance = threading.Event(), SevensMatcher.advance
    monkeypatch.setattr(SevensMatcher, "advance", lambda *args: event.wait(60) and advance(*args))
    yield event
    event.set()


@pytest.mark.parametrize("cancelled", [False, True])
def test_plain_requests_end_while_a_mask_is_stuck(split, gate, cancelled):
    model = tiny.build("gemma3", torch.float32)
    engine, plain = Engine(model, 64), Request([5, 7], 12)
    stuck = [constrained([5, n], 9, Sevens()) for n in (8, 9)]
    with engine.running():
        for each in stuck[0], plain, stuck[1]:
            engine.add(each)
        while not plain.finish_reason:
            engine.step()
        assert not any(each.new_tokens for each in stuck)
        if cancelled:
            engine.cancel(stuck.pop(0))
        gate.set()
        while engine.busy:
            engine.step()
    for each in plain, *stuck:
        check(model, each)


def test_a_failure_loses_no_held_row(split, gate, monkeypatch):
    model = tiny.build("gemma3", torch.float32)
    engine, requests = Engine(model, 64), [Request([5, 7], 12), constrained([5, 8], 9, Sevens())]

    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    with engine.running():
        for each in requests:
            engine.add(each)
        engine.step()
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(SplitRunner, "logits", out_of_memory)
            engine.step()
        gate.set()
        while engine.busy:
            engine.step()
    for each in requests:
        check(model, each)
