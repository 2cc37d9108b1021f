"""Time `model.generate` on today's models, with random weights at their true shapes.

    python -m benchmarks.models [--shape NAME ...] [--parts PART ...] [--cold] [--together N] [--output FILE]

Each model has a process of its own, and with --cold an empty kernel cache. Decoding is timed as in
`benchmarks.generate`, greedily, so it leaves the prompt out. A prompt's time is that of a whole call for one token.
"""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import aoquant
from aoquant.checkpoint.load.dummy import find_config, random_model
from aoquant.engine import timing
from aoquant.engine.fused.screened_head import SWITCH
from aoquant.kernels.cuda.gemm.matmul import Matmul
from aoquant.models.generate_state import ENGINES, record_fast_generate
from aoquant.models.shapes import SHAPES
from benchmarks.generate import LONG, PROMPT, SHORT, rates, seconds

TODAYS = ["qwen3.5-9b", "qwen3.6-35b-a3b", "qwen3.8-27b", "gemma-4-26b-a4b", "gemma-4-31b", "gpt-oss-20b"]
TODAYS += ["glm-4.7-flash"]
LONG_PROMPT, LONG_CONTEXT = 2048, 8192
SPAWN = multiprocessing.get_context("spawn")


def build(shape, string):
    model = random_model(find_config(shape, dummy=True), string, torch.device("cuda", 0))
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    if string:
        record_fast_generate(model, True)  # as apply_quant does
    return model


def batch_1(model):
    """With the bf16 head alone, so that the share of the bandwidth counts bytes that are read."""
    with mock.patch.dict(os.environ, {SWITCH: "0"}):
        rate = rates(model.generate, 1, repeats=1)
    share = rate["decoding"] * timing.bytes_per_step(model, 1) / timing.memory_bandwidth(model.device)
    return rate | {"of bandwidth": round(share, 3)}


class Matmuls(TorchDispatchMode):
    """Records the quantized matmuls, and the float ones: the head's, the routers' and the like."""

    def __init__(self):
        super().__init__()
        self.calls, self._call, self._inside = [], Matmul.__call__, False

    def quantized(self, *arguments):
        self.calls.append(partial(self._call, *arguments))
        with mock.patch.object(self, "_inside", True):
            return self._call(*arguments)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "addmm", "bmm") and not self._inside:
            self.calls.append(partial(op, *args, **(kwargs or {})))
        return op(*args, **(kwargs or {}))


def prompt(model):
    """The call beside its own matmuls, with their epilogues, replayed from a graph with nothing between."""
    no_graphs = mock.patch.object(ENGINES[model].engine.runner, "_graphs", {})
    with Matmuls() as matmuls, no_graphs, mock.patch.object(Matmul, "__call__", lambda *all: matmuls.quantized(*all)):
        seconds(model.generate, 1, LONG_PROMPT, 1)
    whole = statistics.median(seconds(model.generate, 1, LONG_PROMPT, 1) for _ in range(5))
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in matmuls.calls:
            call()
    times = []
    for _ in range(3):
        start = timing.clock(model.device)
        graph.replay()
        times.append(timing.clock(model.device) - start)
    alone = statistics.median(times)
    return {"ms": round(1e3 * whole, 1), "matmuls alone, ms": round(1e3 * alone, 1), "share": round(alone / whole, 3)}


def profile(model, batch=1, length=PROMPT, count=40):
    """Microseconds a step and a launch, for each kernel. A launch is charged from the end of the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(model.generate, batch, length, count)
    events = [each for each in profiler.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda each: each.time_range.end)
    names = [each.name.removeprefix("aoquant_").removeprefix("void ")[:44] for each in events]
    samples = [index for index, name in enumerate(names) if name == "sample"]
    first, steps = (samples[count // 2 - 1], count // 2) if count > 1 else (0, 1)
    spent = defaultdict(list)
    for index in range(first + 1, samples[-1] + 1):
        # The launches before a matmul tell which one it is.
        run = next(back for back in range(index + 1) if names[index - back] != names[index] or back == index)
        role = f"{names[index]} {run} after {names[index - run]}" if names[index].startswith("gem") else names[index]
        spent[role].append(events[index].time_range.end - events[index - 1].time_range.end)
    return {role: [round(sum(times) / steps), round(statistics.mean(times), 1)] for role, times in spent.items()}


def long_context(model, kv_cache_dtype, length=32_000):
    """Through `Decoder`, by the times at which its streamer gets the tokens. The model's own limit is raised."""
    model.config.max_position_embeddings = 32_768
    decoder, ids = aoquant.Decoder(model, 32_768, kv_cache_dtype=kv_cache_dtype), torch.randint(1, 100, (1, length))
    marks, streamer = [], SimpleNamespace(end=lambda: None)
    streamer.put = lambda tokens: marks.append(time.perf_counter())
    decoder.generate(ids, max_new_tokens=LONG, streamer=streamer)
    return {
        "decoding": round((LONG - SHORT) / (marks[LONG] - marks[SHORT]), 1),
        "first token, s": round(marks[1] - marks[0], 2),
    }


PARTS = {
    "batch-1": batch_1,
    "int8-head": lambda model: rates(model.generate, 1, repeats=1),
    "batch-16": lambda model: rates(model.generate, 16, repeats=1),
    "context-8192": lambda model: rates(model.generate, 1, LONG_CONTEXT, repeats=1),
    "prompt-2048": prompt,
    "32000-fp8": lambda model: long_context(model, "fp8"),
    "32000": lambda model: long_context(model, "auto"),
    "profile": profile,
    "profile-batch-16": lambda model: profile(model, 16),
    "profile-prompt": lambda model: profile(model, 1, LONG_PROMPT, 1),
}


def measure(shape, args, ready, turn):
    """Models are built side by side, and then timed in turn. One part's failure is kept as its result."""
    with tempfile.TemporaryDirectory() as empty:
        try:
            model = build(shape, args.torchao_config)
            if args.cold:
                os.environ["AOQUANT_CACHE"] = empty
            else:
                seconds(model.generate, 1, PROMPT, 2)
        finally:
            free_memory()
            ready.wait()
        with turn:
            found = {"gpu": torch.cuda.get_device_name()}
            if args.cold:
                found["cold start, s"] = round(seconds(model.generate, 1, PROMPT, 1), 2)
            found["path"] = aoquant.report(model).generate_path
            if found["path"] != "fused":
                return found | {"reason": aoquant.report(model).generate_reason}
            for part in (part for part in args.parts if part in PARTS):
                try:
                    found[part] = PARTS[part](model)
                except Exception:
                    found[part] = traceback.format_exc(-3)
                free_memory()
            del model
            free_memory()
    return found


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def measure_bf16(shape, turn):
    """Attention may prepare a kernel for each new length, so the figure that is published is of a second call."""
    with turn:
        model = build(shape, None)
        seconds(model.generate, 1, PROMPT, 2)
        short, first, again = (seconds(model.generate, 1, PROMPT, count) for count in (2, 18, 18))
        del model
        free_memory()
    found = {"decoding": round(16 / (again - short), 1), "at new lengths": round(16 / (first - short), 1)}
    return {"transformers bf16": found}


def in_new_processes(function, shapes, *arguments):
    with ProcessPoolExecutor(len(shapes), SPAWN) as pool:
        futures = {pool.submit(function, shape, *arguments): shape for shape in shapes}
        for future in as_completed(futures):
            error = future.exception()
            yield futures[future], {"error": "".join(traceback.format_exception(error))} if error else future.result()


def measure_all(args):
    with SPAWN.Manager() as manager:
        for first in range(0, len(args.shape) * (args.parts != ["bf16"]), args.together):
            shapes = args.shape[first : first + args.together]
            yield from in_new_processes(measure, shapes, args, manager.Barrier(len(shapes)), manager.Lock())
        if "bf16" in args.parts:
            yield from in_new_processes(measure_bf16, args.shape, manager.Lock())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = [*(part for part in PARTS if not part.startswith(("profile", "32000"))), "bf16"]
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=TODAYS)
    parser.add_argument("--parts", choices=[*PARTS, "bf16"], nargs="+", default=usual)
    parser.add_argument("--torchao-config", default="int4wo-128")
    parser.add_argument("--cold", action="store_true", help="start each model with an empty kernel cache")
    parser.add_argument("--together", type=int, default=1, help="how many models to hold in memory at once")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "models.json")
    args = parser.parse_args()
    if args.cold:
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache too
    results = {"torch": torch.__version__, "transformers": transformers.__version__, "scheme": args.torchao_config}
    results["models"] = defaultdict(dict)
    for shape, found in measure_all(args):
        results["models"][shape] |= found
        print(shape, *(f"{name}: {figure}" for name, figure in found.items()), sep="\n  ", flush=True)
        args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
