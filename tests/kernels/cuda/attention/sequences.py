"""Random sequences in a paged KV cache, and their attention in float64."""

import torch

from aoquant.kernels.cuda.attention import fp8_cache
from aoquant.kernels.cuda.attention.attention import Layer, PagedAttention, tile_tokens
from aoquant.kernels.cuda.attention.heads import PAGE_SIZE


def normed(x, norm, weight):
    if norm is None:
        return x
    x = x * (x.square().mean((1, 2) if norm.wide else 2, True) + norm.eps).rsqrt()
    return x * (weight.double().view(-1, x.shape[2]) + norm.plus_one) if norm.weighted else x


def turned(x, heads, cos_sin):
    first, rest = x.split([heads.rope_dim, heads.head_dim - heads.rope_dim], 2)
    if not heads.rope_dim:
        return rest
    pairs = first.unflatten(2, (-1, 2)) if heads.interleaved else first.unflatten(2, (2, -1)).transpose(2, 3)
    pairs = torch.view_as_real(
        torch.complex(*pairs.unbind(3)) * torch.view_as_complex(cos_sin[: len(x), None].double())
    )
    return torch.cat([(pairs if heads.interleaved else pairs.transpose(2, 3)).flatten(2), rest], 2)


def attended(heads, queries, states, positions, last_seen, sinks):
    keys, values = states.double().repeat_interleave(heads.group, 1)
    scores = torch.einsum("qhw,hkw->hqk", queries, keys) * heads.scale
    if heads.soft_cap:
        scores = (scores / heads.soft_cap).tanh() * heads.soft_cap
    at = torch.arange(keys.shape[1], device=keys.device)
    seen = (at <= last_seen[:, None]) & (at > positions[:, None] - (heads.window or len(at)))
    extra = sinks.double() if heads.sinks else scores.new_full((heads.num_heads,), -torch.inf)
    scores = torch.cat([scores.masked_fill(~seen, -torch.inf), extra[:, None, None].expand(-1, len(queries), 1)], 2)
    return torch.einsum("hqk,hkw->qhw", scores.softmax(2)[..., :-1], values)


def assert_near(found, wanted, eps):
    assert ((found - wanted).norm(dim=-1) <= eps * wanted.norm(dim=-1)).all()


class Sequences:
    """The cache is full of NaN, and has two layers and shuffled pages, the last of which is the padding's."""

    def __init__(self, heads, dtype, device, lengths):
        like, self.heads, self.dtype, self.device = {"dtype": dtype, "device": device}, heads, dtype, device
        angles = torch.arange(max(lengths))[:, None] * torch.rand(heads.rope_dim // 2)
        self.cos_sin = torch.stack([angles.cos(), angles.sin()], 2).to(**like)
        self.query_scales = 1 + torch.arange(max(lengths), dtype=torch.float64) % 3 / 8
        self.last_seen = [torch.arange(length) for length in lengths]
        counts = [-(-length // PAGE_SIZE) for length in lengths]
        self.cache = torch.full((2, sum(counts) + 1, heads.page_bytes), 255, dtype=torch.uint8, device=device)
        self.pages = [*torch.randperm(sum(counts)).split(counts), torch.tensor([sum(counts)])]
        self.tables = [(self.cache.data_ptr() + own * heads.page_bytes).to(device) for own in self.pages]

        sizes = [count * heads.head_dim for count in (heads.num_heads, heads.num_kv_heads, heads.num_kv_heads)]
        norms = [
            torch.rand(size if norm.wide else heads.head_dim, **like) + (0.5 - norm.plus_one)
            if norm and norm.weighted
            else None
            for norm, size in zip(heads.norms, sizes, strict=True)
        ]
        sinks = torch.randn(heads.num_heads, device=device).add(2).to(torch.float32 if heads.float32_sinks else dtype)
        self.layer, self.kernels = Layer(heads, self.cache.stride(0), norms, sinks), PagedAttention(self.cos_sin)
        self.widths = [sizes[0] * (1 + heads.gated), *sizes[1:]]
        self.inputs = [torch.randn(length, sum(self.widths), **like) for length in [*lengths, 1]]
        self.prepared = [self._prepare(x) for x in self.inputs[:-1]]

    def _prepare(self, x):
        """The queries, the gates, and the keys and values as `[2, num_kv_heads, tokens, head_dim]`."""
        heads, (q, k, v) = self.heads, x.double().split(self.widths, 1)
        q, *gates = q.unflatten(1, (heads.num_heads, -1, heads.head_dim)).unbind(2)
        qkv = q, *(each.unflatten(1, (-1, heads.head_dim)) for each in (k, v))
        q, k, v = map(normed, qkv, heads.norms, self.layer.norms)
        q = turned(q, heads, self.cos_sin) * self.query_scales[: len(q), None, None].to(self.device)
        gate = gates[0].sigmoid() if gates else torch.ones_like(q)
        return q, gate, torch.stack([turned(k, heads, self.cos_sin), v]).transpose(1, 2)

    def held(self, index):
        return self.heads.read(self.cache[1, self.pages[index]], self.dtype)

    def expected(self, index, start, end):
        """A last bit can tip an fp8 code, so that cache is taken as it is, and `check_cache` vouches for it."""
        queries, gates, states = self.prepared[index]
        states = (self.held(index) if self.heads.fp8 else states)[:, :, :end]
        places = torch.arange(start, end, device=self.device), self.last_seen[index][start:end].to(self.device)
        return (attended(self.heads, queries[start:end], states, *places, self.layer.sinks) * gates[start:end]).flatten(
            1
        )

    def token(self, index, position, earlier_rows):
        at, table = max(position, 0), self.tables[index]
        page = self.cache.data_ptr() + int(self.pages[index][at // PAGE_SIZE]) * self.heads.page_bytes
        addresses = self.cos_sin[at].data_ptr(), page + at % PAGE_SIZE * self.heads.slot_bytes, table.data_ptr()
        last_seen = -1 if position < 0 else int(self.last_seen[index][at])
        return [*addresses, position, last_seen, earlier_rows, self.query_scales[at].view(torch.int64).item()]

    def step(self, runs, decoding, padding=0, drafts=False):
        """A function that runs the step for a layer. A run is a sequence, its first new position, and its end."""
        places = [(index, at, (at - start) * drafts) for index, start, end in runs for at in range(start, end)]
        places += [(-1, -1, 0)] * padding
        tokens = torch.tensor([self.token(*place) for place in places], device=self.device)
        qkv = torch.stack([self.inputs[index][at] for index, at, _ in places]).split(self.widths, 1)
        size, first, tiles = tile_tokens(self.kernels.gpu, self.heads, len(places)), 0, [(0, 0)]
        for count in [*(end - start for _, start, end in runs), padding]:
            tiles += [(first + at, min(size, count - at)) for at in range(0, count, size)]
            first += count
        tiles = torch.tensor(tiles, device=self.device)

        def run(layer):
            own = qkv if layer.heads.own_kv else qkv[:1]
            if decoding:
                return self.kernels.decode(layer, own, tokens, drafts)
            return self.kernels.prefill(layer, own, tokens, tiles)

        return run

    def check_step(self, runs, decoding, padding=0, drafts=False, shared=False):
        """With `shared`, a layer that has no keys and values of its own follows, and must give the same."""
        run = self.step(runs, decoding, padding, drafts)
        y = run(self.layer)
        real = len(y) - padding
        assert y.isfinite().all()
        assert_near(y[:real], torch.cat([self.expected(*each) for each in runs]), 3 * torch.finfo(self.dtype).eps)
        if shared:
            assert torch.equal(y[:real], run(self.layer._replace(heads=self.heads._replace(own_kv=False)))[:real])
        elif decoding:
            assert torch.equal(y[:real], run(self.layer)[:real])

    def preload(self, index, length):
        heads, count = self.heads, -(-length // PAGE_SIZE)
        states = self.prepared[index][2][:, :, :length].to(self.dtype)
        states = torch.nn.functional.pad(states, (0, 0, 0, count * PAGE_SIZE - length), value=torch.nan)
        parts = states.unflatten(2, (count, PAGE_SIZE)).movedim(2, 0).contiguous()
        if heads.fp8:
            codes, scales = fp8_cache.quantize(parts.transpose(1, 2))
            codes = torch.nn.functional.pad(codes.view(torch.uint8), (0, heads.slot_bytes - heads.head_dim), value=255)
            scales = scales.unflatten(3, (2, 8)).movedim(4, 2).flatten(2).contiguous()
            parts = torch.cat([codes.flatten(2), scales.view(torch.uint8)], 2)
        self.cache[1, self.pages[index][:count]] = parts.view(torch.uint8).flatten(1)

    def drop_before_window(self, index, position):
        """Pages that the window has left become the padding's."""
        if self.heads.window:
            self.tables[index][: max(0, position - self.heads.window + 1) // PAGE_SIZE] = self.tables[-1][0]

    def check_cache(self):
        eps = torch.finfo(torch.float8_e4m3fn).eps / 2 if self.heads.fp8 else 3 * torch.finfo(self.dtype).eps
        for index, (_, _, states) in enumerate(self.prepared):
            held, unwritten = self.held(index).tensor_split([states.shape[2]], 2)
            assert_near(held, states, eps)
            assert unwritten.isnan().all()
        assert (self.cache[0] == 255).all()
