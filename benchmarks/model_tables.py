"""Print the tables of whole models for docs/performance.md and the README, from the stored results.

python -m benchmarks.model_tables [MODELS.json]
"""

import json
import statistics
import sys
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
TITLES = {
    "qwen3.5-9b": "Qwen3.5-9B",
    "qwen3.6-35b-a3b": "Qwen3.6-35B-A3B",
    "qwen3.8-27b": "Qwen3.8-27B",
    "gemma-4-26b-a4b": "Gemma-4-26B-A4B",
    "gemma-4-31b": "Gemma-4-31B",
    "gpt-oss-20b": "gpt-oss-20b",
    "glm-4.7-flash": "GLM-4.7-Flash",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
    "llama-3-8b": "Llama-3-8B",
    "llama-3.2-1b": "Llama-3.2-1B",
}
# Each column's part of the results, and its format.
DECODING = {
    "batch 1": ("int8-head", "{0[decoding]:,.0f}"),
    "the whole call": ("int8-head", "{0[call]:,.0f}"),
    "float head alone": ("batch-1", "{0[decoding]:,.0f} ({0[of bandwidth]:.0%})"),
    "batch 16": ("batch-16", "{0[decoding]:,.0f}"),
    "8,192 tokens in": ("context-8192", "{0[decoding]:,.0f}"),
    "transformers, bf16": ("transformers bf16", "{0[decoding]:,.0f}"),
}
PROMPTS = {
    "2,048 tokens": ("prompt-2048", "{0[ms]:.0f} ms"),
    "its matmuls alone": ("prompt-2048", "{0[matmuls alone, ms]:.0f} ms ({0[share]:.0%})"),
    "cold start": ("cold start, s", "{0:.1f} s"),
}
HEADLINE = {
    "tokens/s": DECODING["batch 1"],
    "at batch 16": DECODING["batch 16"],
    "a prompt of 2,048 tokens": PROMPTS["2,048 tokens"],
    "transformers in bf16, tokens/s": DECODING["transformers, bf16"],
}


def markdown(head, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---", *["--:"] * (len(head) - 1)], *rows))


def stored(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def table(models, corner, columns, needed):
    def cells(found):
        return [form.format(found[part]) if part in found else "" for part, form in columns.values()]

    rows = [[TITLES.get(shape, shape), *cells(found)] for shape, found in models.items() if needed in found]
    return markdown([corner, *columns], rows)


def calls():
    rates = {name: found for name, found in stored("generate").items() if isinstance(found, dict) and "call" in found}
    rows = [[name, f"{found['decoding']:,.0f}", f"{found['call']:,.0f}"] for name, found in rates.items()]
    return markdown(["tokens/s", "decoding", "the whole call"], rows)


def serving():
    forms = "{0[clients]}", "{0[requests]}", "{0[tokens/s]:,.0f}"
    forms += "{0[median first token, ms]:.0f} ms", "{0[worst first token, ms]:.0f} ms"
    rows = [[form.format(load) for form in forms] for name, load in stored("serving").items() if "at once" in name]
    return markdown(["clients", "requests", "output tokens/s", "median first token", "worst"], rows)


def beside():
    kinds = "beside plain ones", "beside constrained ones", "of the constrained ones"
    rows = []
    for name, found in stored("serving_beside").items():
        if "beside" in name:
            plain, slowed, constrained = (f"{statistics.median(found[f'tokens/s {kind}']):,.0f}" for kind in kinds)
            rows.append([name.split()[0], plain, slowed, f"{found['slower, %']}%", constrained])
    return markdown(["plain clients", *kinds[:2], "slower by", "the constrained ones"], rows)


def tables(path=RESULTS / "models.json"):
    models = json.loads(Path(path).read_text())["models"]
    return [
        table(models, "tokens/s", DECODING, "batch-1"),
        table(models, "first token", PROMPTS, "prompt-2048"),
        table(models, "model", HEADLINE, "transformers bf16"),
        calls(),
        serving(),
        beside(),
    ]


if __name__ == "__main__":
    print(*tables(*sys.argv[1:]), sep="\n")
