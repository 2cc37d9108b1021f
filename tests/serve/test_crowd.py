"""64 clients that mix every field, with bad requests and dropped connections among them."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from aoquant.engine.request import Request
from aoquant.serve.worker import Job
from benchmarks.serving_answers import CLIENTS, ask
from tests.engine.batches import lively
from tests.engine.conftest import recordings  # noqa: F401
from tests.engine.test_adjustments import ahead  # noqa: F401
from tests.serve.servers import NAME, StepGate, generating, unpaged, until


def alive():
    gc.collect()
    return sum(type(each) in (Request, Job) for each in gc.get_objects())


@pytest.mark.parametrize(
    "path", ["ahead", *(pytest.param(own, marks=pytest.mark.slow) for own in ("paged", "captured", "plain"))]
)
def test_each_gets_what_it_gets_alone_and_nothing_stays_behind(path, request):
    if path in ("ahead", "captured"):
        request.getfixturevalue("ahead" if path == "ahead" else "recordings")
    model, before = lively("llama", vocab_size=259, num_hidden_layers=1), alive()
    with generating(unpaged(model) if path == "plain" else model, max_length=512, max_batch_size=32) as server:
        one, engine = partial(ask, server.openai, NAME, 16, 0), server.worker.engine
        with ThreadPoolExecutor(CLIENTS) as pool, StepGate(server) as gate:
            futures = [pool.submit(one, number) for number in range(CLIENTS)]
            until(lambda: server.load("running") + server.load("waiting") == 59)
            gate.open()
            together = [future.result() for future in futures]
        assert [each.matches(one(number)) for number, each in enumerate(together)] == [True] * CLIENTS
        until(lambda: server.worker.load() == {"requests": 0, "running": 0, "waiting": 0} and not engine.busy)
        assert engine.runner.path == path.replace("ahead", "paged") and max(gate.sizes) == 32
        assert not (engine.scheduler.pool and engine.scheduler.pool.used)
        until(lambda: alive() <= before + 2)  # the last ones may still be some variable's value
    assert [each.said for each in together if not each.tokens] == [400, None] * 3 + [404, None, 413, None]
