"""The attention kernels alone, on the heads of today's models: `python -m benchmarks.attention`.

Each figure is for one layer, from a CUDA graph of several layers that have their own pages.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from aoquant.kernels.cuda.attention.attention import TOKEN, Layer, PagedAttention, tile_tokens
from aoquant.kernels.cuda.attention.heads import PAGE_SIZE, HeadNorm, Heads

_PLUS_ONE, _PLAIN = HeadNorm(1e-6, plus_one=True), HeadNorm(1e-6)
_QWEN, _GEMMA = (_PLUS_ONE, _PLUS_ONE, None), (_PLAIN, _PLAIN, HeadNorm(1e-6, weighted=False))
HEADS = {
    "Llama-3-8B": Heads(32, 8, 128, 128**-0.5, 128, hidden_size=4096),
    "Llama-3.2-1B": Heads(32, 8, 64, 64**-0.5, 64, hidden_size=2048),
    "Qwen3.5-9B": Heads(16, 4, 256, 1 / 16, 64, norms=_QWEN, gated=True, hidden_size=4096),
    "Qwen3.6-35B-A3B": Heads(16, 2, 256, 1 / 16, 64, norms=_QWEN, gated=True, hidden_size=2048),
    "Gemma-4-26B, window": Heads(16, 8, 256, 1 / 16, 256, 1024, _GEMMA, hidden_size=2816),
    "Gemma-4-26B, full": Heads(16, 2, 512, 1 / 16, 512, norms=_GEMMA, hidden_size=2816),
    "gpt-oss-20b, full": Heads(64, 8, 64, 1 / 8, 64, sinks=True, hidden_size=2880),
}


class Step:
    """Each of `batch` sequences has `cached` tokens in its pages, and `new` more."""

    def __init__(self, heads: Heads, batch: int, cached: int, new: int = 1, prompt: bool = False) -> None:
        self.heads, self._prompt, self._drafts = heads, prompt, new > 1
        like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
        pages = -(-(cached + new) // PAGE_SIZE)
        self.layers = 4 if prompt else max(2, min(24, 10**9 // (batch * pages * heads.page_bytes)))
        self.read_bytes = batch * min(cached, heads.window or cached) * heads.page_bytes // PAGE_SIZE
        self.flops = 4 * heads.num_heads * heads.head_dim * batch
        self.flops *= sum(min(at + 1, heads.window or at + 1) for at in range(cached, cached + new))

        self._cache = like.new_empty(self.layers, batch * pages, heads.page_bytes // 2).normal_(
            0, 0.1 if heads.fp8 else 1
        )
        self._cos_sin = like.new_empty(new, heads.rope_dim).uniform_(-1, 1)
        table = self._cache.data_ptr() + torch.arange(batch * pages).view(batch, pages) * heads.page_bytes
        self._table, index = table.cuda(), torch.arange(new).expand(batch, new)
        positions = cached + index
        fields = {
            "cos_sin": self._cos_sin.data_ptr() + index * heads.rope_dim * 2,
            "slot": table.gather(1, positions // PAGE_SIZE) + positions % PAGE_SIZE * heads.slot_bytes,
            "pages": (self._table.data_ptr() + torch.arange(batch)[:, None] * pages * 8).expand(batch, new),
            "position": positions,
            "last_seen": positions,
            "earlier_rows": index,
            "query_scale": torch.ones(batch, new, dtype=torch.float64).view(torch.int64),
        }
        self._tokens = torch.stack([fields[name] for name in TOKEN.fields], 2).flatten(0, 1).cuda()

        widths = [heads.num_heads * heads.head_dim * (1 + heads.gated), *[heads.num_kv_heads * heads.head_dim] * 2]
        self._qkv = like.new_empty(batch * new, sum(widths)).normal_().split(widths, 1)
        self._weights = [like.new_full((heads.head_dim,), 0.5)] * 3, like.new_zeros(heads.num_heads)
        self._kernels = PagedAttention(like)
        size = tile_tokens(self._kernels.gpu, heads, batch * new)
        starts = range(0, new, size)[::-1]
        self._tiles = torch.tensor([(i * new + at, min(size, new - at)) for at in starts for i in range(batch)]).cuda()

    def __call__(self) -> None:
        for index in range(self.layers):
            layer = Layer(self.heads, index * self._cache.stride(0) * 2, *self._weights)
            if self._prompt:
                self._kernels.prefill(layer, self._qkv, self._tokens, self._tiles)
            else:
                self._kernels.decode(layer, self._qkv, self._tokens, self._drafts)

    def report(self) -> str:
        seconds = seconds_of(self) / self.layers
        compute_bound = self._prompt and self._drafts
        rate = (
            f"{self.flops / seconds / 1e12:.0f} TFLOP/s"
            if compute_bound
            else f"{self.read_bytes / seconds / 1e12:.2f} TB/s"
        )
        return f"{seconds * 1e6:8.2f} µs  {rate}"


def seconds_of(run: Callable[[], None], repeats: int = 9) -> float:
    """The median of the replays of its graph, which are queued together."""
    run()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        run()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return sorted(map(torch.cuda.Event.elapsed_time, events, events[1:]))[repeats // 2] / 1e3


def main() -> None:
    print(torch.cuda.get_device_name())
    cases = [(1, 192, 1), (1, 192, 4), (1, 8192, 1), (1, 8192, 4), (1, 32000, 1), (16, 192, 1), (256, 1500, 1)]
    for name, heads in HEADS.items():
        for fp8 in False, True:
            for batch, cached, new in [*cases, (1, 0, 2048)]:
                step = Step(heads._replace(fp8=fp8), batch, cached, new, prompt=not cached)
                print(f"{name:20} {'fp8' if fp8 else 'bf16':4} {batch:3} x ({cached:5} + {new:4}) {step.report()}")


if __name__ == "__main__":
    main()
