"""Time aoquant's matmuls beside bf16, stock torchao, Humming and vLLM's kernels, on one GPU, with random weights.

    python -m benchmarks.kernels [--models llama-3-8b ...] [--rows 1 16 ...] [--contenders bf16 ...] [--output FILE]

Each figure is the median of CUDA-graph replays that go through 400 MB or more of weights, so that none is in L2. Each
matmul reads the output of the one before. The contenders take turns, so that all meet the same clocks, and each one's
output is checked against the float weights'.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks import contenders, shapes, vllm_peers

COLD_BYTES = 4e8
ALLOWED_ERROR = {16: 0.02, 8: 0.1, 4: 0.3}  # relative, after a whole block


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


def check(name, bits, out, expected):
    error = ((out.float() - expected).norm() / expected.norm()).item()
    if not error < ALLOWED_ERROR[bits]:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.3f}")


def capture(calls):
    calls[0]()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    return graph, len(calls)


def race(graphs, rounds=5):
    """Median microseconds a call for each contender. An untimed replay goes first, which hides the graph's launch."""
    times = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, (graph, calls) in graphs.items():
            if times[name] and times[name][0] * calls > 50_000:  # far behind already, and slow to repeat
                continue
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(1000 * start.elapsed_time(end) / calls)
    return {name: round(statistics.median(each), 1) for name, each in times.items()}


def chain(layers, widths, x):
    for layer, width in zip(layers, widths, strict=True):
        x = layer(x.view(-1)[: len(x) * width].view(len(x), width))
    return x


def dense(model, names, all_rows):
    matrices = [random(*shape) for shape in shapes.DENSE[model].values()]
    widths, size = [matrix.shape[1] for matrix in matrices], sum(matrix.numel() for matrix in matrices)
    entrants = {name: entry for name, entry in contenders.DENSE.items() if name in names}
    blocks = {
        name: [[make(matrix) for matrix in matrices] for _ in range(math.ceil(COLD_BYTES * 8 / bits / size))]
        for name, (bits, make) in entrants.items()
    }
    for rows in all_rows:
        x, graphs = random(rows, widths[0]) * widths[0] ** 0.5, {}
        expected = chain([lambda x, matrix=matrix: x @ matrix.T for matrix in matrices], widths, x).float()
        for name, (bits, _) in entrants.items():
            own_x = contenders.input_for(blocks[name][0][0], x)
            check(name, bits, chain(blocks[name][-1], widths, own_x), expected)
            # One long chain, as in a model; a short one is gone through several times.
            copies = blocks[name] * (math.ceil(16 / len(blocks[name])) if rows <= 100 and size < 5e8 else 1)
            layers = [layer for block in copies for layer in block]
            graph, _ = capture([lambda layers=layers, x=own_x: chain(layers, widths * (len(layers) // 4), x)])
            graphs[name] = graph, len(copies)
        yield rows, race(graphs), size


def experts(model, names, all_rows):
    count, top_k, hidden, inner = shapes.EXPERTS[model]
    stacks, size = (random(count, 2 * inner, hidden), random(count, hidden, inner)), 3 * inner * hidden
    entrants = {name: entry for name, entry in contenders.EXPERTS.items() if name in names}
    layers = {
        name: [make(*stacks) for _ in range(math.ceil(COLD_BYTES * 8 / bits / size / count))]
        for name, (bits, make) in entrants.items()
    }
    for rows in all_rows:
        x, shares, graphs = random(rows, hidden) * hidden**0.5, random(rows, top_k).softmax(1), {}
        # Successive calls deal the experts out anew, so that few tokens do not meet the same ones again in L2.
        turns = max(3, count // (rows * top_k))
        first, deal = torch.rand(rows, count, device="cuda").topk(top_k).indices, torch.randperm(count, device="cuda")
        used, first = first.unique(return_inverse=True)
        picks = [deal[(first + turn * len(used)) % count] for turn in range(turns)]
        expected = torch.zeros(rows, hidden, device="cuda")
        for expert in picks[0].unique().tolist():
            tokens, slots = (picks[0] == expert).nonzero(as_tuple=True)
            out = contenders.gate(x[tokens] @ stacks[0][expert].T) @ stacks[1][expert].T
            expected[tokens] += out * shares[tokens, slots, None]
        prepared = {name: [each(x, ids, shares) for ids in picks for each in layers[name]] for name in entrants}
        for name, (bits, _) in entrants.items():
            check(name, bits, prepared[name][0][1](), expected)
            graphs[name] = capture([timed for timed, _ in prepared[name]])
        yield rows, race(graphs), size * len(used)


def host_times(names):
    """Microseconds of host time for an eager `nn.Linear` call of one row."""
    matrix, x = random(4096, 4096), random(1, 4096)
    layers = {name: make(matrix) for name, (_, make) in contenders.DENSE.items() if name in names}
    times = {name: [] for name in layers}
    for _ in range(7):
        for name, layer in layers.items():
            own_x = contenders.input_for(layer, x)
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(100):
                layer(own_x)
            times[name].append((time.perf_counter() - start) * 1e4)
    return {name: round(statistics.median(each), 1) for name, each in times.items()}


def first_use():
    """Seconds for a new process to quantize a Llama-3-8B block and run it on a prompt and on one row."""
    matrices = [random(*shape) for shape in shapes.DENSE["llama-3-8b"].values()]
    torch.cuda.synchronize()
    start = time.perf_counter()
    layers = [contenders.ours("int4wo-128")(matrix) for matrix in matrices]
    for rows in 128, 1:
        chain(layers, [matrix.shape[1] for matrix in matrices], random(rows, 4096))
    torch.cuda.synchronize()
    return round(time.perf_counter() - start, 2)


def first_use_times():
    command = [sys.executable, "-c", "from benchmarks.kernels import first_use; print(first_use())"]
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "AOQUANT_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}  # NVRTC has a cache too
        return {state: float(subprocess.check_output(command, env=env).split()[-1]) for state in ("empty", "filled")}


def installed(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def main():
    models, everyone = [*shapes.DENSE, *shapes.EXPERTS], list(contenders.DENSE | contenders.EXPERTS)
    usual = [name for name in everyone if name not in vllm_peers.DENSE]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=models, default=models)
    parser.add_argument("--rows", nargs="+", type=int, default=shapes.ROWS)
    parser.add_argument(
        "--contenders", nargs="+", choices=everyone, default=usual, help="the default leaves out vLLM's"
    )
    parser.add_argument("--matmuls-only", action="store_true", help="leave out host time and first use")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "kernels.json")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU; benchmarks/cpu.py is the one for CPUs")
    if not installed("humming-kernels") and any(name.startswith("humming") for name in args.contenders):
        raise SystemExit("Humming is missing: pip install humming-kernels, or name others with --contenders")
    if vllm_peers.DENSE.keys() & args.contenders and not vllm_peers.library():
        raise SystemExit("vLLM is missing: pip install --no-deps vllm==0.26.0, which is built for torch 2.11")

    torch.manual_seed(0)
    versions = {package: installed(package) for package in ("torch", "torchao", "humming-kernels")}
    results = {"gpu": torch.cuda.get_device_name(), "versions": versions, "microseconds": {}, "weights_read": {}}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        for model in args.models:
            for rows, times, weights in (dense if model in shapes.DENSE else experts)(
                model, args.contenders, args.rows
            ):
                results["microseconds"].setdefault(model, {})[rows] = times
                results["weights_read"].setdefault(model, {})[rows] = weights
                print(model, rows, *(f"{name}={us}" for name, us in times.items()), flush=True)
                torch.cuda.empty_cache()  # a deleted graph keeps its memory, and a capture cannot reclaim it
            args.output.write_text(json.dumps(results, indent=1) + "\n")
        if not args.matmuls_only:
            results["host_microseconds"], results["first_use_seconds"] = host_times(args.contenders), first_use_times()
            print("host", results["host_microseconds"], "first use", results["first_use_seconds"])
    args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
