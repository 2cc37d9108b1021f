"""Real CUDA graphs. The other files test the same logic on the CPU, with recordings in their place."""

from contextlib import nullcontext

import pytest
import torch

from aoquant import Decoder, apply_quant
from aoquant.engine import graphs, paths, timing
from aoquant.engine.engine import Engine
from aoquant.engine.request import Request
from tests.engine.batches import assert_as_transformers, lively, padded

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:the .* step failed")]


@pytest.fixture(autouse=True)
def unfused(monkeypatch):
    monkeypatch.setattr(paths, "why_not_fused", lambda model: "the general path is under test")


def assert_greedy(decoder, model, length=250, count=12):
    """In bfloat16 near ties may go either way, so each token is judged by the logits of one uncached forward pass."""
    inputs = padded(length, "cuda")
    found = decoder.generate(**inputs, max_new_tokens=count)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, count), value=1)
    with torch.no_grad():
        logits = model(found, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    best = logits[:, length - 1 : -1].argmax(-1)
    assert (best == found[:, length:]).float().mean() > 0.7
    assert torch.equal(decoder.generate(**inputs, max_new_tokens=count), found)


def test_replays_give_transformers_tokens_across_spans_and_seeds():
    model = lively("mixtral", sliding_window=9).cuda()
    decoder = Decoder(model, compile=False)
    assert_as_transformers(decoder, model, padded(250, "cuda"), 12)
    assert_as_transformers(decoder, model, {"input_ids": torch.tensor([[5, 6]]).cuda()})
    first, again, other = (decoder.generate([5], max_new_tokens=20, top_p=0.9, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other) and decoder.path == "captured"


def test_requests_join_and_leave_and_a_decode_step_does_not_wait_for_the_device(monkeypatch):
    model = lively("llama").cuda()
    engine, requests = Engine(model, 64, False, max_num_seqs=4), [Request([5] * n, 30 - n) for n in (20, 3, 9, 25)]
    forward = engine.runner.forward

    def strictly(batch, previous):
        with graphs._no_waiting() if batch.decoding and len(batch.chunks) > 2 else nullcontext():
            return forward(batch, previous)

    monkeypatch.setattr(engine.runner, "forward", strictly)
    with engine.running():
        engine.warm_up()
        for request in requests:
            engine.add(request)
            engine.step()
            engine.step()
        while engine.busy:
            engine.step()
    for each in requests:
        prompt = torch.tensor([each.tokens[: each.prompt_length]], device="cuda")
        assert each.tokens == model.generate(prompt, max_new_tokens=each.max_new_tokens)[0].tolist()
    assert engine.runner.path == "captured"


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_quantized_moe_model_is_captured(compile):
    model = apply_quant(lively("qwen2_moe", torch.bfloat16).cuda(), "int4wo-128")
    decoder = Decoder(model, compile=compile)
    assert_greedy(decoder, model)
    assert decoder.path == ("compiled+captured" if compile else "captured")


def test_a_kernel_that_waits_for_the_device_falls_back():
    model = apply_quant(lively("mixtral").cuda(), "int8wo", kernel="reference")
    decoder = Decoder(model, compile=False)
    with pytest.warns(UserWarning, match="synchronizing"):
        assert_as_transformers(decoder, model)
    assert decoder.path == "plain" and torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.slow  # not long, but if it fails, so may every later test in the process
def test_cuda_works_after_a_capture_that_the_driver_ended():
    ones, stream = torch.ones(4, device="cuda"), torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        graphs.capture(lambda: ones * 2, lambda doubled: doubled.sum().item(), ones.device, None)
    assert torch.cuda.current_stream() == stream and torch.rand(4, device="cuda").max() < 1


def test_the_bandwidth_is_the_data_sheets():
    sheets = {"H100 80GB HBM3": 3.35e12, "H200": 4.8e12}
    if not (known := [rate for name, rate in sheets.items() if torch.cuda.get_device_name().endswith(name)]):
        pytest.skip("no data sheet for this GPU")
    assert timing.memory_bandwidth(torch.device("cuda")) == pytest.approx(known[0], rel=0.01)
