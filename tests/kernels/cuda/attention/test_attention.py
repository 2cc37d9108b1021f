"""The norms, RoPE, the paged KV cache and attention against float64."""

from dataclasses import replace

import pytest
import torch

from aoquant.kernels.cuda.attention import fp8_cache
from aoquant.kernels.cuda.attention.heads import HeadNorm, Heads
from aoquant.kernels.cuda.runtime import Gpu
from tests.kernels.cuda.attention.sequences import Sequences

PLAIN, PLUS_ONE, BARE = HeadNorm(1e-6), HeadNorm(0.1, plus_one=True), HeadNorm(0.2, weighted=False)
WIDE = HeadNorm(1e-5, wide=True)
BF16, FP16 = torch.bfloat16, torch.float16
HEADS = {
    "llama": (Heads(8, 2, 128, 0.09, 128), BF16),
    "gated-256": (Heads(2, 1, 256, 0.06, 64, norms=(PLUS_ONE, PLUS_ONE, None), gated=True), FP16),
    "odd-window": (Heads(11, 1, 72, 0.2, 36, 70, (WIDE, PLAIN, BARE), sinks=True, soft_cap=4), FP16),
    "fp8": (Heads(6, 2, 120, 0.1, 64, 90, (None, WIDE, None), interleaved=True, fp8=True), BF16),
    "gemma-512": (Heads(8, 1, 512, 0.04, 512, norms=(PLAIN, PLAIN, BARE)), BF16),
    "sinks-64": (Heads(16, 2, 64, 0.125, 64, 128, sinks=True, float32_sinks=True), BF16),
    "narrow": (Heads(4, 2, 32, 0.2, 32, 3, (PLUS_ONE, PLUS_ONE, None)), FP16),
    "one-kv-head": (Heads(71, 1, 64, 0.125, 64), BF16),
    "fp8-64": (Heads(3, 3, 64, 0.1, 0, norms=(PLAIN, PLAIN, PLAIN), fp8=True), FP16),
    "fp8-192": (Heads(4, 2, 192, 0.07, 96, gated=True, fp8=True), BF16),
    "fp8-512": (Heads(2, 1, 512, 0.04, 128, 40, soft_cap=30, fp8=True), FP16),
}
QUICK = list(HEADS)[:4]


def cases(quick, names=HEADS):
    """The emulator builds a kernel in a second or two, so it takes only a few by default. A GPU takes all."""
    emulated = [pytest.param("emulated", name, marks=[] if name in quick else pytest.mark.slow) for name in names]
    both = emulated + [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in names]
    return pytest.mark.parametrize(("marlin_device", "name"), both, indirect=["marlin_device"])


@cases(QUICK)
def test_chunks_beside_single_tokens_and_padding(marlin_device, name):
    own = Sequences(*HEADS[name], marlin_device, [3, 107, 34])
    own.last_seen[1][12:75], own.last_seen[2][:9] = 74, 8  # two images
    own.check_step([(1, 0, 7), (0, 0, 1)], False, 3)
    own.check_step([(0, 1, 2), (1, 7, 105), (2, 0, 31)], False, 20)
    own.drop_before_window(1, 105)
    own.check_step([(1, 105, 106), (2, 31, 32)], False)
    own.check_step([(0, 2, 3), (1, 106, 107), (2, 32, 33)], True, 1)
    own.check_step([(2, 33, 34)], True)
    own.check_cache()


@pytest.mark.parametrize("length", [0, 512, 701])
@cases(QUICK)
def test_decoding_after_a_context_that_blocks_share(marlin_device, name, length):
    heads, dtype = HEADS[name]
    own = Sequences(heads, dtype, marlin_device, [length + 2])
    own.preload(0, length)
    for position in length, length + 1:
        own.drop_before_window(0, position)
        own.check_step([(0, position, position + 1)], True)
    own.check_cache()


@cases(["fp8"])
def test_drafts(marlin_device, name):
    own = Sequences(*HEADS[name], marlin_device, [15, 415, 94])
    own.preload(1, 400)
    own.preload(2, 86)
    own.check_step([(0, 0, 5), (1, 400, 401), (2, 86, 94)], True, 2, drafts=True)
    own.check_step([(0, 5, 7), (1, 401, 409)], True, drafts=True)
    own.check_step([(0, 7, 15)], True, drafts=True)
    for start, end in (409, 411), (411, 415):  # few enough for the emulator's SMs to split the pages
        own.check_step([(1, start, end)], True, drafts=True)
    own.check_cache()


@cases([])
def test_a_layer_that_shares_keys_and_values(marlin_device, name):
    own = Sequences(*HEADS[name], marlin_device, [23, 6])
    own.check_step([(0, 0, 20), (1, 0, 5)], False, 2, shared=True)
    own.check_step([(0, 20, 23), (1, 5, 6)], True, 1, drafts=True, shared=True)
    own.check_cache()


@pytest.mark.parametrize(
    ("marlin_device", "name"),
    [
        ("emulated", "gated-256"),
        pytest.param("emulated", "fp8-512", marks=pytest.mark.slow),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in HEADS),
    ],
    indirect=["marlin_device"],
)
def test_more_rounds_than_a_warp_looks_up_at_once(marlin_device, name):
    heads, dtype = HEADS[name]
    length, padding = (2200, 2) if marlin_device.type == "cpu" else (4500, 140)
    own = Sequences(heads._replace(window=heads.window and length - 100), dtype, marlin_device, [length + 3])
    own.preload(0, length)
    own.check_step([(0, length, length + 1)], True, padding)
    if marlin_device.type == "cuda":
        own.check_step([(0, length + 1, length + 2)], True)
        own.check_step([(0, length + 1, length + 3)], True, 2, drafts=True)


@cases(["fp8"], ["fp8", "fp8-192", "fp8-512"])
def test_the_fp8_cache_has_the_bits_of_its_definition(marlin_device, name):
    heads, dtype = HEADS[name]
    own = Sequences(heads, dtype, marlin_device, [40])
    values = own.inputs[0][:, -own.widths[2] :]
    values *= 2 ** torch.randint_like(values, -14, 4) * 2 ** torch.randint_like(values[:, :1], 0, 9)
    values[0], values[1, 0], values[1, 1:64] = 0, 448, torch.arange(63) / 1024  # zeros, and ties
    values[1, 64:] = 17 + torch.arange(values.shape[1] - 64) % 16
    own.step([(0, 0, 39)], False)(own.layer)
    own.step([(0, 39, 40)], True)(own.layer)
    wanted = fp8_cache.round_trip(values.unflatten(1, (-1, heads.head_dim)).cpu())
    assert torch.equal(own.held(0)[1, :, :40].transpose(0, 1).cpu(), wanted)


@pytest.mark.parametrize("name", ["odd-window", "fp8"])
def test_a_nan_is_not_hidden(marlin_device, name):
    own = Sequences(*HEADS[name], marlin_device, [6])
    own.inputs[0][2, own.widths[0] + 5] = torch.nan
    assert own.step([(0, 0, 5)], False)(own.layer)[2:, 0].isnan().all()
    assert own.step([(0, 5, 6)], True)(own.layer)[0, 0].isnan()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "heads",
    [
        Heads(32, 8, 128, 0.09, 128),
        Heads(32, 8, 128, 0.09, 128, fp8=True),
        Heads(28, 4, 64, 0.1, 64, 333),
        Heads(16, 2, 256, 0.06, 64, gated=True),
        Heads(16, 2, 512, 0.04, 512, 1024),
    ],
    ids=["full", "fp8", "window", "256", "512"],
)
@pytest.mark.parametrize("own_code", [True, False], ids=["own code", "older code"])
def test_long_prompts_and_many_sequences(heads, own_code, monkeypatch):
    if not own_code:
        older = replace(Gpu.of(0), hopper=False, smem_bytes=100 * 1024)
        monkeypatch.setattr(Gpu, "of", lambda index: older)
    own = Sequences(heads, torch.bfloat16, torch.device("cuda", 0), [1301, *range(2, 42)])
    own.check_step([(0, 0, 1300), *((index, 0, index) for index in range(1, 41))], False, 50)
    own.check_step([(0, 1300, 1301), *((index, index, index + 1) for index in range(1, 41))], True, 7)
    own.check_step([(0, 1300, 1301), *((index, index, index + 1) for index in range(1, 41))], False, 7)
    own.check_cache()


def test_the_check_fails_on_a_wrong_page(marlin_device):
    own = Sequences(*HEADS["llama"], marlin_device, [40])
    own.preload(0, 39)
    own.tables[0][0] = own.tables[0][1]
    with pytest.raises(AssertionError):
        own.check_step([(0, 39, 40)], True)
