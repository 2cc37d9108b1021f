"""RoPE, the paged KV cache and attention against float64."""

import pytest
import torch

from aoquant.kernels.cuda.attention.attention import PAGE_SIZE, Heads, Layer, PagedAttention, tile_tokens

HEADS = {
    "grouped": (Heads(8, 2, 128, 128**-0.5), torch.bfloat16),
    "normed": (Heads(3, 3, 64, 0.1, eps=1e-6), torch.float16),
    "odd-window": (Heads(11, 1, 72, 0.2, window=70), torch.float16),
}


def expected(heads, norms, cos_sin, qkv):
    """One sequence's queries, keys and values `[tokens, heads * head_dim]` to its attention, keys and values."""
    q, k, v = (each.double().unflatten(1, (-1, heads.head_dim)) for each in qkv)
    if norms:
        q, k = (x * (x.square().mean(2, True) + heads.eps).rsqrt() * w for x, w in zip((q, k), norms, strict=True))
    turn = torch.view_as_complex(cos_sin[: len(q), None].double())
    q, k = (torch.view_as_real(torch.complex(*x.chunk(2, 2)) * turn).transpose(2, 3).flatten(2) for x in (q, k))
    scores = torch.einsum("qhw,khw->hqk", q, k.repeat_interleave(heads.group, 1)) * heads.scale
    seen = torch.ones_like(scores, dtype=torch.bool).tril().triu(1 - (heads.window or len(q)))
    weights = scores.masked_fill(~seen, -torch.inf).softmax(2)
    out = torch.einsum("hqk,khw->qhw", weights, v.repeat_interleave(heads.group, 1))
    return out.flatten(1), torch.stack([k, v]).transpose(1, 2)


def assert_near(found, wanted):
    assert ((found - wanted).norm(dim=-1) <= 3 * torch.finfo(found.dtype).eps * wanted.norm(dim=-1)).all()


class Sequences:
    """Random inputs, and a cache of NaN with two layers and shuffled pages, the last of which is the padding's."""

    def __init__(self, heads, dtype, device, lengths):
        like, self.heads, self.device = {"dtype": dtype, "device": device}, heads, device
        angles = torch.arange(max(lengths))[:, None] * torch.rand(heads.head_dim // 2)
        self.cos_sin = torch.stack([angles.cos(), angles.sin()], 2).to(**like)
        counts = [-(-length // PAGE_SIZE) for length in lengths]
        shape = 2, sum(counts) + 1, 2, heads.num_kv_heads, PAGE_SIZE, heads.head_dim
        self.cache = torch.full(shape, torch.nan, **like)
        self.pages = [*torch.randperm(sum(counts)).split(counts), torch.tensor([sum(counts)])]
        self.tables = [torch.tensor([self.cache[0, p].data_ptr() for p in own]).to(device) for own in self.pages]
        norms = [torch.rand(heads.head_dim, **like) + 0.5 for _ in range(2 * (heads.eps is not None))]
        self.layer, self.kernels = Layer(heads, norms, self.cache.stride(0)), PagedAttention(self.cache)
        self.widths = [count * heads.head_dim for count in (heads.num_heads, heads.num_kv_heads, heads.num_kv_heads)]
        self.inputs = [torch.randn(length, sum(self.widths), **like) for length in [*lengths, 1]]
        self.wanted = [expected(heads, norms, self.cos_sin, x.split(self.widths, 1)) for x in self.inputs[:-1]]

    def token(self, index, position):
        at = max(position, 0)
        slot = self.cache[0, self.pages[index][at // PAGE_SIZE], 0, 0, at % PAGE_SIZE]
        one = torch.ones((), dtype=torch.float64).view(torch.int64).item()
        return [self.cos_sin[at].data_ptr(), slot.data_ptr(), self.tables[index].data_ptr(), position, position, 0, one]

    def check_step(self, runs, decoding, padding=0):
        """`runs` are each a sequence, its first new position, and its end."""
        places = [(index, at) for index, start, end in runs for at in range(start, end)] + [(-1, -1)] * padding
        tokens = torch.tensor([self.token(*place) for place in places], device=self.device)
        qkv = torch.stack([self.inputs[index][at] for index, at in places]).split(self.widths, 1)
        if decoding:
            y = self.kernels.decode(self.layer, qkv, tokens)
            assert torch.equal(y, self.kernels.decode(self.layer, qkv, tokens))
        else:
            size, first, tiles = tile_tokens(self.kernels.gpu, self.heads, len(places)), 0, [(0, 0)]
            for count in [*(end - start for _, start, end in runs), padding]:
                tiles += [(first + at, min(size, count - at)) for at in range(0, count, size)]
                first += count
            y = self.kernels.prefill(self.layer, qkv, tokens, torch.tensor(tiles, device=self.device))
        assert y.isfinite().all()
        assert_near(y[: len(y) - padding], torch.cat([self.wanted[index][0][start:end] for index, start, end in runs]))

    def preload(self, index, length):
        for at in range(0, length, PAGE_SIZE):
            states = self.wanted[index][1][:, :, at : min(at + PAGE_SIZE, length)]
            self.cache[1, self.pages[index][at // PAGE_SIZE], :, :, : states.shape[2]] = states

    def check_cache(self):
        for pages, (_, states) in zip(self.pages, self.wanted, strict=False):
            held = torch.cat(list(self.cache[1, pages]), 2)
            assert_near(held[:, :, : states.shape[2]], states)
            assert held[:, :, states.shape[2] :].isnan().all()
        assert self.cache[0].isnan().all()


@pytest.mark.parametrize("name", HEADS)
def test_chunks_beside_single_tokens_and_padding(marlin_device, name):
    own = Sequences(*HEADS[name], marlin_device, [3, 147, 34])
    own.check_step([(1, 0, 7), (0, 0, 1)], False, 3)
    own.check_step([(0, 1, 2), (1, 7, 145), (2, 0, 31)], False, 20)
    own.check_step([(1, 145, 146), (2, 31, 32)], False)
    own.check_step([(0, 2, 3), (1, 146, 147), (2, 32, 33)], True, 1)
    own.check_step([(2, 33, 34)], True)
    own.check_cache()


@pytest.mark.parametrize("length", [0, 512, 701])
@pytest.mark.parametrize("name", HEADS)
def test_decoding_after_a_context_that_blocks_share(marlin_device, name, length):
    heads, dtype = HEADS[name]
    own = Sequences(heads._replace(window=heads.window and 300), dtype, marlin_device, [length + 2])
    own.preload(0, length)
    for position in length, length + 1:
        own.check_step([(0, position, position + 1)], True)
    own.check_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [Heads(32, 8, 128, 0.09), Heads(28, 4, 64, 0.1, window=333)], ids=["full", "window"])
def test_long_prompts_and_many_sequences(heads):
    own = Sequences(heads, torch.bfloat16, torch.device("cuda", 0), [1301, *range(2, 42)])
    own.check_step([(0, 0, 1300), *((index, 0, index) for index in range(1, 41))], False, 50)
    own.check_step([(0, 1300, 1301), *((index, index, index + 1) for index in range(1, 41))], True, 7)
    own.check_cache()


def test_the_check_fails_on_a_wrong_page(marlin_device):
    own = Sequences(*HEADS["normed"], marlin_device, [40])
    own.preload(0, 39)
    own.tables[0][0] = own.tables[0][1]
    with pytest.raises(AssertionError):
        own.check_step([(0, 39, 40)], True)
