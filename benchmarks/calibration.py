"""How long calibration takes on a few blocks of Llama-3-8B's shapes, with random weights and 128 x 512 tokens.

python -m benchmarks.calibration [--layers 4] [--methods best gptq awq] [--on-cpu]

Each block's line gives the time that a whole model would take, so the run can be stopped early.
"""

import argparse
import statistics
import time
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from aoquant import apply_quant
from aoquant.quantize.calibration import driver, gradients

BLOCKS = 32
ON_GPU = torch.cuda.is_available()


class Clock:
    """Stands in for the progress bar, which opens before the first block and is told as each one ends."""

    def __init__(self, method):
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
            self.held = torch.cuda.memory_allocated()
        self.method, self.blocks, self.last, self.setup = method, [], 0, 0
        self.lap()

    def take_gradients(self, model, members, *args, real=gradients.at_blocks):
        """This pass comes before the first block, and grows with their number. Its head is counted as often."""
        self.setup += self.lap()
        found = real(model, members, *args)
        self.setup += (seconds := self.lap()) * BLOCKS / len(members)
        print(f"{self.method}: gradients took {seconds:.1f} s", flush=True)
        return found

    def lap(self):
        if ON_GPU:
            torch.cuda.synchronize()
        before, self.last = self.last, time.perf_counter()
        return self.last - before

    def __enter__(self):
        self.setup += self.lap()
        print(f"{self.method}: {self.setup:.1f} s before the first of {BLOCKS} blocks", flush=True)
        return self

    def __exit__(self, *error):
        pass

    def update(self):
        self.blocks.append(self.lap())
        first, *later = self.blocks  # the first also loads libraries and builds kernels
        minutes = (self.setup + first + (BLOCKS - 1) * statistics.fmean(later or [first])) / 60
        line = f"block {len(self.blocks)} took {self.blocks[-1]:.1f} s, so {minutes:.1f} minutes for {BLOCKS} blocks"
        if ON_GPU:
            line += f", peak {(torch.cuda.max_memory_allocated() - self.held) / 1e9:.1f} GB above the model"
        print(f"{self.method}: {line}", flush=True)


def measure(method, args, device):
    sizes = {"hidden_size": args.width, "intermediate_size": args.width * 7 // 2, "num_key_value_heads": 8}
    with torch.device(device):
        config = LlamaConfig(**sizes, num_hidden_layers=args.layers)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(3, config.vocab_size, (args.windows, 512))
    clock = Clock(method)
    timed = mock.patch.object(gradients, "at_blocks", clock.take_gradients)
    with mock.patch.object(driver, "progress", lambda *_: clock), timed:
        apply_quant(model, "int4wo-128", method=method, calibration=ids)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--methods", nargs="+", default=["best"])
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--on-cpu", action="store_true", help="keep the model on the CPU, as if it did not fit the GPU")
    args = parser.parse_args()
    print(f"{args.layers} blocks on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}", flush=True)
    for method in args.methods:
        measure(method, args, "cuda" if ON_GPU and not args.on_cpu else "cpu")
