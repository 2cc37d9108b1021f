"""What measuring is worth: `auto` against plans of the same size that do not measure.

python -m benchmarks.allocation --model NAME --text test.txt [--windows 16]

Sizes are those of the bfloat16 model on the CPU's kernels, since in float32 a float table would hand `auto` twice the
bytes. Scores are in float32 on the rounded weights, so that no kernel plays a part.
"""

import argparse
import copy
import math
import statistics
import time
from collections import Counter

import aoquant
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import parse
from aoquant.models import running
from aoquant.quantize.calibration import allocation
from benchmarks.quality import remembering, windows

UNIFORM = "int4wo-32"


def quantized(model, config):
    return aoquant.apply_quant(copy.deepcopy(model), config)


def weight_error(site, scheme):
    matrix = site.tensor.detach().float()
    matrix = (matrix.mT if site.transposed else matrix).flatten(0, -2)
    return (round_to_nearest(matrix, scheme).dequantize() - matrix).square().sum().item()


def unmeasured(model, plan, limit):
    """Two plans within the limit that keep `plan`'s table, and spend the rest without running the model."""
    groups, table = allocation.find_groups(model), running.token_table(model)
    for group in (group for group in groups if group.sites[0].module is table):
        scheme = parse(plan.get(group.sites[0].name))
        fixed = allocation.mapping([group], [scheme])
        limit -= group.sizes[scheme] - group.sizes[None]
        groups = [other for other in groups if other is not group]
    room = limit - aoquant.report(model).bytes_after + sum(group.sizes[None] for group in groups)

    errors = [{s: sum(weight_error(site, s) for site in g.sites) if s else 0 for s in g.sizes} for g in groups]
    least_error = allocation.choose(groups, errors, room - sum(min(group.sizes.values()) for group in groups))

    # The usual rule of thumb: the best scheme that fits all, and then the next one from both ends inward.
    def size(schemes):
        return sum(group.sizes[scheme] for group, scheme in zip(groups, schemes, strict=True))

    ladder = [scheme for scheme in (*allocation.SCHEMES, None) if all(scheme in group.sizes for group in groups)]
    rung = max(index for index, scheme in enumerate(ladder[:-1]) if size([scheme] * len(groups)) <= room)
    ends = [ladder[rung]] * len(groups)
    for index in sorted(range(len(groups)), key=lambda index: min(index, len(groups) - 1 - index)):
        if size(better := [*ends[:index], ladder[rung + 1], *ends[index + 1 :]]) <= room:
            ends = better
    plans = {"outer layers first": ends, "least weight error": least_error}
    return {name: allocation.mapping(groups, schemes) | fixed for name, schemes in plans.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", required=True)
    parser.add_argument("--windows", type=int, default=16)
    args = parser.parse_args()

    model = aoquant.load(args.model, dtype="bfloat16")
    rows = windows(args.text, running.own_tokenizer(model), args.windows)
    limit = aoquant.report(quantized(model, UNIFORM)).bytes_after
    start = time.process_time()
    plan = aoquant.report(quantized(model, f"auto-{limit}B")).plan
    print(f"auto took {time.process_time() - start:.0f} s of CPU time: {dict(Counter(plan.values()))}")
    print(f"the table is {plan.get(allocation.find_groups(model)[0].sites[0].name, 'float')}")

    wide, reference, auto = copy.deepcopy(model).float(), remembering(copy.deepcopy(model).float()), None
    print("| plan | MB | KL divergence | above auto's, paired |\n|---|---|---|---|")
    for name, config in {"auto": plan, UNIFORM: UNIFORM, **unmeasured(model, plan, limit)}.items():
        size = aoquant.report(quantized(model, config)).bytes_after
        result = aoquant.evaluate(aoquant.dequantize(quantized(wide, config)), rows, reference=reference)
        auto = auto or result.samples["kl"]
        gaps = [theirs - ours for theirs, ours in zip(result.samples["kl"], auto, strict=True)]
        gap = f"{statistics.mean(gaps):.4f} ± {statistics.stdev(gaps) / math.sqrt(len(gaps)):.4f}" if any(gaps) else ""
        print(f"| {name} | {size / 1e6:.1f} | {result.kl:.4f} | {gap} |", flush=True)


if __name__ == "__main__":
    main()
