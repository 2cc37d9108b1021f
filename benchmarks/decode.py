"""Whole models beside their peers: decode and prefill speed on random weights, against the targets.

    python -m benchmarks.decode --output benchmarks/results/decode.json

Every contender is captured and replayed by the same loop, so the host costs none of them anything. Ours take the fused
step, and the peers are compiled; one that does not compile is captured as it is, and each row names its path. Compiling
takes minutes for each, which --models, --contenders and --no-compile cut down. The output head stays in bfloat16.
A contender's first row gives the seconds to its first two tokens, which is a cold start if AOQUANT_CACHE is empty.
"""

import argparse
import gc
import json
import statistics
from pathlib import Path

import torch
import torchao.quantization as ao

import aoquant
from aoquant.decode import timing
from aoquant.decode.engine import Engine, check_finite
from aoquant.decode.settings import Settings
from aoquant.hf.dummy import find_config, random_model
from aoquant.select import select
from benchmarks import contenders

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROUNDS = 3
# name: batch size, prompt length, new tokens. One new token times the prefill.
CASES = {
    "decode": (1, 128, 128),
    "prefill 128": (1, 128, 1),
    "prefill 2048": (1, 2048, 1),
    "decode at 8192": (1, 8192, 128),
    "decode, batch 16": (16, 128, 128),
}
# model, case, contender, the least share of bandwidth, the least ratio, and to what
TARGETS = [
    ("llama-3-8b", "decode", "int4wo-128", 0.55, 1.6, "best peer"),
    ("llama-3-8b", "decode", "fp8wo", 0.65, None, "best peer"),
    ("llama-3-8b", "decode, batch 16", "int4wo-128", None, 1.4, "best peer"),
    ("qwen1.5-moe", "decode", "int4wo-128", 0.33, 2.5, "best peer"),
    ("qwen1.5-moe", "decode", "fp8wo", None, 2.0, "best peer"),
    *((model, "prefill 128", "int4wo-128", None, 1.0, "bf16") for model in ("llama-3-8b", "qwen1.5-moe")),
    *((model, "prefill 2048", "int4wo-128", None, 0.9, "bf16") for model in ("llama-3-8b", "qwen1.5-moe")),
]
_HUMMING_LAYERS = []


@torch.library.custom_op("benchmarks::humming", mutates_args=())
def humming_product(x: torch.Tensor, index: int, width: int) -> torch.Tensor:
    """An opaque call, so that all around it compiles as it does around ours."""
    return _HUMMING_LAYERS[index](x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], width)


humming_product.register_fake(lambda x, index, width: x.new_empty(*x.shape[:-1], width))


class HummingLinear(torch.nn.Module):
    def __init__(self, linear, element):
        super().__init__()
        self.layer, self.bias = contenders.humming(element)(linear.weight.data), linear.bias
        self.index, self.width = len(_HUMMING_LAYERS), linear.out_features
        _HUMMING_LAYERS.append(self.layer)

    def forward(self, x):
        y = humming_product(x, self.index, self.width)
        return y if self.bias is None else y + self.bias


def humming(element):
    """On the linear layers. Its expert kernels need a serving engine's routing, so the experts stay in bfloat16."""

    def convert(model):
        for choice in select(model, element):
            if choice.scheme and isinstance(linear := choice.site.module, torch.nn.Linear):
                model.set_submodule(choice.site.name.rpartition(".")[0], HummingLinear(linear, element))
                linear.weight = None

    return convert


def stock(config):
    return lambda model: aoquant.apply_quant(model, config)


# name: bits a weight, and what makes it from the bfloat16 model
PEERS = {
    "bf16": (16, lambda model: None),
    "torchao-int4": (4, stock(ao.Int4WeightOnlyConfig(128, int4_packing_format="tile_packed_to_4d"))),
    "humming-int4": (4, humming("int4")),
    "torchao-fp8wo": (8, stock(ao.Float8WeightOnlyConfig())),
    "humming-fp8": (8, humming("fp8")),
}
# name: bits a weight, and its config string
OURS = {"decoder-bf16": (16, None), "int4wo-128": (4, "int4wo-128"), "fp8wo": (8, "fp8wo")}


def run_case(engine, batch, length, count):
    """Tokens a second, and the share of the tokens that one uncached forward pass would also choose."""
    prompts, seconds = timing.random_prompts(engine.model, batch, length), []
    with engine.running():
        for _ in range(1 + ROUNDS):
            start = timing.clock(DEVICE)
            sampler = engine.start(prompts, Settings(count))
            first = timing.clock(DEVICE)
            for _ in range(count - 1):
                engine.advance(sampler)
            seconds.append((timing.clock(DEVICE) - first) / (count - 1) if count > 1 else (first - start) / length)
        check_finite(tokens := sampler.tokens[:, : sampler.length])
        best = engine.model(tokens[:, :-1], logits_to_keep=count, use_cache=False).logits.argmax(-1)
    return batch / statistics.median(seconds[1:]), (best == tokens[:, length:]).float().mean().item()


def measure(name, contender, cases, compile):
    config = find_config(name, dummy=True)
    config.max_position_embeddings = longest = max(130, *(length + count for _, length, count in cases.values()))
    model = random_model(config, OURS[contender][1] if contender in OURS else None, DEVICE, torch.bfloat16)
    if contender in PEERS:
        PEERS[contender][1](model)
    engine, bandwidth = Engine(model.eval(), longest, compile, fuse=contender in OURS), timing.memory_bandwidth(DEVICE)
    start_up = {"start_up_seconds": timing.time_batch(engine, 1, 128, 2).to_dict()["total_latency"]}
    for case, (batch, length, count) in cases.items():
        speed, agreement = run_case(engine, batch, length, count)
        read = timing.bytes_per_step(model, batch) * speed / batch
        row = {"model": name, "case": case, "contender": contender, "tokens_per_second": speed, "agreement": agreement}
        row["bandwidth_share"] = read / bandwidth if bandwidth and count > 1 else None
        yield row | {"path": engine.step.path, "reason": engine.reason} | start_up
        start_up = {}


def verdicts(rows):
    for model, case, contender, share, ratio, against in TARGETS:
        found = {row["contender"]: row for row in rows if (row["model"], row.get("case")) == (model, case)}
        bits = (16,) if against == "bf16" else (16, OURS[contender][0])
        wanted = [name for name in PEERS if PEERS[name][0] in bits]
        if contender not in found or not (peers := [name for name in wanted if name in found]):
            continue
        best = max(peers, key=lambda name: found[name]["tokens_per_second"])
        ours = found[contender]
        gain = ours["tokens_per_second"] / found[best]["tokens_per_second"]
        line = f"{model}, {case}, {contender}: {gain:.2f}x {best}" + (f" (target {ratio}x)" if ratio else "")
        if share and ours["bandwidth_share"]:
            line += f", {ours['bandwidth_share']:.0%} of bandwidth (target {share:.0%})"
        yield line + "".join(f"; {name} was not measured" for name in wanted if name not in found)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["llama-3-8b", "qwen1.5-moe"], help="built-in shapes or folders")
    parser.add_argument("--contenders", nargs="+", choices=[*PEERS, *OURS], default=[*PEERS, *OURS])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--no-compile", action="store_true", help="capture every contender as it is")
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each contender")
    args = parser.parse_args()

    results = {"device": timing.device_name(DEVICE), "torch": torch.__version__, "rows": (rows := [])}
    print(results["device"], "torch", results["torch"])
    for name in args.models:
        for contender in args.contenders:
            compile = False if args.no_compile else contender in PEERS or None
            try:
                for row in measure(name, contender, {case: CASES[case] for case in args.cases}, compile):
                    rows.append(row)
                    share = f"{row['bandwidth_share']:.0%} of bandwidth, " if row["bandwidth_share"] else ""
                    speed = f"{row['tokens_per_second']:9.1f} tokens/s, {share}{row['agreement']:.0%} agree"
                    print(f"{name} {contender:14} {row['case']:17} {speed}, {row['path']}", flush=True)
            except Exception as error:  # one contender's failure should not cost the others' results
                rows.append({"model": name, "contender": contender, "error": repr(error)[:300]})
                print(f"{name} {contender:14} failed: {rows[-1]['error']}", flush=True)
            _HUMMING_LAYERS.clear()
            torch.compiler.reset()
            gc.collect()
            if args.output:
                args.output.write_text(json.dumps(results, indent=1) + "\n")
    print(*verdicts(rows), sep="\n")


if __name__ == "__main__":
    main()
