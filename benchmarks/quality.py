"""KL divergence from the float model for each method and for other libraries, with paired standard errors.

python -m benchmarks.quality --model NAME --calibration valid.txt --text test.txt [other.txt ...] [--methods ...]

Each finished measurement is kept in --results and is not taken again. Without --model, the file is only printed.
"""

import argparse
import functools
import json
import math
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aoquant
from aoquant.utils.texts import read_text
from benchmarks.quantizers import PEERS

WINDOW = 512
OURS = ["rtn", "awq", "gptq", "best", "best-no-data"]


def windows(path, tokenizer, count):
    """Windows of a text's tokens, spread evenly over it."""
    ids = torch.tensor(tokenizer(read_text(path), verbose=False)["input_ids"])
    rows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    if len(rows) < count:
        raise SystemExit(f"{path} has {len(rows)} windows of {WINDOW} tokens, and {count} are needed")
    return rows[torch.arange(count) * len(rows) // count]


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def remembering(model):
    """The model, which now computes each window's logits only once."""
    forward, seen = model.forward, {}

    @functools.wraps(forward)
    def recall(input_ids, **options):
        key = tuple(input_ids.flatten().tolist())
        if key not in seen:
            seen[key] = forward(input_ids, **options)
        return seen[key]

    model.forward = recall
    return model


def quantized(args, method, tokenizer):
    """A float model with the method's rounded weights, so that no kernel plays a part, and the CPU time taken."""
    model, ids = load(args.model), windows(args.calibration, tokenizer, args.calibration_windows)
    start = time.process_time()
    if method in PEERS:
        PEERS[method](model, args.group_size, ids, tokenizer)
    else:
        data = None if method in ("rtn", "best-no-data") else ids
        aoquant.apply_quant(model, f"int4wo-{args.group_size}", method=method.partition("-")[0], calibration=data)
    seconds = time.process_time() - start
    return aoquant.dequantize(model), seconds


def measure(args):
    tokenizer, reference = AutoTokenizer.from_pretrained(args.model), remembering(load(args.model))
    texts = {path.stem: windows(path, tokenizer, args.windows // (2 if n else 1)) for n, path in enumerate(args.text)}
    title = f"{args.model}, int4wo-{args.group_size}, {args.calibration_windows} calibration windows"
    for method in args.methods:
        model = None
        for text, rows in texts.items():
            if len(read(args.results).get(title, {}).get(text, {}).get(method, {}).get("kl", ())) >= len(rows):
                continue
            if model is None:
                model, seconds = quantized(args, method, tokenizer)
            found = aoquant.evaluate(model, rows, reference=reference, window=WINDOW)
            row = {"kl": [round(kl, 5) for kl in found.samples["kl"]], "perplexity": round(found.perplexity, 2)}
            row |= {"float_perplexity": round(found.reference_perplexity, 2), "cpu_seconds": round(seconds)}
            results = read(args.results)
            results.setdefault(title, {}).setdefault(text, {})[method] = row
            args.results.write_text(json.dumps(results) + "\n")


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def gain(ours, theirs):
    """How far one mean is below another on the same windows, with the paired standard error of that ratio."""
    if len(ours) != len(theirs):
        return "other windows"
    ratio = sum(ours) / sum(theirs)
    error = standard_error([a - ratio * b for a, b in zip(ours, theirs, strict=True)]) / statistics.fmean(theirs)
    return f"{1 - ratio:.1%} ± {error:.1%}"


def standard_error(values):
    return statistics.stdev(values) / math.sqrt(len(values))


def show(results):
    for title, texts in results.items():
        for text, rows in texts.items():
            leaders = [method for method in ("best", "best-no-data") if method in rows]
            print(f"\n{title}; on {text}\n")
            print("| method | KL | perplexity | CPU seconds |", *(f"{leader} is lower by |" for leader in leaders))
            print("|---" * (4 + len(leaders)) + "|")
            for method, row in sorted(rows.items(), key=lambda item: -statistics.fmean(item[1]["kl"])):
                gains = ["" if leader == method else gain(rows[leader]["kl"], row["kl"]) for leader in leaders]
                kl = f"{statistics.fmean(row['kl']):.4f} ± {standard_error(row['kl']):.4f}"
                print("|", " | ".join([method, kl, str(row["perplexity"]), str(row["cpu_seconds"]), *gains]), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--calibration", type=Path, help="text to calibrate on")
    parser.add_argument("--text", type=Path, nargs="+", help="other text, to score")
    parser.add_argument("--methods", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--calibration-windows", type=int, default=16)
    parser.add_argument("--windows", type=int, default=12, help="of the first text; the others get half as many")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "quality.json")
    args = parser.parse_args()
    if args.model:
        if not (args.calibration and args.text and args.windows > 3):
            parser.error("--model needs --calibration, --text and at least four --windows")
        measure(args)
    show(read(args.results))
