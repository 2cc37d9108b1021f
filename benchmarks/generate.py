"""Time the calls that users make, `model.generate` and `Decoder.generate`, on a GPU with random weights.

    python -m benchmarks.generate [--shape llama-3-8b] [--torchao-config int4wo-128] [--output FILE]

Every figure is by the host's clock around a whole call, and no two prompts share a prefix. "Decoding" leaves the prompt
out: it is the difference between calls with 256 new tokens and with 16. The first call runs with the kernel cache as
it is, so point AOQUANT_CACHE at an empty folder, and set CUDA_CACHE_DISABLE=1 for NVRTC's own, to time a cold start.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
import transformers

import aoquant
from aoquant.models.shapes import SHAPES

PROMPT, SHORT, LONG = 128, 16, 256
SAMPLING = {
    "greedy": {},
    "top-p 0.9": {"do_sample": True, "top_p": 0.9, "top_k": 0},
    "top-k 50": {"do_sample": True, "top_k": 50},
}


def build(shape, string):
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return aoquant.apply_quant(model, string)


def seconds(generate, batch, length, count, **options):
    ids = torch.randint(1, 10_000, (batch, length), device="cuda")
    mask = torch.ones_like(ids)
    torch.cuda.synchronize()
    start = time.perf_counter()
    tokens = generate(ids, attention_mask=mask, max_new_tokens=count, **options).cpu()
    elapsed = time.perf_counter() - start
    assert tokens.shape == (batch, length + count)
    return elapsed


def rates(generate, batch, length=PROMPT, repeats=3, **options):
    """Tokens a second of decoding, and of the whole call."""
    seconds(generate, batch, length, SHORT, **options)
    short, long = (
        statistics.median(seconds(generate, batch, length, count, **options) for _ in range(repeats))
        for count in (SHORT, LONG)
    )
    return {"decoding": round(batch * (LONG - SHORT) / (long - short), 1), "call": round(batch * LONG / long, 1)}


def first_tokens(generate, lengths):
    times = [1e3 * seconds(generate, 1, length, 1) for length in lengths]
    return {"median": round(statistics.median(times), 1), "worst": round(max(times), 1)}


def measure(model):
    yield "first call, s", round(seconds(model.generate, 1, PROMPT, 2), 2)
    yield "model.generate, first token of 20 new lengths near 600, ms", first_tokens(model.generate, range(590, 610))
    yield "model.generate, first token of 5 new lengths near 2000, ms", first_tokens(model.generate, range(2000, 2005))
    yield "model.generate, batch 1", rates(model.generate, 1)
    keep = transformers.LogitsProcessorList([lambda ids, scores: scores])
    yield "model.generate, batch 1, a logits processor", rates(model.generate, 1, repeats=1, logits_processor=keep)
    yield from measure_decoder(model)


def measure_decoder(model):
    generate = aoquant.Decoder(model, 2048).generate
    yield "Decoder's first call, s", round(seconds(generate, 1, PROMPT, 2), 2)
    yield "Decoder, first token of 20 new lengths near 600, ms", first_tokens(generate, range(590, 610))
    for batch, names in {1: SAMPLING, 16: ["greedy"], 64: ["greedy", "top-p 0.9"]}.items():
        for name in names:
            yield f"Decoder, batch {batch}, {name}", rates(generate, batch, **SAMPLING[name])
    yield "Decoder, batch 64, greedy, 1,024 tokens in", rates(generate, 64, 1024, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--torchao-config", default="int4wo-128")
    parser.add_argument("--decoder-only", action="store_true", help="leave out model.generate")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "generate.json")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    torch.manual_seed(0)
    results = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    results |= {"shape": args.shape, "scheme": args.torchao_config}
    for name, figure in (measure_decoder if args.decoder_only else measure)(build(args.shape, args.torchao_config)):
        results[name] = figure
        print(f"{name}: {figure}", flush=True)
    args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
