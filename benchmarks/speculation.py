"""Speculative decoding: what a round costs on a GPU, and what real drafts gain on the CPU.

    python -m benchmarks.speculation rounds [--model llama-3-8b qwen3.5-9b] [--output FILE]
    python -m benchmarks.speculation acceptance [--torchao-config int8wo] [--output FILE]
    python -m benchmarks.speculation tables --output FILE

`rounds` has random weights at the models' true shapes, which say nothing of acceptance. It times whole calls of
`Decoder.generate`, less a call that only reads the prompt, and divides by their steps. So that every round has drafts,
a lookup that finds no match copies from the prompt's start. `acceptance` runs SmolLM2-360M-Instruct on three tasks.
"""

import argparse
import json
import statistics
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import transformers

import aoquant
from aoquant.checkpoint.load.dummy import find_config, random_model
from aoquant.engine import timing
from aoquant.engine.drafters import lookup, mtp_layer
from benchmarks.model_tables import markdown

PROMPT_TOKENS, NEW_TOKENS = 128, 256
ALWAYS = {"num_assistant_tokens_schedule": "constant"}
SAMPLED = {"temperature": 1.0, "top_k": 50, "seed": 0}  # from random weights, this gives tokens that no lookup guesses
# name: its options, and the case that it is compared with
CASES = {
    "plain": ({}, "plain"),
    "lookup, 4 positions": ({"prompt_lookup_num_tokens": 3, **ALWAYS}, "plain"),
    "lookup, 8 positions": ({"prompt_lookup_num_tokens": 7, **ALWAYS}, "plain"),
    "plain, sampled": (SAMPLED, "plain, sampled"),
    "lookup, never accepted": ({"prompt_lookup_num_tokens": 7, **SAMPLED}, "plain, sampled"),
}
MTP_CASES = {
    "MTP, 2 positions": ({"use_mtp": True, "num_assistant_tokens": 1, **ALWAYS}, "plain"),
    "MTP, 4 positions": ({"use_mtp": True, "num_assistant_tokens": 3, **ALWAYS}, "plain"),
    "MTP, never accepted": ({"use_mtp": True}, "plain"),
}
ASSISTANTS = {"llama-3-8b": "llama-3.2-1b"}

MODEL, ASSISTANT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = '''def read_scores(path):
    """Return each student's mean score, from a CSV file."""
    totals = {}
    counts = {}
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            name = row["name"].strip()
            if not row["score"]:
                continue
            totals[name] = totals.get(name, 0.0) + float(row["score"])
            counts[name] = counts.get(name, 0) + 1
    return {name: totals[name] / counts[name] for name in totals}
'''
ARTICLE = (
    "The town council voted on Tuesday to rebuild the old stone bridge over the river Alder, which has been closed "
    "since a flood damaged two of its five arches last spring. The work will cost 2.4 million euros and take about "
    "eighteen months. Until it is finished, drivers must use the ring road, which adds twenty minutes to a trip across "
    "town, and a small ferry will carry pedestrians and cyclists free of charge. Shop owners on the east bank say that "
    "their sales have fallen by a third since the closure, and they have asked the council for lower rents. The mayor "
    "said that a decision on the rents would come next month."
)
TASKS = {
    "editing code": f"```python\n{CODE}```\n\nAdd type hints to this function, and a comment above the loop.",
    "summarizing": f"{ARTICLE}\n\nSummarize the text above in two short sentences.",
    "open chat": "I have a free weekend and would like to learn something new. What do you suggest, and why?",
}


@contextmanager
def drafting_at_random():
    """A lookup always has a match, and an MTP layer has random weights."""
    search = lookup._Match._search

    def always_found(match):
        search(match)
        if not match._length:
            match.source, match._length = 0, 1

    def random_tensors(model):
        empty = mtp_layer.MtpLayer(model).state_dict()
        return {
            name: torch.empty_like(each, device=model.device).uniform_(-0.035, 0.035) for name, each in empty.items()
        }

    with mock.patch.object(lookup._Match, "_search", always_found):  # noqa: SIM117
        with mock.patch.object(mtp_layer, "read_tensors", random_tensors):
            yield


class Rounds:
    """One model's cases. Making it compiles and captures all that they need."""

    def __init__(self, name, string, device):
        self.name, self.device = name, device
        model = random_model(find_config(name, dummy=True), string, device)
        model.generation_config.eos_token_id = None
        self.decoder = aoquant.Decoder(model, PROMPT_TOKENS + NEW_TOKENS)
        self.prompt = timing.random_prompts(model, 1, PROMPT_TOKENS)
        self.cases = CASES | (MTP_CASES if model.config.model_type.startswith("qwen3_5") else {})
        if small := ASSISTANTS.get(name):
            options = {"assistant_model": random_model(find_config(small, dummy=True), string, device)}
            self.cases[f"{small}, 4 positions"] = options | {"num_assistant_tokens": 3, **ALWAYS}, "plain"
            self.cases[f"{small}, never accepted"] = options, "plain"
        for options, _ in self.cases.values():
            self.seconds(options, 24)

    def seconds(self, options, count):
        with drafting_at_random():
            start = timing.clock(self.device)
            self.decoder.generate(self.prompt, max_new_tokens=count, **options)
            return timing.clock(self.device) - start

    def measure(self, repeats, count=NEW_TOKENS):
        times, rows = {case: [] for case in self.cases}, {}
        for _ in range(repeats):
            for case, (options, _) in self.cases.items():
                self.seconds(options, 1)  # a change of drafter can change what the prefix cache holds
                first, whole = self.seconds(options, 1), self.seconds(options, count)
                outcome = self.decoder.speculation
                assert not (outcome and outcome.reason), outcome
                drafted, accepted = (outcome.drafted, outcome.accepted) if outcome else (0, 0)
                steps = count - 1 - accepted
                times[case].append((whole - first) / steps)
                rows[case] = {"model": self.name, "case": case, "steps": steps, "positions": 1 + drafted / steps}
        for case, (_, plain) in self.cases.items():
            own = statistics.median(times[case])
            yield rows[case] | {"microseconds": own * 1e6, "plain_steps": own / statistics.median(times[plain])}


def acceptance(string, repeats, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model, assistant = (aoquant.load(name, torchao_config=string, dtype=torch.float32) for name in (MODEL, ASSISTANT))
    drafters = {"none": {}, "lookup": {"prompt_lookup_num_tokens": 7}, "assistant": {"assistant_model": assistant}}
    drafters["assistant, always 3"] = {"assistant_model": assistant, "num_assistant_tokens": 3, **ALWAYS}
    decoder = aoquant.Decoder(model, 1024)
    decoder.generate([1, 2, 3], max_new_tokens=8, **drafters["assistant, always 3"])
    for task, text in TASKS.items():
        ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]
        runs = {name: [] for name in drafters}
        for _ in range(repeats):
            for name, options in drafters.items():
                clock, cpu = time.perf_counter(), time.process_time()
                tokens = decoder.generate(ids, max_new_tokens=count, do_sample=False, **options)[0, len(ids) :]
                spent = time.perf_counter() - clock, time.process_time() - cpu
                runs[name].append((*spent, tokens.tolist(), decoder.speculation))
        medians = {name: [statistics.median(run[at] for run in own) for at in (0, 1)] for name, own in runs.items()}
        for name, ((*_, tokens, outcome), *_) in runs.items():
            row = {"task": task, "drafter": name, "prompt_tokens": len(ids), "new_tokens": len(tokens)}
            row |= {"same_tokens": tokens == runs["none"][0][2], "seconds": medians[name][0]}
            row |= {"speedup": medians["none"][0] / medians[name][0]}
            row |= {"speedup_by_cpu_time": medians["none"][1] / medians[name][1]}
            row |= {"answer": tokenizer.decode(tokens)} if name == "none" else {}
            yield row | {key: getattr(outcome, key, None) for key in ("tokens_per_step", "drafted", "accepted")}


def show(row):
    figures = {key: round(value, 3) if type(value) is float else value for key, value in row.items() if key != "answer"}
    print(", ".join(f"{key} {value}" for key, value in figures.items()), flush=True)
    return row


def tables(results):
    """Those of docs/performance.md."""
    if rows := results.get("rounds", {}).get("rows"):
        models = dict.fromkeys(row["model"] for row in rows)
        cells = {(row["case"], row["model"]): f"{row['plain_steps']:.2f}" for row in rows}
        cases = dict.fromkeys(row["case"] for row in rows if not row["case"].startswith("plain"))
        lines = [[case, *(cells.get((case, model), "") for model in models)] for case in cases]
        yield markdown(["drafter", *models], lines)
    if rows := results.get("acceptance", {}).get("rows"):
        forms = "{task}, {drafter}", "{tokens_per_step:.2f}", "{accepted} of {drafted}"
        forms += "{speedup:.2f}", "{speedup_by_cpu_time:.2f}"
        lines = [[form.format(**row) for form in forms] for row in rows if row["drafter"] != "none"]
        yield markdown(["task and drafter", "tokens a step", "drafts accepted", "speed-up", "by CPU time"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["rounds", "acceptance", "tables"])
    parser.add_argument("--model", nargs="+", default=["llama-3-8b", "qwen3.5-9b"], help="for rounds")
    parser.add_argument("--torchao-config", help="default: int4wo-128 for rounds, and int8wo for acceptance")
    parser.add_argument("--new-tokens", type=int, default=160, help="the most, for acceptance")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a JSON file, whose other part is kept")
    args = parser.parse_args()
    if args.part == "tables":
        return print(*tables(json.loads(args.output.read_text())), sep="\n")
    if args.part == "rounds":
        device, string = torch.device("cuda", 0), args.torchao_config or "int4wo-128"
        rows = [show(row) for name in args.model for row in Rounds(name, string, device).measure(args.repeats)]
    else:
        device, string = torch.device("cpu"), args.torchao_config or "int8wo"
        rows = [show(row) for row in acceptance(string, args.repeats, args.new_tokens)]
    if args.output:
        about = {"device": timing.device_name(device), "torch": torch.__version__, "torchao_config": string}
        results = json.loads(args.output.read_text()) if args.output.exists() else {}
        args.output.write_text(json.dumps(results | {args.part: about | {"rows": rows}}, indent=1) + "\n")


if __name__ == "__main__":
    main()
