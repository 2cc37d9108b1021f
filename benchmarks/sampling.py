"""The sampler's time for one step, on the GPU and on the host: python -m benchmarks.sampling"""

from __future__ import annotations

import argparse
import itertools
import time
from dataclasses import replace

import torch
from torch import Tensor

from aoquant.engine.request import Request, Sampling
from aoquant.engine.sampler import Sampler

STEPS = 100
SETTINGS = {
    "greedy": Sampling(),
    "temperature": Sampling(1.0),
    "top-k 50": Sampling(1.0, top_k=50),
    "top-p 0.9": Sampling(1.0, top_p=0.9),
    "both": Sampling(1.0, top_k=50, top_p=0.9),
    "both, penalty": Sampling(1.0, top_k=50, top_p=0.9, repetition_penalty=1.1),
}


def make_logits(shape: str, rows: int, vocabulary: int) -> Tensor:
    """Flat like those of random weights, or with a few tokens far ahead like a trained model's."""
    logits = torch.randn(rows, vocabulary, device="cuda")
    if shape == "peaked":
        leaders = torch.randint(vocabulary, (rows, 20), device="cuda")
        logits = (2 * logits).scatter(1, leaders, torch.linspace(20, 10, 20, device="cuda").expand(rows, -1))
    return logits.bfloat16()


def measure(logits: Tensor, sampling: Sampling) -> tuple[float, float]:
    """Microseconds a step on the GPU, and on the host."""
    rows, vocabulary = logits.shape
    samplings = [replace(sampling, seed=row) for row in range(rows)]
    sampler, requests = Sampler(), [Request(list(range(0, vocabulary, 251)), 2 * STEPS, own) for own in samplings]

    def run() -> float:
        start = time.perf_counter()
        for _ in range(STEPS):
            for request in requests:
                request.pending += 1
            sampler(logits, requests)
        return time.perf_counter() - start

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # the first round compiles, and fills torch's caches of memory
        torch.cuda._sleep(50_000_000)  # the steps queue up behind this, so that the GPU never waits for the host
        start.record()
        host_seconds = run()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) * 1e3 / STEPS, host_seconds * 1e6 / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64])
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}\n{'rows':>4}  {'logits':<8}{'sampling':<14}{'GPU us':>8}{'host us':>9}")
    for rows, shape, name in itertools.product(args.rows, ("flat", "peaked"), SETTINGS):
        gpu, host = measure(make_logits(shape, rows, args.vocabulary), SETTINGS[name])
        print(f"{rows:>4}  {shape:<8}{name:<14}{gpu:>8.1f}{host:>9.1f}")


if __name__ == "__main__":
    main()
