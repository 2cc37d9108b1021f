"""Models with recurrent state in a captured graph, against transformers' own `generate`."""

import pytest
import torch

from aoquant import Decoder, apply_quant
from aoquant.engine import paths, static_cache
from tests.engine.batches import assert_as_transformers, padded
from tests.engine.hybrid_models import HYBRIDS, UNCAPTURED, hybrid
from tests.quantize.calibration import test_families as calibrated

pytestmark = pytest.mark.filterwarnings("error:the .* step failed")
_WITH_LOGITS = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


def assert_two_calls(model, path="captured", compile=False):
    """The first call passes the end of a span. The second has other prompts, in rows that the first has used."""
    decoder, first = Decoder(model, compile=compile), padded(device=model.device)
    assert_as_transformers(decoder, model, first, count=5)
    second = {name: each.flip(0)[:, 1:] for name, each in padded(9, model.device).items()}
    found, expected = decoder.generate(**second, **_WITH_LOGITS), model.generate(**second, **_WITH_LOGITS)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-3, rtol=1e-3)
    assert torch.equal(found.sequences, expected.sequences) and decoder.path == path


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_recording_gives_transformers_tokens_on_a_first_and_a_second_call(family, recordings):
    assert_two_calls(hybrid(family))
    has_attention = family not in ("mamba", "mamba2", "falcon_mamba")
    assert [graph.replays for graph in recordings] == ([8, 1] if has_attention else [9])


@pytest.mark.parametrize("family", ["mamba2", "falcon_h1", "lfm2", "kimi_linear"])
def test_the_comparison_sees_a_state_that_is_rebound(family, recordings, monkeypatch):
    view = static_cache.view

    def of_copies(states, *rest):
        return view(states._replace(fixed=[each.clone() for each in states.fixed]), *rest)

    monkeypatch.setattr(static_cache, "view", of_copies)
    with pytest.raises(AssertionError):
        assert_two_calls(hybrid(family))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_step_that_keeps_state_in_a_module_is_not_captured(in_place, recordings, monkeypatch):
    model = hybrid("lfm2")
    conv = model.model.layers[0].conv
    conv.steps, forward = torch.zeros(()), type(conv).forward

    def counting(self, *args, **kwargs):
        self.steps = self.steps.add_(1) if in_place else self.steps + 1
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(type(conv), "forward", counting)
    decoder = Decoder(model, compile=False)
    with pytest.warns(UserWarning, match="layers.0.conv.steps changes from step to step"):
        assert_as_transformers(decoder, model, count=3)
    assert decoder.path == "plain"


def test_layers_that_share_keys_and_values_are_captured(recordings):
    model = calibrated.build("gemma3n")
    model.generation_config.eos_token_id = None
    assert_two_calls(model)


def test_a_quantized_hybrid_is_captured(recordings):
    model = apply_quant(hybrid("bamba"), "int4wo-32")
    assert_two_calls(model)
    assert any("aoquant" in str(op) for op, *_ in recordings[0].calls)


@pytest.mark.parametrize("family", UNCAPTURED)
def test_a_model_that_cannot_be_captured_says_why(family, recordings):
    model = hybrid(family)
    decoder = Decoder(model)
    assert_as_transformers(decoder, model, {"input_ids": torch.tensor([[5, 6, 7]])}, count=3)
    assert decoder.path == "plain" and "cache" in decoder.reason and type(model).__name__ in decoder.reason


def test_a_model_that_transformers_cannot_compile_is_captured_as_it_is(recordings):
    decoder = Decoder(hybrid("falcon_h1"))
    assert decoder.path == "captured" and "cannot compile FalconH1ForCausalLM" in decoder.reason


@pytest.mark.slow
@pytest.mark.parametrize("family", HYBRIDS)
def test_dynamo_traces_a_step_whole(family, traced):
    model = hybrid(family)
    if not model._can_compile_fullgraph:
        pytest.skip("transformers cannot compile it")
    assert_two_calls(model, "compiled", compile=True)
    assert len(traced) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_cuda_graph_gives_transformers_tokens_on_a_first_and_a_second_call(family, monkeypatch):
    monkeypatch.setattr(paths, "why_not_fused", lambda model: "the general path is under test")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_two_calls(hybrid(family).cuda())


@pytest.mark.gpu
@pytest.mark.slow
def test_a_hybrid_is_compiled_and_captured_by_default(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_two_calls(hybrid("bamba").cuda(), "compiled+captured", compile=None)
