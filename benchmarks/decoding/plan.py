"""Who runs which cases, and how the rows stand against the targets."""

import json
from pathlib import Path
from typing import NamedTuple

from aoquant.models import shapes

DENSE, MOE = "llama-3-8b", "qwen1.5-moe"
# name: batch size, prompt length, new tokens. One new token times the prefill.
CASES = {
    "decode": (1, 128, 128),
    "prefill 128": (1, 128, 1),
    "prefill 2048": (1, 2048, 1),
    "decode at 8192": (1, 8192, 128),
    "decode, batch 16": (16, 128, 128),
}
PREFILLS = [name for name, (_, _, count) in CASES.items() if count == 1]
# model, case, contender, the least share of bandwidth, the least ratio, and to what
TARGETS = [
    (DENSE, "decode", "int4wo-128", 0.55, 1.6, "best peer"),
    (DENSE, "decode", "fp8wo", 0.65, None, "best peer"),
    (DENSE, "decode, batch 16", "int4wo-128", None, 1.4, "best peer"),
    (MOE, "decode", "int4wo-128", 0.33, 2.5, "best peer"),
    (MOE, "decode", "fp8wo", None, 2.0, "best peer"),
    *((model, "prefill 128", "int4wo-128", None, 1.0, "bf16") for model in (DENSE, MOE)),
    *((model, "prefill 2048", "int4wo-128", None, 0.9, "bf16") for model in (DENSE, MOE)),
    (DENSE, "decode", "awq", None, 0.95, "int4wo-128"),
    (DENSE, "decode", "gptq-act-order", None, 0.9, "int4wo-128"),
]
CHECKPOINTS = "awq", "gptq-act-order"  # what these load as: int4wo-128 in float16, the second with column orders
# name: bits a weight. A peer's experts stay in bfloat16 unless its name says otherwise.
OURS = {"int4wo-128": 4, "fp8wo": 8, "decoder-bf16": 16} | dict.fromkeys(CHECKPOINTS, 4)
PEERS = {
    "bf16": 16,
    "torchao-int4": 4,
    "humming-int4": 4,
    "humming-int4-experts": 4,
    "torchao-fp8wo": 8,
    "torchao-fp8dq-experts": 8,
    "humming-fp8": 8,
    "humming-fp8-experts": 8,
}


class Job(NamedTuple):
    model: str
    contender: str
    cases: list[str]
    compile: bool  # whether it may
    rehearses: bool  # whether it does, and so has work to do before its turn


def jobs(models, contenders=None, cases=None, *, compile=True):
    """A model with no targets of its own runs what those of its kind need, dense or with experts."""
    found = []
    for model in models:
        kind = _kind(model)
        for contender in contenders or [*OURS, *PEERS]:
            if contender in CHECKPOINTS and kind == MOE:
                continue
            if contender in OURS:
                unfused = kind == MOE and contender == "decoder-bf16"
                chosen = cases or (["decode", *PREFILLS] if unfused else [*CASES])
                found.append(Job(model, contender, chosen, compile, compile and unfused))
            elif contender in _peers(kind):
                chosen = cases or _compared(kind, contender) or (["decode"] if contenders else [])
                groups = [case for case in chosen if case not in PREFILLS], [c for c in chosen if c in PREFILLS]
                found += [Job(model, contender, group, compile, compile) for group in groups if group]
    return found


def _kind(model):
    path = Path(model, "config.json").expanduser()
    config = json.loads(path.read_text()) if path.is_file() else shapes.find(model)
    if not config:
        raise ValueError(f"{model} is neither a folder with a config.json nor one of {', '.join(shapes.SHAPES)}")
    return MOE if config.get("num_experts_per_tok") else DENSE


def _peers(model):
    return [name for name in PEERS if model == MOE or not name.endswith("-experts")]


def _rivals(model, contender, against):
    if against in OURS:
        return [against]
    bits = (16,) if against == "bf16" else (16, OURS[contender])
    return [name for name in _peers(model) if PEERS[name] in bits]


def _compared(kind, peer):
    needed = {
        case
        for model, case, contender, _, ratio, against in TARGETS
        if model == kind and ratio and peer in _rivals(model, contender, against)
    }
    return [case for case in CASES if case in needed]


def verdicts(rows):
    for model, case, contender, share, ratio, against in TARGETS:
        found = {row["contender"]: row for row in rows if (row["model"], row.get("case")) == (model, case)}
        wanted = _rivals(model, contender, against)
        if contender not in found or not (peers := [found[name] for name in wanted if name in found]):
            continue
        ours, best = found[contender], max(peers, key=lambda row: row["tokens_per_second"])
        gain = ours["tokens_per_second"] / best["tokens_per_second"]
        line = f"{model}, {case}, {contender}: {gain:.2f}x {best['contender']}, {best['path']}"
        line += f" (target {ratio}x)" if ratio else ""
        if share and ours["bandwidth_share"]:
            line += f", {ours['bandwidth_share']:.0%} of bandwidth (target {share:.0%})"
        yield line + "".join(f"; {name} was not measured" for name in wanted if name not in found)
