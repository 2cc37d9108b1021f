"""Time aoquant's linear layers beside float ones and stock torchao's, on the CPU, with random weights.

    python -m benchmarks.cpu [--rows 1 16 ...] [--dtypes fp32 bf16 fp16] [--threads N] [--output FILE]

Each figure is the median time of the four matmuls of a decoder block, called eagerly. The caches are emptied before
each pass, the contenders take turns, and each one's output is checked against the float weights'. With one thread
the clock is the process's CPU time, which other processes disturb less.
"""

import argparse
import copy
import json
import platform
import statistics
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

from aoquant import apply_quant
from benchmarks import shapes

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# torchao's main int4 config does not run on a CPU. Its prototype does, on the same aten matmul as ours.
STOCK = {
    "int4wo-128": lambda: PrototypeInt4WeightOnlyConfig(group_size=128),
    "int8wo": ao.Int8WeightOnlyConfig,
    "fp8wo": ao.Float8WeightOnlyConfig,
    "int8dq": ao.Int8DynamicActivationInt8WeightConfig,
    "fp8dq": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
}
ALLOWED_ERROR = {"float": 0.01, "int4wo-128": 0.12, "int8wo": 0.02, "fp8wo": 0.04, "int8dq": 0.02, "fp8dq": 0.05}
SECONDS_A_POINT = 0.5  # a contender stops taking turns after this long, or after MOST_PASSES
MOST_PASSES = 15


def build(block, dtypes):
    """The layers of each contender, by `(dtype, scheme, library)`, and why stock torchao could not give some."""
    layers, refused = {}, {}
    for name in dtypes:
        layers[name, "float", "torch"] = floats = copy.deepcopy(block).to(DTYPES[name])
        for scheme, config in STOCK.items():
            layers[name, scheme, "aoquant"] = apply_quant(copy.deepcopy(floats), scheme)
            stock = copy.deepcopy(floats)
            try:
                ao.quantize_(stock, config())
                for layer in stock:
                    if type(layer.weight) is torch.nn.Parameter:
                        raise RuntimeError("it left a layer in float")
                    layer(torch.ones(1, layer.in_features, dtype=DTYPES[name]))
            except (AssertionError, RuntimeError) as error:
                refused[f"{scheme} on {name}"] = str(error).splitlines()[0]
            else:
                layers[name, scheme, "torchao"] = stock
    return layers, refused


def measure(block, layers, rows, evict):
    """Each contender's median milliseconds."""
    inputs = [torch.randn(rows, layer.in_features) for layer in block]
    expected = [layer(x) for layer, x in zip(block, inputs, strict=True)]
    times = {key: [] for key in layers}
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    for _ in range(MOST_PASSES):
        for key, own in layers.items():
            if sum(times[key]) > SECONDS_A_POINT:
                continue
            xs = [x.to(DTYPES[key[0]]) for x in inputs]
            evict.sum()
            start = clock()
            outputs = [layer(x) for layer, x in zip(own, xs, strict=True)]
            times[key].append(clock() - start)
            for out, right in zip(outputs, expected, strict=True):
                if not (error := (out - right).norm() / right.norm()) < ALLOWED_ERROR[key[1]]:
                    raise SystemExit(f"{' '.join(key)} is wrong at {rows} rows: its relative error is {error:.3f}")
    return {key: 1e3 * statistics.median(seconds) for key, seconds in times.items()}


def table(results):
    """Markdown, with stock torchao's time in brackets after ours."""
    lines = [["model", "scheme", *(f"{rows} row{'s' * (rows != 1)}" for rows in results)]]
    lines.append(["---"] * 2 + ["--:"] * len(results))
    for dtype, scheme, library in next(iter(results.values())):
        if library != "torchao":
            cells = [
                f"{times[dtype, scheme, library]:.1f}"
                + (f" ({times[stock]:.1f})" if (stock := (dtype, scheme, "torchao")) in times else "")
                for times in results.values()
            ]
            lines.append([dtype, scheme, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def processor():
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.processor() or platform.machine()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=shapes.DENSE, default="qwen2.5-0.5b")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    parser.add_argument("--dtypes", choices=DTYPES, nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--evict-mb", type=int, default=128, help="read before each pass; over twice the last cache")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "cpu.json")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    block = torch.nn.ModuleList(torch.nn.Linear(k, n, bias=False) for n, k in shapes.DENSE[args.model].values())
    layers, refused = build(block, args.dtypes)
    evict = torch.ones(args.evict_mb << 18)
    results = {}
    for rows in args.rows:
        print(f"timing {rows} rows", file=sys.stderr)
        results[rows] = measure(block, layers, rows, evict)

    setting = {
        "processor": processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": args.threads,
        "model": args.model,
        "torch": version("torch"),
        "torchao": version("torchao"),
    }
    points = [
        {"rows": rows, "dtype": dtype, "scheme": scheme, "library": library, "ms": round(ms, 3)}
        for rows, times in results.items()
        for (dtype, scheme, library), ms in times.items()
    ]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(setting | {"torchao_refused": refused, "points": points}, indent=1) + "\n")
    print(", ".join(f"{name}: {value}" for name, value in setting.items()), table(results), sep="\n\n")
    for what, reason in refused.items():
        print(f"\nStock torchao does not run {what}: {reason}")


if __name__ == "__main__":
    main()
