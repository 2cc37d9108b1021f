"""Turn the results of kernels.py into the plot and the tables of docs/performance.md. Needs matplotlib.

python -m benchmarks.figures [RESULTS.json]
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.model_tables import RESULTS, markdown

ROOT = Path(__file__).parents[1]
DATA_SHEET = {"H100 80GB HBM3": 3.35e6, "H200": 4.8e6}  # bytes a microsecond
BYTES = {"int4wo-128": 0.5 + 3 / 128, "fp8wo": 1, "int8wo": 1, "fp8dq": 1}  # a weight
HEADLINE, HEADLINE_ROWS = ("llama-3-8b", "qwen1.5-moe"), ("1", "16", "64", "256", "2048")
# Each scheme's peers: whatever else runs weights of that size the same way, and bf16.
PEERS = {
    "int4wo-128": ("bf16", "humming-int4", "torchao-int4", "vllm-marlin-int4", "vllm-machete-int4"),
    "int8wo": ("bf16", "humming-fp8", "torchao-int8wo"),
    "fp8wo": ("bf16", "humming-fp8", "torchao-fp8wo"),
    "fp8dq": ("bf16", "humming-fp8", "torchao-fp8dq"),
}
PLOTTED = {"int4wo-128": "C0-o", "humming-int4": "C0--", "torchao-int4": "C0:", "fp8wo": "C1-o", "humming-fp8": "C1--"}
PLOTTED |= {"fp8dq": "C2-o", "torchao-fp8dq": "C2:"}


def headline(model, results):
    bandwidth = DATA_SHEET.get(results["gpu"].removeprefix("NVIDIA "))

    def cell(name, rows):
        spent = results["microseconds"][model][rows][name]
        if name in BYTES and bandwidth and int(rows) <= 64:
            return f"{spent:g} ({BYTES[name] * results['weights_read'][model][rows] / spent / bandwidth:.0%})"
        return f"{spent:g}"

    names = results["microseconds"][model]["1"]
    lines = [[name, *(cell(name, rows) for rows in HEADLINE_ROWS)] for name in names]
    return markdown([model, *HEADLINE_ROWS], lines)


def against_best_peer(times):
    def ratio(point, name):
        return f"{min(point[peer] for peer in PEERS[name] if peer in point) / point[name]:.2f}"

    lines = [
        [f"{model}, {name}", *(ratio(point, name) for point in by_rows.values())]
        for model, by_rows in times.items()
        for name in PEERS
        if name in by_rows["1"] and (name == "int4wo-128" or "humming-fp8" in by_rows["1"])
    ]
    return markdown(["rows", *times[HEADLINE[0]]], lines)


def tables(results):
    return [*(headline(model, results) for model in HEADLINE), against_best_peer(results["microseconds"])]


def plot(results):
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    titles = "The four matmuls of a Llama-3-8B block", "Qwen1.5-MoE's experts"
    for panel, model, title in zip(panels, HEADLINE, titles, strict=True):
        times = results["microseconds"][model]
        for name, style in PLOTTED.items():
            if name in times["1"]:
                speeds = [point["bf16"] / point[name] for point in times.values()]
                label = name if "-o" not in style else f"aoquant {name}"
                panel.plot(list(map(int, times)), speeds, style, label=label, markersize=3)
        panel.axhline(1, color="grey", linewidth=0.8)
        panel.set(xscale="log", xlabel="rows (tokens)", title=title)
        panel.set_xticks(list(map(int, HEADLINE_ROWS)), HEADLINE_ROWS)
        panel.minorticks_off()
    panels[0].set(ylabel=f"speed relative to bf16, {results['gpu']}", ylim=0)
    panels[0].legend(fontsize="small")
    figure.savefig(ROOT / "docs" / "performance.png", dpi=110)


if __name__ == "__main__":
    found = json.loads(Path(sys.argv[1] if sys.argv[1:] else RESULTS / "kernels.json").read_text())
    print(*tables(found), sep="\n")
    plot(found)
