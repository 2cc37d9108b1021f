"""How long `apply_quant` takes, and how much memory it adds, on a Llama-3-8B with random weights.

python -m benchmarks.apply [--layers 32] [--torchao-config int4wo-128 int8wo fp8wo]
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from aoquant import apply_quant, report


def measure(string, layers, device):
    config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, num_hidden_layers=layers)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    on_gpu = device == "cuda"
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    start = time.perf_counter()
    apply_quant(model, string)
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    sizes = report(model)
    extra = f", peak {(torch.cuda.max_memory_allocated() - held) / 1e6:.0f} MB above the float model" if on_gpu else ""
    print(f"{string}: {seconds:.2f} s, {sizes.bytes_before / 1e9:.2f} GB to {sizes.bytes_after / 1e9:.2f} GB{extra}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--torchao-config", nargs="+", default=["int4wo-128", "int8wo", "fp8wo"])
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{args.layers} layers on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    for string in args.torchao_config:
        measure(string, args.layers, device)
