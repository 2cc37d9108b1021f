"""The latent attention mixer against float64, which makes each head's keys and values as the model does."""

import math
from typing import NamedTuple

import pytest
import torch
from torch import nn

import aoquant
from aoquant.engine.fused import latent
from aoquant.engine.spec import LatentAttention, Rope
from aoquant.kernels.cuda.attention.attention import PAGE_SIZE, TOKEN
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual
from aoquant.nn.tensor import QuantTensor


class Sizes(NamedTuple):
    hidden: int
    heads: int
    q_rank: int
    rank: int
    nope: int
    rope: int
    value: int
    interleaved: bool
    dtype: torch.dtype = torch.bfloat16
    plus_one: bool = False


TINY = Sizes(64, 3, 32, 32, 8, 8, 24, True)
ODD = Sizes(64, 35, 0, 136, 40, 24, 8, False, torch.float16, plus_one=True)
GLM = Sizes(2048, 20, 768, 512, 192, 64, 256, True)
DEEPSEEK = Sizes(1024, 128, 1536, 512, 128, 64, 128, True)
DEEPSEEK_LITE = Sizes(2048, 16, 0, 512, 128, 64, 128, False, torch.float16)


def make_spec(sizes, device, scheme=None):
    like = {"dtype": sizes.dtype, "device": device}

    def linear(inputs, outputs, bias=False):
        layer = nn.Linear(inputs, outputs, bias, **like).requires_grad_(False)
        nn.init.normal_(layer.weight, std=inputs**-0.5)
        return layer

    q_down = linear(sizes.hidden, sizes.q_rank, bias=True) if sizes.q_rank else None
    q_norm = Norm(torch.rand(sizes.q_rank, **like) + 0.5, 1e-5) if sizes.q_rank else None
    q_up = linear(sizes.q_rank or sizes.hidden, sizes.heads * (sizes.nope + sizes.rope))
    kv_down = linear(sizes.hidden, sizes.rank + sizes.rope, bias=True)
    kv_norm = Norm(torch.rand(sizes.rank, **like) + (0.5 - sizes.plus_one), 1e-2, sizes.plus_one)
    kv_up = linear(sizes.rank, sizes.heads * (sizes.nope + sizes.value))
    if scheme:
        layers = nn.ModuleList(filter(None, [q_down, q_up, kv_down, kv_up]))
        aoquant.apply_quant(layers, scheme)
        assert all(type(layer.weight) is QuantTensor for layer in layers)
    rope, scale = Rope(None, sizes.rope, interleaved=sizes.interleaved), (sizes.nope + sizes.rope) ** -0.5
    layers = q_down, q_norm, q_up, kv_down, kv_norm, kv_up, None
    return LatentAttention(*layers, sizes.heads, sizes.nope, sizes.value, scale, rope)


def query_scale(position):
    return 1 + position % 3 / 8


def normed(norm, x):
    return x * (x.square().mean(1, True) + norm.eps).rsqrt() * (norm.weight.double() + norm.plus_one)


def expected(spec, norm, cos_sin, x):
    """One sequence's attention, and what it leaves in the cache."""

    def linear(layer, x):
        weight = layer.weight.dequantize() if type(layer.weight) is QuantTensor else layer.weight
        return x @ weight.double().T + (0 if layer.bias is None else layer.bias.double())

    def turned(x):
        pairs = (x[..., ::2], x[..., 1::2]) if spec.rope.interleaved else x.chunk(2, 2)
        product = torch.complex(*pairs) * torch.view_as_complex(cos_sin[: len(x), None].double())
        return torch.cat([product.real, product.imag], 2)

    x, nope = normed(norm, x.double()), spec.nope_dim
    q = linear(spec.q_up, normed(spec.q_norm, linear(spec.q_down, x)) if spec.q_down else x)
    q = q.unflatten(1, (spec.num_heads, -1)) * query_scale(torch.arange(len(x), device=x.device))[:, None, None]
    kv = linear(spec.kv_down, x)
    latents, rotary = normed(spec.kv_norm, kv[:, : -spec.rope.dim]), turned(kv[:, None, -spec.rope.dim :])[:, 0]
    kv = linear(spec.kv_up, latents).unflatten(1, (spec.num_heads, -1))
    scores = torch.einsum("qhw,khw->hqk", q[..., :nope], kv[..., :nope])
    scores += torch.einsum("qhw,kw->hqk", turned(q[..., nope:]), rotary)
    unseen = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
    weights = (scores * spec.scale).masked_fill(unseen, -torch.inf).softmax(2)
    return torch.einsum("hqk,khw->qhw", weights, kv[..., nope:]).flatten(1), torch.cat([latents, rotary], 1)


def assert_near(found, wanted):
    """About ten roundings, each of up to eps / 2, lie between the residual and the result, and add in squares."""
    assert ((found - wanted).norm(dim=-1) <= 3 * torch.finfo(found.dtype).eps * wanted.norm(dim=-1)).all()


class Sequences:
    """Random inputs, and a cache of NaN with two layers and shuffled pages, the last of which is the padding's."""

    def __init__(self, sizes, device, lengths, scheme=None):
        torch.manual_seed(0)
        like, self.device = {"dtype": sizes.dtype, "device": device}, device
        self.spec, self.norm = make_spec(sizes, device, scheme), Norm(torch.rand(sizes.hidden, **like) + 0.5, 1e-6)
        angles = torch.arange(max(lengths))[:, None] * torch.rand(sizes.rope // 2)
        self.cos_sin = torch.stack([angles.cos(), angles.sin()], 2).to(**like)
        counts = [-(-length // PAGE_SIZE) for length in lengths]
        self.cache = torch.full((2, sum(counts) + 1, latent.page_bytes(self.spec) // 2), torch.nan, **like)
        self.pages = [*torch.randperm(sum(counts)).split(counts), torch.tensor([sum(counts)])]
        self.addresses = [[self.cache[0, page].data_ptr() for page in own] for own in self.pages]
        self.tables = [torch.tensor(own, device=device) for own in self.addresses]
        self.kernels = latent.Kernels(self.cache)
        self.mixer = latent.Mixer(self.spec, self.kernels, self.cache[0].nbytes)
        self.inputs = [torch.randn(length, sizes.hidden, **like) for length in [*lengths, 1]]
        self.wanted = [expected(self.spec, self.norm, self.cos_sin, x) for x in self.inputs[:-1]]

    def token(self, index, position, earlier_rows):
        at = max(position, 0)
        fields = {
            "cos_sin": self.cos_sin[at].data_ptr(),
            "slot": self.addresses[index][at // PAGE_SIZE] + at % PAGE_SIZE * latent.slot_bytes(self.spec),
            "pages": self.tables[index].data_ptr(),
            "position": position,
            "last_seen": position,
            "earlier_rows": earlier_rows,
            "query_scale": torch.tensor(query_scale(at), dtype=torch.float64).view(torch.int64).item(),
        }
        return [fields[name] for name in TOKEN.fields]

    def check_step(self, runs, decoding, padding=0):
        """`runs` are each a sequence, its first new position, and its end."""
        places = [(index, at, (at - start) * decoding) for index, start, end in runs for at in range(start, end)]
        places += [(-1, -1, 0)] * padding
        rows = torch.tensor([self.token(*place) for place in places], device=self.device)
        residual = Residual(torch.stack([self.inputs[index][at] for index, at, _ in places]))
        size, first, tiles = latent.tile_tokens(self.spec, self.kernels.gpu, len(places)), 0, [(0, 0)]
        for count in [*(end - start for _, start, end in runs), padding]:
            tiles += [(first + at, min(size, count - at)) for at in range(0, count, size)]
            first += count
        tiles = None if decoding else torch.tensor(tiles, device=self.device)
        drafts = any(earlier_rows for *_, earlier_rows in places)
        _, y = self.mixer(residual, self.norm, rows, tiles, drafts=drafts)
        assert y.isfinite().all()
        assert_near(y[: len(y) - padding], torch.cat([self.wanted[index][0][start:end] for index, start, end in runs]))
        if y.is_cuda:
            assert torch.equal(y, self.mixer(residual, self.norm, rows, tiles, drafts=drafts)[1])

    def preload(self, index, length):
        for at in range(0, length, PAGE_SIZE):
            slots = self.wanted[index][1][at : min(at + PAGE_SIZE, length)].flatten()
            self.cache[1, self.pages[index][at // PAGE_SIZE], : len(slots)] = slots

    def check_cache(self):
        for pages, (_, slots) in zip(self.pages, self.wanted, strict=False):
            held = torch.cat(latent.read(self.spec, self.cache[1, pages].view(torch.uint8), self.cache.dtype), 2)[0]
            assert_near(held[: len(slots)], slots)
            assert held[len(slots) :].isnan().all()
        assert self.cache[0].isnan().all()


def test_chunks_beside_single_tokens_and_padding(marlin_device):
    own = Sequences(TINY, marlin_device, [3, 147, 34])
    own.check_step([(1, 0, 7), (0, 0, 1)], False, 3)
    own.check_step([(0, 1, 2), (1, 7, 139), (2, 0, 31)], False, 20)
    own.check_step([(0, 2, 3), (1, 139, 147), (2, 31, 33)], True, 1)
    own.check_step([(2, 33, 34)], True)
    own.check_cache()


@pytest.mark.parametrize("length", [0, 64, 701])
def test_decoding_after_a_context_that_blocks_share(marlin_device, length):
    own = Sequences(TINY, marlin_device, [length + 2])
    own.preload(0, length)
    for position in length, length + 1:
        own.check_step([(0, position, position + 1)], True)
    own.check_cache()


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [ODD, GLM._replace(hidden=64)], ids=["odd", "GLM"])
def test_other_sizes(marlin_device, sizes):
    own = Sequences(sizes, marlin_device, [72, 7])
    own.preload(0, 30)
    own.check_step([(1, 0, 1), (0, 30, 65)], False, 1)
    own.check_step([(0, 65, 66)], True)
    own.check_step([(0, 66, 67), (1, 1, 2)], True)
    own.check_step([(1, 2, 5)], True, 1)
    own.check_step([(0, 67, 72), (1, 5, 7)], True)
    own.check_cache()


@pytest.mark.parametrize(
    "scheme", ["int4wo-32", *(pytest.param(s, marks=pytest.mark.slow) for s in ("int8dq", "fp8wo"))]
)
def test_quantized_weights(marlin_device, scheme):
    own = Sequences(TINY, marlin_device, [12], scheme)
    own.check_step([(0, 0, 9)], False)
    own.check_step([(0, 9, 11)], True)
    own.check_step([(0, 11, 12)], True)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [GLM, DEEPSEEK, DEEPSEEK_LITE, ODD], ids=["GLM", "DeepSeek", "lite", "odd"])
@pytest.mark.parametrize("step", ["prompts", "decode"])
def test_long_contexts_and_many_sequences(sizes, step):
    length = 2400 if sizes is GLM else 700
    own = Sequences(sizes, torch.device("cuda", 0), [length + 12, *range(2, 42)])
    if step == "prompts":
        own.check_step([(0, 0, 301), *((index, 0, index) for index in range(1, 41))], False, 50)
        own.check_step([*((index, index, index + 1) for index in range(1, 41)), (0, 301, length + 12)], False)
    else:
        for index in range(41):
            own.preload(index, index or length)
        own.check_step([(0, length, length + 1)], True)
        own.check_step([(0, length + 1, length + 3)], True)
        own.check_step([(0, length + 3, length + 11)], True, 8)
        own.check_step([(0, length + 11, length + 12), *((index, index, index + 1) for index in range(1, 41))], True, 7)
    own.check_cache()


def test_sums_fade_where_later_scores_are_far_higher(marlin_device):
    """Random scores seldom outgrow the softmax's slack. These rise in even heads, fall in odd ones, and are exact."""
    sizes, length = DEEPSEEK_LITE if marlin_device.type == "cuda" else TINY, 300
    own, at = Sequences(sizes, marlin_device, [length]), torch.arange(length, device=marlin_device)
    own.cos_sin[:, :, 0], own.cos_sin[:, :, 1] = 1, 0
    q = own.cache.new_zeros(length, sizes.heads, sizes.nope + sizes.rope)
    kv = own.cache.new_empty(length, sizes.rank + sizes.rope).normal_()
    q[:, ::2, sizes.nope], q[:, 1::2, sizes.nope] = 1, -1
    kv[:, sizes.rank] = at // 8 * 2 ** round(-math.log2(own.spec.scale))
    rows = torch.tensor([own.token(0, position, 0) for position in range(length)], device=marlin_device)
    size = latent.tile_tokens(own.spec, own.kernels.gpu, length)
    tiles = torch.tensor([(first, min(size, length - first)) for first in range(0, length, size)], device=marlin_device)
    prompt = own.kernels(own.mixer._layer, q.flatten(1), kv, rows, tiles)
    decoded = own.kernels(own.mixer._layer, q[-1:].flatten(1), kv[-1:], rows[-1:], None)

    scores = q[:, :, sizes.nope].T.double()[:, :, None] * kv[:, sizes.rank].double() * query_scale(at)[:, None]
    weights = (scores * own.spec.scale).masked_fill(at[:, None] < at, -torch.inf).softmax(2)
    values = normed(own.spec.kv_norm, kv[:, : sizes.rank].double()) @ own.spec.kv_up.weight.double().T
    wanted = torch.einsum("hqk,khw->qhw", weights, values.unflatten(1, (sizes.heads, -1))[..., sizes.nope :]).flatten(1)
    assert_near(prompt, wanted)
    assert_near(decoded, wanted[-1:])


def test_the_check_fails_on_a_wrong_page(marlin_device):
    own = Sequences(TINY, marlin_device, [40])
    own.preload(0, 39)
    own.tables[0][0] = own.tables[0][1]
    with pytest.raises(AssertionError):
        own.check_step([(0, 39, 40)], True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rank": 1024}, "kv_lora_rank that 8 divides, of at most 512, not 1024"),
        ({"rope": 4}, "qk_rope_head_dim that 8 divides, of at most 64, not 4"),
        ({"nope": 264}, "qk_nope_head_dim"),
        ({"value": 12}, "v_head_dim that 8 divides, not 12"),
        ({"q_rank": 12}, "q_lora_rank"),
    ],
)
def test_sizes_past_the_limits_are_refused(change, words):
    assert words in latent.why_not(make_spec(TINY._replace(**change), "meta"))


def test_options_that_the_kernels_lack_are_refused():
    spec = make_spec(DEEPSEEK, "meta")
    assert latent.why_not(spec) is None
    assert "fp8" in latent.why_not(spec, fp8=True)
    assert "positive" in latent.why_not(spec._replace(scale=0.0))
    assert "bias" in latent.why_not(spec._replace(kv_up=spec.kv_down))
    with pytest.raises(ValueError, match="fp8 KV cache"):
        latent.Mixer(spec, None, 0, fp8=True)
