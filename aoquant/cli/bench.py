"""`aoquant bench`: the latency of one static batch, with the flags and lines of SGLang's `bench_latency`."""

from __future__ import annotations

import argparse
import contextlib
import gc
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from aoquant.cli import options, ranks
from aoquant.cli.options import number
from aoquant.core.budget import parse_budget
from aoquant.models import shapes

if TYPE_CHECKING:
    from aoquant.engine.timing import Timing

Row = dict[str, Any]
_WARM_UP_TOKENS, _STEPS_SHOWN = 32, 5
# SGLang's flags that have no counterpart, and what to do instead.
_ABSENT = {
    ("--correctness-test", "--correct", "--cut-len"): "aoquant generate shows what a model writes",
    ("--prompt-filename",): "the prompts are random tokens",
    ("--profile",): "run aoquant.Decoder under torch.profiler",
}


class _Absent(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        parser.error(f"{flag} is not supported: {self.const}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, several=True)
    options.add_compile_argument(parser)
    options.add_kv_cache_argument(parser)
    parser.add_argument(
        "--load-format",
        choices=["auto", "dummy"],
        default="auto",
        help=f"dummy uses random weights, and needs no download for {', '.join(shapes.SHAPES)} or their hub names",
    )
    ranks.add_arguments(parser)
    for flags, instead in _ABSENT.items():
        parser.add_argument(*flags, action=_Absent, nargs="*", const=instead, help=argparse.SUPPRESS)

    group = parser.add_argument_group("batch", "Every combination of the values is timed.")
    size = partial(group.add_argument, type=number(int, 1), nargs="+", metavar="N")
    size("--batch-size", "--batch", default=[1], help="prompts in the batch (default: 1)")
    size("--input-len", "--input", default=[1024], help="tokens in each prompt (default: 1024)")
    size("--output-len", "--output", default=[16], help="new tokens for each (default: 16)")

    add = parser.add_argument_group("results").add_argument
    add("--json", action="store_true", help="print the results as JSON, and the usual lines on stderr")
    add("--result-filename", metavar="FILE", help="append a line of JSON for each result")
    add("--run-name", default="default", metavar="NAME", help="a label for the JSON")
    add("--log-decode-step", type=number(int, 0), default=0, metavar="N", help="also print every Nth decode step")
    add("--memory-bandwidth", type=number(float, 0.001), metavar="GB/S", help="the device's (known for NVIDIA GPUs)")


def run(args: argparse.Namespace) -> None:
    if args.load_format == "dummy" and args.quantization:
        raise ValueError("-q names a checkpoint's format, and --load-format dummy reads none. Use --torchao-config.")
    if args.load_format == "dummy" and any(map(parse_budget, args.torchao_config or [])):
        raise ValueError("a budget is spent by measuring real weights, and --load-format dummy has none.")
    ranks.run(_sweep, args)


def _sweep(args: argparse.Namespace) -> None:
    rows, name = [], None if args.rank else args.result_filename
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(name, "a", encoding="utf-8")) if name else None
        if args.json:
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        build = _builder(args)
        for string in dict.fromkeys(args.torchao_config or [None]):
            for row in _measure(build(string), string, args):
                rows.append(row)
                if file:
                    print(json.dumps(row), file=file, flush=True)
            gc.collect()  # one model's memory must be free before the next is built
        if len(rows) > 1:
            print("", *_table(rows), sep="\n")
    if args.json:
        print(json.dumps(rows, indent=2))


def _builder(args: argparse.Namespace) -> Callable[[str | None], Any]:
    """A function from a config string to the model, once what the config alone can tell has been checked."""
    settings, dummy = options.load_options(args), args.load_format == "dummy"

    import torch

    from aoquant.checkpoint.load.dummy import find_config, random_model
    from aoquant.checkpoint.load.loader import load
    from aoquant.models.running import context_limit

    config = find_config(args.model, dummy=dummy, revision=args.revision, trust_remote_code=args.trust_remote_code)
    if _length(args) > (limit := context_limit(config) or _length(args)):
        raise ValueError(f"--input-len and --output-len make {_length(args)} tokens, and the model holds {limit}.")

    def build(string: str | None) -> Any:
        if not dummy:
            settings["torchao_config"] = string
            return load(args.model, **settings)
        device = torch.device("cuda" if settings["device_map"] == "auto" else settings["device_map"])
        dtype = None if settings["dtype"] == "auto" else settings["dtype"]
        more = {"kernel": settings["kernel"], "ep_size": args.ep_size if args.tp_size > 1 else None}
        return random_model(config, string, device, dtype, trust_remote_code=args.trust_remote_code, **more)

    return build


def _length(args: argparse.Namespace) -> int:
    return max(args.input_len) + max(args.output_len)


def _measure(model: Any, string: str | None, args: argparse.Namespace) -> Iterator[Row]:
    from aoquant.engine import timing
    from aoquant.engine.causal import check_model
    from aoquant.engine.engine import Engine
    from aoquant.quantize.report import report

    check_model(model)
    options.show_model(model, args)
    most, fp8_kv = max(args.batch_size), args.kv_cache_dtype != "auto"
    engine = Engine(model, _length(args), args.enable_torch_compile, max_num_seqs=most, fp8_kv=fp8_kv)
    device = model.device
    bandwidth = args.memory_bandwidth * 1e9 if args.memory_bandwidth else timing.memory_bandwidth(device)
    about: Row = {"run_name": args.run_name, "model": args.model, "torchao_config": string or "none"}
    about |= {"device": timing.device_name(device), "weight_bytes": report(model).bytes_after}
    about |= {"tp_size": args.tp_size, "ep_size": args.ep_size, "kv_cache_dtype": args.kv_cache_dtype}
    points = list(itertools.product(*map(dict.fromkeys, (args.batch_size, args.input_len, args.output_len))))

    batch_size, input_len, output_len = points[0]
    print(f"max_total_num_tokens={max(args.batch_size) * _length(args)}\nWarmup ...", flush=True)
    _print_timing(timing.time_batch(engine, batch_size, input_len, min(output_len, _WARM_UP_TOKENS)), 0)
    print("Benchmark ...", flush=True)
    for batch_size, input_len, output_len in points:
        # A new shape has kernels to build and graphs to capture, which is no part of its latency.
        warm_up_len = min(2, output_len) if engine.runner.path in ("plain", "paged") else output_len
        timing.time_batch(engine, batch_size, input_len, warm_up_len)
        timing.reset_peak_memory(device)
        found = timing.time_batch(engine, batch_size, input_len, output_len)
        row: Row = about | found.to_dict() | {"path": engine.runner.path, "reason": engine.reason}
        row |= {"peak_memory_bytes": timing.peak_memory(device)}
        row["bytes_per_step"] = timing.bytes_per_step(model, batch_size)
        length = input_len + output_len // 2  # at the median step
        row["cache_bytes_per_step"] = timing.cache_bytes_per_step(model, batch_size, length, fp8_kv)
        rate = row["bytes_per_step"] / row["median_decode_latency"] if found.steps else None
        row |= {"bytes_per_second": rate, "bandwidth_share": rate / bandwidth if rate and bandwidth else None}
        _print_timing(found, args.log_decode_step)
        _print_memory(row)
        yield row


def _print_timing(timing: Timing, every: int) -> None:
    row, batch = timing.to_dict(), timing.batch_size
    print(f"Prefill. latency: {timing.prefill:6.5f} s, throughput: {row['prefill_throughput']:9.2f} token/s")
    for index, seconds in enumerate(timing.steps):
        if index < _STEPS_SHOWN or (every and index % every == 0):
            speed = f"latency: {seconds:6.5f} s, throughput: {batch / seconds:9.2f} token/s"
            print(f"Decode {index}. Batch size: {batch}, {speed}")
    if timing.steps:
        latency, throughput = row["median_decode_latency"], row["median_decode_throughput"]
        print(f"Decode.  median latency: {latency:6.5f} s, median throughput: {throughput:9.2f} token/s")
    print(f"Total. latency: {row['total_latency']:6.3f} s, throughput: {row['overall_throughput']:9.2f} token/s")


def _print_memory(row: Row) -> None:
    print(f"Memory. weights: {_gigabytes(row['weight_bytes'])} GB, peak: {_gigabytes(row['peak_memory_bytes'])} GB")
    if rate := row["bytes_per_second"]:
        share = row["bandwidth_share"]
        share = f"{share:.1%} of the memory bandwidth" if share else "--memory-bandwidth gives its share"
        cache = row["cache_bytes_per_step"]
        more = "" if cache is None else f"; the cache adds {_gigabytes(cache)} GB"
        print(f"Bandwidth. a step reads {_gigabytes(row['bytes_per_step'])} GB: {rate / 1e9:.1f} GB/s, {share}{more}")
    print(f"Path. {row['path']} on {row['device']}, because {row['reason']}", flush=True)


def _gigabytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 1e9:.3f}"


def _table(rows: list[Row]) -> list[str]:
    """The summary table. Its speedup compares decode throughput with the first config's, at the same sizes."""
    sizes, speed = ("batch_size", "input_len", "output_len"), "median_decode_throughput"
    lines = [["config", "batch", "input", "output", "prefill token/s", "decode token/s", "speedup"]]
    lines[0] += ["weights GB", "peak GB", "bandwidth"]
    for row in rows:
        first = next(other for other in rows if all(other[size] == row[size] for size in sizes))
        share, rate = row["bandwidth_share"], row["bytes_per_second"]
        cells = [row["torchao_config"], *(str(row[size]) for size in sizes), f"{row['prefill_throughput']:.1f}"]
        cells += [f"{row[speed]:.1f}", f"{row[speed] / first[speed]:.2f}x"] if rate else ["-", "-"]
        cells += [_gigabytes(row["weight_bytes"]), _gigabytes(row["peak_memory_bytes"])]
        lines.append([*cells, f"{share:.1%}" if share else f"{rate / 1e9:.1f} GB/s" if rate else "-"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines]
