"""KL divergence from the float model for each method and for other libraries, with paired standard errors.

python -m benchmarks.quality --model NAME --calibration valid.txt --text test.txt [other.txt ...] [--methods ...]

Each finished measurement is kept in --results and is not taken again. Without --model, the file is only printed.
--plot draws the most measured model's loss on its first text against the bits of a weight, and needs matplotlib.
"""

import argparse
import functools
import json
import math
import os
import statistics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aoquant
from aoquant.core.scheme import parse
from aoquant.utils.texts import read_text
from benchmarks.quantizers import PEERS, can_make

WINDOW = 512
OURS = ["rtn", "awq", "gptq", "best", "best-no-data"]
PLOTTED = ["rtn", "best", "llama.cpp", "llm-compressor-gptq", "autoround"]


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


def cpu_seconds():
    """Of this process and of the programs that it has run."""
    return sum(os.times()[:4])


def quantized(args, method, tokenizer):
    """A float model with the method's rounded weights, so that no kernel plays a part, and the CPU time taken."""
    model, ids = load(args.model), windows(args.calibration, tokenizer, args.calibration_windows)
    start = cpu_seconds()
    if method in PEERS:
        PEERS[method](model, parse(args.scheme), ids, tokenizer)
    else:
        data = None if method in ("rtn", "best-no-data") else ids
        aoquant.apply_quant(model, args.scheme, method=method.partition("-")[0], calibration=data)
    seconds = cpu_seconds() - start
    return aoquant.dequantize(model), seconds


def measure(args):
    tokenizer, reference = AutoTokenizer.from_pretrained(args.model), remembering(load(args.model))
    texts = {path.stem: windows(path, tokenizer, args.windows // (2 if n else 1)) for n, path in enumerate(args.text)}
    title = f"{args.model}, {args.scheme}, {args.calibration_windows} calibration windows"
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


def bits(scheme):
    """The bits of a 4-bit weight, with its share of its group's scale and zero point."""
    scale = 8 if scheme.element_type.block else 16
    zero_point = 0 if scheme.symmetric else scheme.bits
    return scheme.bits + (scale + zero_point) / scheme.group_size


def plot(results, path):
    import matplotlib.pyplot as plt

    runs = [(*title.split(", ")[:2], next(iter(texts.values()))) for title, texts in results.items()]
    model = statistics.mode(name for name, _, _ in runs)
    figure, panel = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for color, method in enumerate(PLOTTED):
        found = [(parse(string), rows[method]["kl"]) for name, string, rows in runs if name == model and method in rows]
        found = [(scheme, kl) for scheme, kl in found if scheme.bits == 4 and scheme.group_size]
        if not found:
            continue
        points = [(bits(scheme), statistics.fmean(kl), standard_error(kl)) for scheme, kl in found]
        label, marker = (method, "s") if method in PEERS else (f"aoquant {method}", "o")
        panel.errorbar(*zip(*points, strict=True), fmt=f"C{color}{marker}", label=label)
        for (scheme, _), point in zip(found, points, strict=True):
            place = {"xytext": (-7, 0), "ha": "right"} if method in PEERS else {"xytext": (7, 0)}
            style = {"textcoords": "offset points", "va": "center", "color": f"C{color}", "size": "small"}
            panel.annotate(str(scheme), point[:2], **place, **style)
    panel.set(title=model, xlabel="bits a weight, with scales and zero points", yscale="log")
    panel.set_ylabel("KL divergence from the float model (nats a token)")
    panel.yaxis.set(major_formatter="{x:g}", minor_formatter="{x:g}")
    panel.margins(x=0.25)
    figure.legend(fontsize="small", loc="outside lower center", ncols=len(PLOTTED))
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--calibration", type=Path, help="text to calibrate on")
    parser.add_argument("--text", type=Path, nargs="+", help="other text, to score")
    parser.add_argument("--methods", nargs="+", choices=[*OURS, *PEERS], help="by default, all that have the scheme")
    parser.add_argument("--scheme", default="int4wo-64", help="a config string")
    parser.add_argument("--calibration-windows", type=int, default=16)
    parser.add_argument("--windows", type=int, default=12, help="of the first text; the others get half as many")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "quality.json")
    parser.add_argument("--plot", type=Path, help="a picture to write")
    args = parser.parse_args()
    if args.model:
        if not (args.calibration and args.text and args.windows > 3):
            parser.error("--model needs --calibration, --text and at least four --windows")
        scheme = parse(args.scheme)
        able = [*OURS, *(peer for peer in PEERS if can_make(peer, scheme))]
        args.methods = args.methods or able
        if unable := [method for method in args.methods if method not in able]:
            parser.error(f"{', '.join(unable)} cannot make {scheme}")
        measure(args)
    show(read(args.results))
    if args.plot:
        plot(read(args.results), args.plot)
