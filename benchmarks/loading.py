"""Peak memory and time of loading and quantizing, for two Llama checkpoints whose sizes are ten times apart.

    python -m benchmarks.loading [--device cuda] [--width 2048] [--layers 1] [--experts 8]

Memory is the rise in the process's peak resident size (Linux), which counts mapped file pages, and on a GPU also the
peak that torch has allocated. The limit is 1.15 times the quantized model plus one float decoder layer.
"""

import argparse
import contextlib
import ctypes
import gc
import json
import platform
import re
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

import aoquant
from aoquant.checkpoint.convert import convert

SCHEME = "int4wo-128"


def write_float_model(folder, width, layers, experts):
    """Llama-3-8B's proportions in bfloat16, a shard a layer. Returns the bytes of one layer."""
    sizes = {"hidden_size": width, "num_attention_heads": width // 64, "num_key_value_heads": max(1, width // 256)}
    sizes |= {"intermediate_size": width * 7 // 2, "vocab_size": 256 * layers, "dtype": torch.bfloat16}
    if experts:
        sizes |= {"intermediate_size": width // 2, "num_local_experts": experts}
    config = transformers.AutoConfig.for_model("mixtral" if experts else "llama", num_hidden_layers=layers, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    state = revert_weight_conversion(model, model.state_dict())
    noise = torch.randn(1 << 20, dtype=torch.bfloat16) * 0.02
    files = {key: "layer" + "".join(re.findall(r"layers\.(\d+)", key)) + ".safetensors" for key in state}
    for name in set(files.values()):
        shapes = {key: state[key].shape for key in state if files[key] == name}
        tensors = {k: noise.repeat(-(-s.numel() // len(noise)))[: s.numel()].view(s) for k, s in shapes.items()}
        save_file(tensors, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return sum(parameter.nbytes for parameter in model.model.layers[0].parameters())


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(job, on_gpu):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the job could reuse freed memory that counts as resident already
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    host, gpu = resident("VmRSS"), torch.cuda.memory_allocated() if on_gpu else 0
    with HostPeak() as peak:
        start, cpu_start = time.perf_counter(), time.process_time()
        result = job()
        if on_gpu:
            torch.cuda.synchronize()
        seconds = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    return result, seconds, peak.bytes - host, torch.cuda.max_memory_allocated() - gpu if on_gpu else 0


class HostPeak:
    """The kernel's own high-water mark. Some sandboxes cannot reset it, and there the size is sampled instead."""

    def __enter__(self):
        self.bytes, self.done, self.sampler = resident("VmRSS"), threading.Event(), None
        with contextlib.suppress(OSError, TypeError):
            Path("/proc/self/clear_refs").write_text("5")
            if resident("VmHWM") < self.bytes + 2**22:
                return self
        self.sampler = threading.Thread(target=self.sample)
        self.sampler.start()
        return self

    def sample(self):
        while not self.done.wait(0.001):
            self.bytes = max(self.bytes, resident("VmRSS"))

    def __exit__(self, *_):
        self.done.set()
        if self.sampler:
            self.sampler.join()
        else:
            self.bytes = resident("VmHWM")


def run(root, device, width, layers, experts):
    source, output, on_gpu = root / "float", root / "awq", device != "cpu"
    layer = write_float_model(source, width, layers, experts)
    stream = {"torchao_config": SCHEME, "format": "awq", "device": device, "max_shard_size": layer // 2}
    jobs = {
        "load float, quantizing": lambda: aoquant.load(source, torchao_config=SCHEME, device_map=device),
        "aoquant quantize": lambda: convert(source, output, **stream),
        "load AWQ, device_map=auto": lambda: aoquant.load(output, device_map="auto" if on_gpu else device),
    }
    rows = []
    for name, job in jobs.items():
        result, seconds, host, gpu = measure(job, on_gpu)
        if isinstance(result, torch.nn.Module):
            size = aoquant.report(result).bytes_after
        del result
        rows.append({"job": name if on_gpu else name.partition(", device")[0], "layers": layers, **seconds})
        rows[-1] |= {"quantized": size, "limit": int(1.15 * size + layer), "host": host, "gpu": gpu}
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--width", type=int, default=2048, help="the hidden size, a multiple of 256")
    parser.add_argument("--layers", type=int, default=1, help="of the smaller model")
    parser.add_argument("--experts", type=int, default=0, help="make the layers mixtures of so many experts")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    rows = []
    # The first round is not counted: it imports modules, compiles kernels and starts threads.
    for index, layers in enumerate((1, args.layers, 10 * args.layers)):
        with tempfile.TemporaryDirectory() as root:
            found = run(Path(root), args.device, args.width, layers, args.experts)
        rows += found if index else []

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = torch.cuda.get_device_name() if args.device != "cpu" else cpu[1] if cpu else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, {SCHEME}, width {args.width}; sizes in MB")
    print(f"{'job':28}{'layers':>7}{'quantized':>10}{'limit':>8}{'host':>8}{'GPU':>8}{'seconds':>9}{'CPU time':>9}")
    for row in sorted(rows, key=lambda row: row["job"]):
        sizes = "".join(f"{row[key] / 1e6:8.0f}" for key in ("quantized", "limit", "host", "gpu"))
        verdict = "" if max(row["host"], row["gpu"]) <= row["limit"] else "  over the limit"
        times = f"{row['seconds']:9.2f}{row['cpu_seconds']:9.2f}"
        print(f"{row['job']:28}{row['layers']:7}  {sizes}{times}{verdict}")
    if args.output:
        settings = {name: getattr(args, name) for name in ("device", "width", "experts")}
        args.output.write_text(json.dumps({"hardware": hardware, **settings, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
