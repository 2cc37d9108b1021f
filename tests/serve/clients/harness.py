"""Two small tasks of lm-evaluation-harness, through the server and through the model itself. It prints both as JSON.

python harness.py PORT MODEL FOLDER_OF_THE_MODEL
"""

import json
import sys

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

FACTS = [
    ("The capital of France is", "Paris", "Berlin", "a small town in Spain"),
    ("Two plus two equals", "four", "seven", "twenty-two"),
    ("Bees make", "honey", "milk", "crème brûlée"),
    ("The opposite of hot is", "cold", "warm", "red"),
    ("The largest planet is", "Jupiter", "Mars", "the Earth"),
    ("The capital of Australia is", "Canberra", "Sydney", "Melbourne"),
    ("A spider has this many legs:", "eight", "4", "2"),
    ("The longest river in Portugal is the", "Tagus", "Amazon", "Nile"),
]
ROWS = [{"start": start, "choices": choices, "answer": f" {choices[0]}"} for start, *choices in FACTS]
COMMON = {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(ROWS)}, "test_split": "test"}
COMMON |= {"doc_to_text": "start"}
TASKS = [
    {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    {"task": "write", "output_type": "generate_until", "doc_to_target": "answer"},
]
TASKS[1]["generation_kwargs"] = {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False}


def scores(kind, **options):
    found = lm_eval.simple_evaluate(
        kind,
        options,
        [COMMON | task for task in TASKS],
        batch_size=4,
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_defaults=False),
    )
    chosen, written = ([each["filtered_resps"] for each in found["samples"][task["task"]]] for task in TASKS)
    pairs = [pair for own in chosen for pair in own]
    metrics = [found["results"]["choose"]["acc,none"], found["results"]["write"]["exact_match,none"]]
    return {"metrics": metrics, "written": written, "greedy": [p[1] for p in pairs], "logprobs": [p[0] for p in pairs]}


if __name__ == "__main__":
    port, name, folder = sys.argv[1:]
    address = f"http://127.0.0.1:{port}/v1/completions"
    served = scores(
        "local-completions", model=name, base_url=address, tokenizer=folder, tokenizer_backend="huggingface"
    )
    print(json.dumps([served, scores("hf", pretrained=folder, dtype="float32")]))
