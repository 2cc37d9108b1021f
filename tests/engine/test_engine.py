import pytest
import torch

from aoquant import Decoder, apply_quant, dequantize
from aoquant.engine import graphs, paths
from aoquant.engine.allocator import Allocator
from aoquant.engine.causal import OwnCacheForward, StaticCacheForward
from aoquant.engine.pages import PagePool
from aoquant.engine.torch_runner import TorchRunner
from tests.engine.batches import assert_as_transformers, lively, padded


def fail(*args, **kwargs):
    raise RuntimeError("no luck\nand a page of detail")


def test_a_failed_compilation_leaves_the_captured_step(recordings, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: fail)
    model = lively("llama")
    decoder = Decoder(model)
    assert decoder.path == "compiled+captured"
    with pytest.warns(UserWarning, match="goes on with the captured step"):
        assert_as_transformers(decoder, model)
    assert (decoder.path, decoder.reason) == ("captured", "the compiled+captured step failed (RuntimeError: no luck)")


def test_a_batch_that_is_too_large_does_not_cost_the_step(recordings, monkeypatch):
    def overflow(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model = lively("llama")
    decoder = Decoder(model, compile=False)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="lower max_length from 512"):
        patch.setattr(StaticCacheForward, "prefill", overflow)
        decoder.generate(**padded(), max_new_tokens=2)
    assert_as_transformers(decoder, model)
    assert decoder.path == "captured"


def test_a_capture_that_fails_midway_does_not_change_the_answer(recordings, monkeypatch):
    model, capture, options = lively("llama"), graphs.capture, {"max_new_tokens": 9, "temperature": 1.5, "seed": 3}
    expected = Decoder(model, compile=False).generate(**padded(), **options)
    recordings.clear()
    monkeypatch.setattr(graphs, "capture", lambda *args: fail() if recordings else capture(*args))
    decoder = Decoder(model, compile=False)
    with pytest.warns(UserWarning, match="no luck") as caught:
        for _ in range(2):
            assert torch.equal(decoder.generate(**padded(), **options), expected)
    assert len(caught) == 1 and recordings[0].replays == 3 and decoder.path == "plain"


def test_a_failed_prefill_falls_back_and_the_plain_steps_failure_is_raised(recordings, monkeypatch):
    monkeypatch.setattr(StaticCacheForward, "prefill", fail)
    model = lively("llama")
    decoder = Decoder(model, compile=False)
    with pytest.warns(UserWarning, match="goes on with the plain step"):
        assert_as_transformers(decoder, model)
    monkeypatch.setattr(OwnCacheForward, "__call__", fail)
    with pytest.raises(RuntimeError, match="no luck"):
        decoder.generate(**padded())


@pytest.mark.parametrize("position", [3, 15])  # in the runner's trial, and after some tokens
def test_a_paged_step_that_fails_does_not_change_the_answer(position, monkeypatch):
    model, forward = lively("llama"), TorchRunner.forward

    def failing(self, batch, previous):
        return fail() if batch.chunks[-1].start == position else forward(self, batch, previous)

    monkeypatch.setattr(TorchRunner, "forward", failing)
    decoder = Decoder(model)
    assert decoder.path == "paged"
    with pytest.warns(UserWarning, match="goes on with the plain step"):
        assert_as_transformers(decoder, model)
    assert (decoder.path, decoder.reason) == ("plain", "the paged step failed (RuntimeError: no luck)")


def test_a_model_that_changed_is_captured_again(recordings):
    model = lively("llama")
    decoder = Decoder(model, compile=False)

    def swap_head(model):
        model.lm_head.weight.data = model.lm_head.weight.data.flip(0)

    changes = [lambda model: None, lambda model: apply_quant(model, "int4wo-32"), dequantize, swap_head]
    for count, change in enumerate(changes, 1):
        change(model)
        assert_as_transformers(decoder, model, count=3)
        assert len(recordings) == count


def test_a_hook_is_run_for_every_token(recordings):
    model, calls = lively("llama"), []
    decoder = Decoder(model, compile=False)
    with model.model.norm.register_forward_hook(lambda *_: calls.append(1)):
        decoder.generate(**padded(), max_new_tokens=4)
    assert len(calls) == 4 and (decoder.path, decoder.reason[:21]) == ("plain", "model.norm has a hook")
    model(**padded(), output_hidden_states=True)  # transformers leaves hooks of its own
    decoder.generate(**padded(), max_new_tokens=2)
    assert decoder.path == "captured"


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("mamba", {}, "cannot compile"),
        ("jetmoe", {}, "static cache"),
        ("falcon", {"alibi": True}, "static cache"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
    ],
)
def test_a_model_that_cannot_be_static_says_why(family, config, reason):
    model = lively(family, **config)
    decoder = Decoder(model, compile=True)
    assert_as_transformers(decoder, model, count=3)
    assert decoder.path == "plain" and reason in decoder.reason and reason in repr(decoder)


def test_inference_mode_in_one_call_does_not_break_the_next(recordings):
    model = lively("llama")
    decoder = Decoder(model, compile=False)
    with torch.inference_mode():
        assert_as_transformers(decoder, model, count=3)
    assert not assert_as_transformers(decoder, model, count=3).requires_grad and decoder.path == "captured"


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_are_an_error_and_do_not_linger(recordings, temperature):
    model = lively("llama")
    decoder = Decoder(model, compile=False)
    model.model.embed_tokens.weight.data[159] = torch.nan
    with pytest.raises(RuntimeError, match="NaN or infinite logits"):
        decoder.generate([5] * 12 + [159], max_new_tokens=3, temperature=temperature)
    assert_as_transformers(decoder, model, {"input_ids": torch.tensor([[5, 6]])}, 3)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_runner_that_was_half_prepared_is_not_used_again(error, monkeypatch):
    model, prepared = lively("llama"), []

    def prepare(self, model):
        prepared.append(self)
        if len(prepared) == 1:
            raise error

    monkeypatch.setattr(TorchRunner, "prepare", prepare)
    decoder = Decoder(model)
    with pytest.raises(error):
        decoder.generate([5, 6], max_new_tokens=1)
    assert_as_transformers(decoder, model, count=2)
    assert decoder.path == "paged" and prepared[0] is not prepared[1]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(PagePool, "share"), (PagePool, "release"), (Allocator, "admit"), (Allocator, "publish"), (paths, "every")],
)
def test_ctrl_c_within_the_bookkeeping_does_not_break_the_next_call(owner, name, monkeypatch):
    model, original = lively("llama"), getattr(owner, name)
    decoder = Decoder(model)
    decoder.generate([7] * 20, max_new_tokens=1)

    def interrupted(*args):
        monkeypatch.undo()
        original(*args)
        raise KeyboardInterrupt

    if owner is paths:
        apply_quant(model, "int8wo")
    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        decoder.generate([7] * 21, max_new_tokens=2)
    assert_as_transformers(decoder, model, count=2)


def test_pages_that_could_not_be_had_are_not_asked_for_again(monkeypatch):
    model, resize = lively("llama"), TorchRunner._resize

    def scarce(self, num_pages):
        if num_pages > 8:
            raise torch.OutOfMemoryError
        resize(self, num_pages)

    monkeypatch.setattr(TorchRunner, "_resize", scarce)
    decoder = Decoder(model)
    with pytest.raises(torch.OutOfMemoryError):
        decoder.generate([7] * 200, max_new_tokens=1)
    assert_as_transformers(decoder, model, count=2)


def test_a_call_from_within_a_call_is_refused_and_does_not_hang():
    decoder = Decoder(lively("llama"))
    with pytest.raises(RuntimeError, match="second Decoder"):
        decoder.generate([5], max_new_tokens=1, logits_processor=[lambda ids, _: decoder.generate(ids)])
    assert decoder.generate([5], max_new_tokens=1).shape == (1, 2)
