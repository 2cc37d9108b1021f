"""What each rank holds after `load(tp_size=)` on the CPU, and its peak memory while loading.

torchrun --nproc-per-node 4 -m benchmarks.parallel
"""

import os
import tempfile
from pathlib import Path

import torch.distributed as dist

import aoquant
from aoquant.parallel import world
from benchmarks.loading import SCHEME, measure, write_float_model

WIDTH, LAYERS = 2048, 8


def split_bytes(model):
    return sum(weight.bytes_after for weight in aoquant.report(model).weights if weight.scheme)


def main():
    size = int(os.environ["WORLD_SIZE"])
    options = {"torchao_config": SCHEME, "device_map": "cpu"}
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        write_float_model(Path(small), 512, 1, 0)
        aoquant.load(small, tp_size=size, **options)  # imports and the process group are no part of the peak
        folder = [large]
        if dist.get_rank() == 0:
            write_float_model(Path(large), WIDTH, LAYERS, 0)
        dist.broadcast_object_list(folder)
        part, _, peak, _ = measure(lambda: aoquant.load(folder[0], tp_size=size, **options), False)
        found = [None] * size
        dist.all_gather_object(found, (split_bytes(part), peak))
        if dist.get_rank() == 0:
            whole, _, peak, _ = measure(lambda: aoquant.load(large, **options), False)
            for name, (held, most) in [("one process", (split_bytes(whole), peak)), *enumerate(found)]:
                print(f"{name}: {held / 1e6:.1f} MB of quantized layers, peak {most / 1e6:.0f} MB")
        world.leave()


if __name__ == "__main__":
    main()
