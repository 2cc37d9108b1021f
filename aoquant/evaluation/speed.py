"""A quick measure of a model's speed, for `compare`. `aoquant bench` is the thorough one."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from aoquant.embedding.embedder import Embedder
from aoquant.engine import causal, timing
from aoquant.engine.engine import Engine
from aoquant.models import running

Result = TypeVar("Result")

_PROMPT, _ANSWER = 128, 16  # tokens
_TEXTS, _TEXT = 16, 64  # an embedding model's batch, and the tokens in each of its texts
_SECONDS = 1.0
_BUSY = 0.8  # a process that got less than this of one core's time was kept waiting


@dataclass(frozen=True)
class Speed:
    """Prefill (input) and decode (output) throughput, in tokens per second."""

    input: float
    output: float | None  # None for a model that `Decoder` does not take
    how: str
    disturbed: bool = False  # by other work on the CPU


def measure(model: Any, tokenizer: Any, compile: bool | None, fp8_kv: bool = False) -> Speed:
    """The median of a second's runs on random tokens, after one to warm up. The model must be in eval mode."""
    devices, start, used = _devices(model), time.perf_counter(), time.process_time()
    with torch.no_grad():
        found = _measure(model, tokenizer, compile, fp8_kv)
    waited = time.process_time() - used < _BUSY * (time.perf_counter() - start)
    # Compiling and GPUs have waits of their own.
    disturbed = waited and not compile and devices == [torch.device("cpu")]
    return replace(found, how=f"{found.how}, on {' and '.join(map(timing.device_name, devices))}", disturbed=disturbed)


def _measure(model: Any, tokenizer: Any, compile: bool | None, fp8_kv: bool) -> Speed:
    room = running.context_limit(model) or _PROMPT + _ANSWER
    if not running.predicts_tokens(model):
        embedder = Embedder(model, tokenizer=tokenizer)
        batch = _ids(model, _TEXTS, length := min(_TEXT, embedder.max_length)).tolist()
        rate = _rate(model, lambda: embedder.forward(batch), _TEXTS * length)
        return Speed(rate, None, f"batches of {_TEXTS} texts of {length} tokens")
    try:
        causal.check_model(model)
    except (TypeError, ValueError):
        ids = _ids(model, 1, length := min(_PROMPT, room))
        rate = _rate(model, lambda: running.forward(model, ids), length)
        return Speed(rate, None, f"one pass over {length} tokens; Decoder does not take a {type(model).__name__}")
    answer = max(2, min(_ANSWER, room // 2))
    prompt = min(_PROMPT, room - answer)
    engine = Engine(model, prompt + answer, compile, max_num_seqs=1, fp8_kv=fp8_kv)
    runs = _repeat(lambda: timing.time_batch(engine, 1, prompt, answer))
    return Speed(
        prompt / statistics.median(run.prefill for run in runs),
        1 / statistics.median(step for run in runs for step in run.steps),
        f"one prompt of {prompt} tokens and {answer} new ones, on Decoder's {engine.runner.path} path",
    )


def _devices(model: Any) -> list[torch.device]:
    return list(dict.fromkeys(parameter.device for parameter in model.parameters()))


def _ids(model: Any, count: int, length: int) -> torch.Tensor:
    table = running.token_table(model)
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 if table is None else table.num_embeddings, (count, length), generator=generator)


def _rate(model: Any, run: Callable[[], object], tokens: int) -> float:
    devices = _devices(model)

    def seconds() -> float:
        start = max(map(timing.clock, devices))
        run()
        return max(map(timing.clock, devices)) - start

    return tokens / statistics.median(_repeat(seconds))


def _repeat(run: Callable[[], Result]) -> list[Result]:
    run()
    found, end = list[Result](), time.perf_counter() + _SECONDS
    while not found or time.perf_counter() < end:
        found.append(run())
    return found
