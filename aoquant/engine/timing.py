"""Timing one static batch, as SGLang's `bench_latency` does, and counting the bytes that a token reads."""

from __future__ import annotations

import contextlib
import re
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from aoquant.engine import causal, families
from aoquant.engine.engine import Engine, raise_if_failed
from aoquant.engine.pages import pages_for
from aoquant.engine.request import NOT_FINITE, Request, Sampling
from aoquant.engine.spec import Attention, GatedDelta
from aoquant.models.structure import sites
from aoquant.quantize.torchao_native import stored_bytes

_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


@dataclass(frozen=True)
class Timing:
    """Seconds for the first token, and for each of the others."""

    batch_size: int
    input_len: int
    prefill: float
    steps: list[float]

    def to_dict(self) -> dict[str, Any]:
        """Under SGLang's names. With one new token there is no decode step, and its figures are None."""
        batch, output_len, total = self.batch_size, len(self.steps) + 1, self.prefill + sum(self.steps)
        median = statistics.median(self.steps) if self.steps else None
        return {
            "batch_size": batch,
            "input_len": self.input_len,
            "output_len": output_len,
            "prefill_latency": self.prefill,
            "prefill_throughput": batch * self.input_len / self.prefill,
            "median_decode_latency": median,
            "median_decode_throughput": median and batch / median,
            "total_latency": total,
            "overall_throughput": batch * (self.input_len + output_len) / total,
        }


def clock(device: torch.device) -> float:
    """The time once the device has finished what was queued."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def random_prompts(model: Any, batch_size: int, input_len: int) -> torch.Tensor:
    highest, generator = min(10000, causal.vocabulary(model)), torch.Generator().manual_seed(0)
    return torch.randint(highest, (batch_size, input_len), generator=generator, device="cpu")


def start_batch(engine: Engine, prompts: list[list[int]], output_len: int) -> list[Request]:
    """Read every prompt afresh and pick its first token. Each `engine.step()` then decodes one for all, greedily."""
    count, length, scheduler = len(prompts), len(prompts[0]) + output_len, engine.scheduler
    if count > engine.limits.max_num_seqs:
        raise ValueError(f"{count} prompts are more than the engine's max_num_seqs, {engine.limits.max_num_seqs}.")
    if pool := scheduler.pool:
        pool.forget_prefixes()
        # The scheduler would otherwise run the requests in turns, and the steps would not be those of this batch.
        if count * (pages_for(length) + 1) > pool.capacity:
            raise torch.OutOfMemoryError(
                f"the free memory cannot hold the KV cache of {count} sequences of {length} tokens. Time fewer."
            )
    # With no sampling, a prompt that has been read waits for the others.
    requests = [Request(list(prompt), output_len, sampling=None) for prompt in prompts]
    for request in requests:
        engine.add(request)
    best, tokens = engine.next_logits(requests).max(1)
    for request, token in zip(requests, tokens.masked_fill(~best.isfinite(), NOT_FINITE).tolist(), strict=True):
        request.sampling, request.pending = Sampling(), 1
        engine.scheduler.commit(request, token)
    return requests


def finish_batch(engine: Engine, requests: list[Request]) -> None:
    while engine.busy:
        engine.step()
    for request in requests:
        raise_if_failed(request)


def time_batch(engine: Engine, batch_size: int, input_len: int, output_len: int) -> Timing:
    """Greedy decoding of random prompts, with a wait for the device around every step."""
    device, prompts = engine.model.device, random_prompts(engine.model, batch_size, input_len).tolist()
    with engine.running():
        marks = [clock(device)]
        requests = start_batch(engine, prompts, output_len)
        marks.append(clock(device))
        for _ in range(output_len - 1):
            engine.step()
            marks.append(clock(device))
        finish_batch(engine, requests)
    prefill, *steps = (end - start for start, end in pairwise(marks))
    return Timing(batch_size, input_len, prefill, steps)


def bytes_per_step(model: Any, batch_size: int) -> int:
    """The weights that one decode step must read: no tables or towers, and the experts that even routing hits."""
    text = model.config.get_text_config()
    top_k = next((value for name in _TOP_K if isinstance(value := getattr(text, name, None), int)), None)
    head = model.get_output_embeddings()
    shares = {id(parameter): 1.0 for parameter in model.parameters()}
    for site in sites(model):
        if isinstance(site.module, torch.nn.Embedding) or "tower" in (site.skip_reason or ""):
            shares[id(site.tensor)] = float(any(other.module is head for other in site.shared))
        elif top_k and site.tensor.ndim == 3 and not site.unsupported_reason:
            share = 1 - (1 - top_k / site.tensor.shape[0]) ** batch_size
            shares |= dict.fromkeys(map(id, site.module.parameters(recurse=False)), share)  # with their biases
    return round(sum(stored_bytes(parameter) * shares[id(parameter)] for parameter in model.parameters()))


def cache_bytes_per_step(model: Any, batch_size: int, length: int, fp8_kv: bool = False) -> int | None:
    """The cache that a decode step moves at `length` tokens, or None for a family that has no `ModelSpec`.

    A layer reads the keys and values within its window, also if they are another layer's. A recurrent state is read
    and written.
    """
    if families.why_not(model):
        return None
    spec, total = families.read(model), 0
    for mixer in (layer.mixer for layer in spec.layers):
        if isinstance(mixer, GatedDelta):
            total += 2 * mixer.state_bytes
        else:
            values = 2 * mixer.num_kv_heads * mixer.head_dim if isinstance(mixer, Attention) else mixer.cached_values
            total += min(length, mixer.window or length) * values * (1 if fp8_kv else spec.dtype.itemsize)
    return batch_size * total


def memory_bandwidth(device: torch.device) -> float | None:
    """A GPU's bytes a second by its data sheet: two transfers a clock over the whole bus."""
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    return 2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8 or None


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name, threads = _field("/proc/cpuinfo", "model name") or "CPU", torch.get_num_threads()
    return f"{name} with {threads} thread{'s' * (threads != 1)}" if device.type == "cpu" else str(device)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int | None:
    """Since the reset: of a GPU's tensors, or on Linux of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = _field("/proc/self/status", "VmHWM") if device.type == "cpu" else None
    return int(peak.split()[0]) * 1024 if peak else None


def _field(path: str, name: str) -> str | None:
    try:
        match = re.search(rf"^{name}\s*:\s*(.+)", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None
