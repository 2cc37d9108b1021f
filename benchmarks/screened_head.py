"""Check that the head with an int8 copy picks the float head's token, on a real model's hidden states for real text.

    python -m benchmarks.screened_head --text FILE --states STATES.pt    # makes the states, on any machine
    python -m benchmarks.screened_head --states STATES.pt                # checks them, on a GPU

The file holds the head in bfloat16 and the final norm's output at each position. Two heads that add up in another order
can round a logit to neighbouring numbers, so each disagreement is judged again in float64.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

from aoquant.engine.fused.screened_head import ScreenedHead
from aoquant.engine.spec import ModelSpec
from aoquant.kernels.cuda.norm.rms_norm import Norm

WINDOW = 500


@torch.no_grad()
def make(name, text, positions):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :positions]
    states = torch.cat([model.model(window).last_hidden_state[0] for window in ids.split(WINDOW, 1)])
    return {"model": name, "head": model.lm_head.weight.bfloat16(), "states": states.bfloat16()}


@torch.no_grad()
def check(weight, states, top_k):
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight = torch.nn.Parameter(weight)
    head = ScreenedHead(ModelSpec(None, [], Norm(weight[0], 0.0), layer, False))
    head.prepare()
    found, rescored = [], []
    for x in states.split(1):
        head._rescored.zero_()
        logits = head._screened(head._copy, x, 1, top_k)
        found.append(torch.stack([chosen(each, top_k) for each in (logits, layer(x))]))
        rescored.append(head._rescored.clone())
    found, rescored = torch.stack(found), torch.cat(rescored)
    differ = (found[:, 0] != found[:, 1]).any(1).nonzero().flatten()
    exact = [chosen((states[at, None].double() @ weight.double().T).bfloat16(), top_k) for at in differ]
    return {
        "positions": len(states),
        "unlike the float head": len(differ),
        "of those, unlike float64": sum(not found[at, 0].equal(own) for at, own in zip(differ, exact, strict=True)),
        "rescored": {"median": int(rescored.median()), "most": int(rescored.max())},
    }


def chosen(logits, top_k):
    """The best tokens, the lower id first among equals."""
    return logits[0].argmax()[None] if top_k == 1 else logits[0].argsort(descending=True, stable=True)[:top_k].sort()[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--positions", type=int, default=20_000)
    parser.add_argument("--states", type=Path, required=True)
    args = parser.parse_args()
    if args.text:
        return torch.save(make(args.model, args.text.read_text("utf-8"), args.positions), args.states)
    saved = torch.load(args.states, "cuda")
    results = {f"top-k {top_k}": check(saved["head"], saved["states"], top_k) for top_k in (1, 50)}
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "model": saved["model"], **results}, indent=1))


if __name__ == "__main__":
    main()
