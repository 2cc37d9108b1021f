"""What one rank reads and holds after `load(tp_size=)` on the CPU, and its peak memory while loading (Linux).

    python -m benchmarks.parallel_loading [--tp-size 4] [--width 2048] [--layers 8]

Loading needs nothing from the other ranks, so rank 0, which has the largest slices, runs alone in torch's fake process
group. The limit is 1.1 times its share of the split layers, plus what every rank holds whole.
"""

import argparse
import json
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

import aoquant
from aoquant.checkpoint.convert import convert
from aoquant.engine.timing import device_name
from benchmarks.loading import SCHEME, measure, write_float_model


@contextmanager
def first_of(size):
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def load(folder, size):
    before = bytes_read()
    with first_of(size):
        options = {"torchao_config": SCHEME, "device_map": "cpu", "tp_size": size}
        model, seconds, peak, _ = measure(lambda: aoquant.load(folder, **options), False)
    read, report = bytes_read() - before, aoquant.report(model)
    split = sum(weight.bytes_after for weight in report.weights if weight.scheme)
    return {"tp_size": size, "read": read, "split": split, "whole": report.bytes_after - split, "peak": peak, **seconds}


def run(width, layers, sizes):
    with tempfile.TemporaryDirectory() as root:
        folders = {"bfloat16": Path(root, "float"), "AWQ": Path(root, "awq")}
        write_float_model(folders["bfloat16"], width, layers, 0)
        convert(folders["bfloat16"], folders["AWQ"], torchao_config=SCHEME, format="awq", device="cpu")
        for name, folder in folders.items():
            rows = [{"checkpoint": name, **load(folder, size)} for size in (1, *sizes)]
            yield from (row | {"limit": round(1.1 * rows[0]["split"] / row["tp_size"] + row["whole"])} for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tp-size", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--width", type=int, default=2048, help="the hidden size, a multiple of 256")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    list(run(512, 1, [2]))  # imports are no part of the peak
    rows, hardware = list(run(args.width, args.layers, args.tp_size)), device_name(torch.device("cpu"))
    print(f"{hardware}, {SCHEME}, width {args.width}, {args.layers} layers; sizes in MB")
    sizes = ("read", "split", "whole", "peak", "limit")
    print(f"{'checkpoint':10}{'ranks':>6}{''.join(f'{key:>8}' for key in sizes)}{'CPU time':>9}")
    for row in rows:
        cells = "".join(f"{row[key] / 1e6:8.1f}" for key in sizes)
        verdict = "  over the limit" * (row["tp_size"] > 1 and row["peak"] > row["limit"])
        print(f"{row['checkpoint']:10}{row['tp_size']:6}{cells}{row['cpu_seconds']:9.2f}{verdict}")
    if args.output:
        settings = {"hardware": hardware, "width": args.width, "layers": args.layers}
        args.output.write_text(json.dumps(settings | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
