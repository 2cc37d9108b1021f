"""Rotary, the cache and attention against float64."""

import pytest
import torch

from aoquant import kernels
from aoquant.kernels.cuda.attention.attention import AttentionKernels, Heads, Layer, prompt_mask

HEADS = {
    "grouped": (Heads(8, 2, 128, 128**-0.5), torch.bfloat16),
    "normed": (Heads(3, 3, 64, 0.1, epsilon=1e-6), torch.float16),
    "odd-window": (Heads(11, 1, 72, 0.2, window=300), torch.float16),
}


def expected(heads, norms, turns, inputs):
    """One row's queries, keys and values `[tokens, heads * width]` to its attention, and its keys and values."""
    q, k, v = (each.double().unflatten(1, (-1, heads.width)) for each in inputs)
    if norms:
        q, k = (x * (x.square().mean(2, True) + heads.epsilon).rsqrt() * w for x, w in zip((q, k), norms, strict=True))
    turn = torch.view_as_complex(turns[: len(q), None].double())
    q, k = (torch.view_as_real(torch.complex(*x.chunk(2, 2)) * turn).transpose(2, 3).flatten(2) for x in (q, k))
    scores = torch.einsum("qhw,khw->hqk", q, k.repeat_interleave(heads.group, 1)) * heads.scale
    seen = torch.ones_like(scores, dtype=torch.bool).tril().triu(1 - (heads.window or len(q)))
    weights = scores.masked_fill(~seen, -torch.inf).softmax(2)
    out = torch.einsum("hqk,khw->qhw", weights, v.repeat_interleave(heads.group, 1))
    return out.flatten(1), torch.stack([k, v]).transpose(1, 2)


def assert_near(found, wanted):
    assert ((found - wanted).norm(dim=-1) <= 3 * torch.finfo(found.dtype).eps * wanted.norm(dim=-1)).all()


@pytest.mark.parametrize(("starts", "length"), [([0], 1), ([0, 130, 37], 131), ([0], 700), ([0], 520)])
@pytest.mark.parametrize("name", HEADS)
def test_a_prompt_and_then_single_tokens(marlin_device, name, starts, length):
    (heads, dtype), rows, total = HEADS[name], len(starts), length + 3
    like = {"dtype": dtype, "device": marlin_device}
    angles = torch.arange(total)[:, None] * torch.rand(heads.width // 2)
    turns = torch.stack([angles.cos(), angles.sin()], 2).to(**like)
    norms = [torch.rand(heads.width, **like) + 0.5 for _ in range(2 * (heads.epsilon is not None))]
    layer = Layer(heads, norms, torch.full((rows + 1, 2, heads.keys, total, heads.width), torch.nan, **like))
    own = AttentionKernels(kernels.named("marlin").describe(0), turns)
    widths = [count * heads.width for count in (heads.queries, heads.keys, heads.keys)]
    x, starts = torch.randn(rows, total, sum(widths), **like), torch.tensor(starts, device=marlin_device)

    prompt = x[:, :length].flatten(0, 1).split(widths, 1)
    outs = [
        own.prefill(layer, prompt, starts, prompt_mask(starts, length, heads.window, bool(starts.any()))).view(
            rows, length, -1
        )
    ]
    assert outs[0].isfinite().all()
    for column in range(length, total):
        arguments = layer, x[:, column].split(widths, 1), starts, starts.new_tensor([column])
        outs.append(own.attend(*arguments)[:, None])
        assert torch.equal(outs[-1][:, 0], own.attend(*arguments))

    for row, start in enumerate(starts.tolist()):
        out, states = expected(heads, norms, turns, x[row, start:].split(widths, 1))
        assert_near(torch.cat(outs, 1)[row, start:], out)
        assert_near(layer.cache[row, :, :, start:], states)
    assert layer.cache[rows].isnan().all()
