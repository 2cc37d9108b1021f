"""Greedy decoding through `Decoder` on the CPU, with real weights: python -m benchmarks.cpu_decode

Each round gives the difference between calls with 68 new tokens and with 4, so the prompt is left out. It uses only the
public API, so `PYTHONPATH=OTHER_CHECKOUT python -P benchmarks/cpu_decode.py` times another version.
"""

import argparse
import statistics
import time

import torch

import aoquant

PROMPT, SHORT, LONG = 64, 4, 68


def seconds(decoder, count):
    ids, start = torch.randint(5, 4000, (1, PROMPT)), time.perf_counter()
    decoder.generate(ids, max_new_tokens=count, eos_token_id=None)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--torchao-config", default="int4wo-32")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    decoder = aoquant.Decoder(aoquant.load(args.model, torchao_config=args.torchao_config))
    seconds(decoder, SHORT)
    rates = [(LONG - SHORT) / (seconds(decoder, LONG) - seconds(decoder, SHORT)) for _ in range(args.rounds)]
    spread = f"{min(rates):.1f} to {max(rates):.1f}"
    print(f"{statistics.median(rates):.1f} tokens/s ({spread}), path {decoder.path}, {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
