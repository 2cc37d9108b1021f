"""How long calibration takes on a few blocks of Llama-3-8B's shapes, with random weights and 128 x 512 tokens.

python -m benchmarks.calibration [--layers 4] [--methods best gptq awq] [--on-cpu]
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from aoquant import apply_quant

BLOCKS = 32


def measure(method, args, device):
    sizes = {"hidden_size": args.width, "intermediate_size": args.width * 7 // 2, "num_key_value_heads": 8}
    with torch.device(device):
        config = LlamaConfig(**sizes, num_hidden_layers=args.layers)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(3, config.vocab_size, (args.windows, 512))
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    start = time.perf_counter()
    apply_quant(model, "int4wo-128", method=method, calibration=ids)
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    extra = f", peak {(torch.cuda.max_memory_allocated() - held) / 1e9:.1f} GB above the model" if on_gpu else ""
    print(f"{method}: {seconds:.1f} s, so {seconds / args.layers * BLOCKS / 60:.1f} minutes for {BLOCKS} blocks{extra}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--methods", nargs="+", default=["best"])
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--on-cpu", action="store_true", help="keep the model on the CPU, as if it did not fit the GPU")
    args = parser.parse_args()
    print(f"{args.layers} blocks on {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'}")
    for method in args.methods:
        measure(method, args, "cuda" if torch.cuda.is_available() and not args.on_cpu else "cpu")
