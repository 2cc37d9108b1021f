"""Whole models beside their peers: decode and prefill speed on random weights, against the targets.

    python -m benchmarks.decode --output decode.json
    python -m benchmarks.decode --contenders int4wo-128

Ours run as a user gets them. The peers are compiled, captured and replayed, prefill included, so the host costs them
nothing; one that does not compile is captured as it is, and each row names its path. The output head stays in bfloat16.
Contenders compile side by side in processes of their own, and then are timed one at a time. Without peers, or with
--no-compile, all run in this process. A contender's first row gives the seconds to its first tokens, compiling
included, which for ours is a cold start if AOQUANT_CACHE is empty.
"""

import argparse
import json
import time
from pathlib import Path

from benchmarks.decoding import plan, turns


def work(job):
    """Only a process that measures imports torch, which takes seconds."""
    from benchmarks.decoding.measure import measure

    return measure(job)


def describe(row):
    who = f"{row['model']} {row['contender']:21}"
    if "error" in row:
        return f"{who} failed: {row['error']}"
    share = f"{row['bandwidth_share']:.0%} of bandwidth, " if row["bandwidth_share"] else ""
    speed = f"{row['tokens_per_second']:9.1f} tokens/s, {share}{row['agreement']:.0%} agree"
    return f"{who} {row['case']:17} {speed}, {row['path']}" + ", compiled in its turn" * row["compiled_in_turn"]


def main(line=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=[plan.DENSE, plan.MOE], help="built-in shapes or folders")
    parser.add_argument("--contenders", nargs="+", choices=[*plan.OURS, *plan.PEERS])
    parser.add_argument("--cases", nargs="+", choices=plan.CASES, help="by default a peer runs what a target needs")
    parser.add_argument("--no-compile", action="store_true", help="capture every contender as it is")
    parser.add_argument("--deadline", type=float, default=900, help="seconds after which all processes are stopped")
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each row")
    args = parser.parse_args(line)
    try:
        jobs = plan.jobs(args.models, args.contenders, args.cases, compile=not args.no_compile)
    except ValueError as error:
        parser.error(str(error))

    apart = any(job.rehearses and job.contender in plan.PEERS for job in jobs)
    results, start = {"device": None, "torch": None, "rows": (rows := [])}, time.monotonic()
    for job, found in turns.side_by_side(work, jobs, args.deadline) if apart else turns.in_order(work, jobs):
        if "device" in found:
            if not results["device"]:
                print(found["device"], "torch", found["torch"])
            results |= found
            continue
        rows.append({"model": job.model, "contender": job.contender} | found)
        print(f"{time.monotonic() - start:4.0f} s  {describe(rows[-1])}", flush=True)
        if args.output:
            args.output.write_text(json.dumps(results, indent=1) + "\n")
    print(*plan.verdicts(rows), sep="\n")


if __name__ == "__main__":
    main()
