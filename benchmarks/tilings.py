"""Time every tiling that marlin's plan chooses among, beside the plan's estimate, to check or refit it on a card.

python -m benchmarks.tilings [--model llama-3-8b] [--scheme int4wo-128] [--rows 16 64 ...]
"""

import argparse
import math

from aoquant.kernels.cuda.gemm import cost_model, plan
from aoquant.kernels.cuda.gemm.matmul import Matmul
from aoquant.kernels.cuda.gemm.packing import Layout
from aoquant.kernels.cuda.gemm.problem import Problem
from aoquant.kernels.cuda.runtime import Gpu
from benchmarks import contenders, shapes
from benchmarks.kernels import COLD_BYTES, capture, race, random


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=shapes.DENSE, default="llama-3-8b")
    parser.add_argument("--scheme", default="int4wo-128")
    parser.add_argument("--rows", nargs="+", type=int, default=[16, 64, 256, 2048])
    args = parser.parse_args()
    for name, (n, k) in shapes.DENSE[args.model].items():
        weight = contenders.ours(args.scheme)(random(n, k)).weight
        copies = [weight.clone().packed for _ in range(math.ceil(COLD_BYTES / weight.packed_bytes))]
        for rows in args.rows:
            problem, x, graphs = Problem(Layout.of(weight.spec), Gpu.of(0), True, rows), random(rows, k), {}
            chosen = plan.choose(problem)
            others = plan.dense_tilings(problem, getattr(chosen, "quantized", False))
            for tiling in {chosen, *(plan.spread_tilings(problem) if getattr(chosen, "spread", False) else others)}:
                multiply = Matmul(problem, tiling, 0, (rows, n))
                graphs[tiling] = capture([lambda m=multiply, x=x, p=packed: m(x, p, None) for packed in copies])
            for tiling, measured in sorted(race(graphs).items(), key=lambda item: item[1]):
                modelled = isinstance(tiling, plan.Gemm) and not tiling.spread
                estimate = f"{cost_model.gemm_us(problem, tiling):.1f}" if modelled else "-"
                print(name, rows, f"{measured} us, estimated {estimate}:", tiling, "<- chosen" * (tiling == chosen))


if __name__ == "__main__":
    main()
