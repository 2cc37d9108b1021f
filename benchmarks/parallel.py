"""One rank's slice of a model, timed alone on one device, and the tokens/s that this projects for all the ranks.

    python -m benchmarks.parallel [--output out.json] [--tp-size 2 4 8] [--all-reduce-us 10]

No second device takes part: the process group is torch's fake one, whose collectives do nothing, and the time of an
all-reduce is assumed. Models of a few blocks are timed, and the line through their times is extended to the real depth.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

import aoquant
from aoquant.checkpoint.load.dummy import random_model
from aoquant.engine import timing
from aoquant.models import shapes

TINY = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "vocab_size": 256}


def seconds_per_token(decoder, device, tokens):
    """The difference between a long answer and a short one, which leaves out the prompt and the call's set-up."""

    def answer(count):
        start = timing.clock(device)
        decoder.generate([[1]], max_new_tokens=count, min_new_tokens=count, do_sample=False)
        return timing.clock(device) - start

    answer(2)  # compiles and captures
    return statistics.median((answer(2 + tokens) - answer(2)) / tokens for _ in range(3))


def time_slice(settings, size, args):
    """Rank 0 has the largest slice and the biases. One model is built, and loses blocks between timings."""
    shallow, deep = sorted(args.blocks)
    config = transformers.AutoConfig.for_model(**settings | {"num_hidden_layers": deep}, dtype=torch.bfloat16)
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        model, runs = random_model(config, args.torchao_config, args.device, ep_size=1), []
        for blocks in (deep, shallow):
            del model.model.layers[blocks:]
            model.config.num_hidden_layers = blocks
            decoder, report = aoquant.Decoder(model, 256, compile=False), aoquant.report(model)
            run = {"blocks": blocks, "seconds": seconds_per_token(decoder, args.device, args.tokens)}
            run |= {"bytes": report.bytes_after, "path": decoder.path, "reason": decoder.reason}
            runs.append(run | {"kernels": sorted({weight.kernel for weight in report.weights if weight.kernel})})
    finally:
        dist.destroy_process_group()
    return runs


def project(runs, depth, all_reduce):
    deep, shallow = runs

    def extended(key):
        return deep[key] + (deep[key] - shallow[key]) / (deep["blocks"] - shallow["blocks"]) * (depth - deep["blocks"])

    alone, waits = extended("seconds"), 2 * depth * all_reduce
    return {"weight_bytes": round(extended("bytes")), "slice_seconds": alone, "tokens_per_second": 1 / (alone + waits)}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="llama-3-70b", choices=[name for name in shapes.SHAPES if name.startswith("llama")])
    add("--torchao-config", default="int4wo-128")
    add("--tp-size", type=int, nargs="+", default=[2, 4, 8])
    add("--blocks", type=int, nargs=2, default=[2, 6], help="the two depths that are timed")
    add("--tokens", type=int, default=64, help="in each timed answer, at most 250")
    add("--all-reduce-us", type=float, default=10, help="the assumed time of one all-reduce, in microseconds")
    add("--device", type=torch.device, default="cuda")
    add("--tiny", action="store_true", help="shrink the widths, to try the benchmark itself")
    add("--output", type=Path, help="a JSON file for the results, rewritten after each size")
    args = parser.parse_args(arguments)
    if not 0 < min(args.blocks) < max(args.blocks) or not 0 < args.tokens <= 250:
        parser.error("--blocks takes two different depths, and --tokens is from 1 to 250")

    settings = shapes.SHAPES[args.model] | (TINY if args.tiny else {})
    depth, name = settings["num_hidden_layers"], args.model + " with tiny widths" * args.tiny
    method = (
        f"One rank's slice at batch 1, with a one-token prompt and {args.tokens} new tokens, timed with "
        f"{min(args.blocks)} and {max(args.blocks)} blocks and extrapolated to {depth}. No all-reduce ran: each of a "
        f"token's {2 * depth} is assumed to take {args.all_reduce_us:g} microseconds."
    )
    results = {"hardware": timing.device_name(args.device), "torch": torch.__version__, "model": name}
    results |= {
        "torchao_config": args.torchao_config,
        "all_reduce_us": args.all_reduce_us,
        "method": method,
        "rows": [],
    }
    print(f"{name} at {args.torchao_config}, with random weights, on {results['hardware']}. {method}")
    for size in args.tp_size:
        start, runs = time.perf_counter(), time_slice(settings, size, args)
        row = {"tp_size": size, **project(runs, depth, args.all_reduce_us / 1e6), "runs": runs}
        results["rows"].append(row | {"wall_seconds": time.perf_counter() - start})
        print(
            f"{size} ranks: {row['weight_bytes'] / 1e9:.2f} GB and {row['slice_seconds'] * 1e3:.2f} ms a token each, "
            f"projected {row['tokens_per_second']:.1f} tokens/s ({' and '.join({run['path'] for run in runs})} step)",
            flush=True,
        )
        if args.output:
            args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
