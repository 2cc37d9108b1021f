"""Train a LoRA adapter on a quantized model: its loss, the memory of one step, and what a merge keeps.

python -m benchmarks.lora TEXT [--model NAME] [--strings none int4wo-128] [--steps 60] [--experts]

The start of the text file is held out, and the rest is trained on.
"""

import argparse
import copy
import itertools
import warnings
from pathlib import Path

import peft
import torch
from transformers import AutoTokenizer

import aoquant

HELD_OUT = 8  # windows


@torch.no_grad()
def loss_on(model, windows):
    return sum(model.eval()(ids, labels=ids).loss.item() for ids in windows) / len(windows)


def peak_of(run):
    """The most bytes that `run` has in tensors at any time, beyond those that were there before."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - held
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure(string, windows, args):
    held_out, training = windows[:HELD_OUT], windows[HELD_OUT:]
    model = aoquant.load(args.model, torchao_config=string, dtype=getattr(torch, args.dtype), device_map=windows.device)
    experts = ["experts.gate_up_proj", "experts.down_proj"] if args.experts else None
    targets = ["q_proj", "v_proj"] if args.experts else "all-linear"
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(lora_alpha=16, target_modules=targets, target_parameters=experts)
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.rate)

    def backward(ids):
        model.train()(ids, labels=ids, use_cache=False).loss.backward()

    def show(label, value):
        print(f"{string}: {label} {value}", flush=True)

    show("weights and adapter", f"{aoquant.report(model).bytes_after / 1e6:.0f} MB")
    for label in ("with gradient checkpointing", "without"):
        model.gradient_checkpointing_disable() if label == "without" else model.gradient_checkpointing_enable()
        show(f"forward and backward, {label},", f"+{peak_of(lambda: backward(training[0])) / 1e6:.0f} MB")
        optimizer.zero_grad()
    for step in range(args.steps + 1):
        if step in (0, args.steps // 3, args.steps):
            show(f"held-out loss after {step} steps", f"{loss_on(model, held_out):.3f}")
        if step < args.steps:
            backward(training[step * len(training) // args.steps])
            optimizer.step()
            optimizer.zero_grad()
    if string == "none" or not args.steps:
        return
    exact = aoquant.dequantize(copy.deepcopy(model)).merge_and_unload()
    show("merged into its float values", f"{loss_on(exact, held_out):.3f}")
    show("and then rounded to the nearest code", f"{loss_on(aoquant.apply_quant(exact, string), held_out):.3f}")
    del exact
    with warnings.catch_warnings(action="ignore"):
        show("merge_and_unload", f"{loss_on(model.merge_and_unload(), held_out):.3f}")


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--strings", nargs="+", default=["none", "int4wo-128"])
    parser.add_argument("--dtype", default="bfloat16" if device == "cuda" else "float32")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--length", type=int, default=128, help="tokens a step")
    parser.add_argument("--rate", type=float, default=3e-4)
    parser.add_argument("--experts", action="store_true", help="adapt an MoE model's experts, q_proj and v_proj")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig")[:500_000]
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids.unfold(0, args.length, args.length).unsqueeze(1).to(device)
    if len(windows) <= HELD_OUT:
        parser.error(f"the text needs more than {(HELD_OUT + 1) * args.length} tokens")
    for each in args.strings:
        measure(each, windows, args)
