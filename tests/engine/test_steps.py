"""The plain and static runners against transformers' own `generate`."""

import pytest
import torch

from aoquant import Decoder, apply_quant
from aoquant.engine import causal, families
from aoquant.engine.causal import StaticCacheForward
from tests.engine.batches import assert_as_transformers, lively, padded
from tests.tiny_models import FAMILIES, tokens

pytestmark = pytest.mark.filterwarnings("error:the .* step failed")
STATIC = [*(family for family in FAMILIES if family not in ("bert", "t5")), "mistral", "granitemoe", "falcon", "llava"]
# Shorter than the prompts, and crossed again while decoding.
WINDOWS = {
    "mistral": {"sliding_window": 4},
    "gpt_oss": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "llama4_text": {"attention_chunk_size": 5, "no_rope_layers": [1, 0], "floor_scale": 4},
}


def windowed(family):
    return lively(family, **WINDOWS.get(family, {}))


@pytest.mark.parametrize("family", [*STATIC, "jetmoe", "dbrx", "mamba", "mamba2"])
def test_the_plain_step(family, monkeypatch):
    monkeypatch.setattr(families, "why_not", lambda model: "the general path is under test")
    model = windowed(family)
    decoder = Decoder(model)
    assert_as_transformers(decoder, model, count=5)
    assert (
        decoder.path == "plain" and (type(model).__name__ if family in ("jetmoe", "dbrx") else "cpu") in decoder.reason
    )


@pytest.mark.parametrize("family", STATIC)
def test_the_captured_step(family, recordings):
    model = windowed(family)
    decoder = Decoder(model, compile=False)
    assert_as_transformers(decoder, model)
    assert decoder.path == "captured" and [graph.replays for graph in recordings] == [3, 4]


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "gpt2"])
def test_the_captured_step_of_a_quantized_model(family, recordings):
    model = apply_quant(lively(family), "int4wo-32")
    assert_as_transformers(Decoder(model, compile=False), model)
    assert any("aoquant" in str(op) for op, *_ in recordings[0].calls)


def test_the_captured_step_with_a_quantized_embedding_table(recordings):
    model = apply_quant(lively("gemma"), {"*": "int4wo-32", "embed_tokens": "int8wo", "lm_head": "int8wo"})
    assert "int8wo" in repr(model.get_input_embeddings())
    assert_as_transformers(Decoder(model, compile=False), model)


def test_the_comparison_sees_a_wrong_position(recordings, monkeypatch):
    right = StaticCacheForward._run

    def wrong(self, ids, cache, attention_mask, position_ids):
        return right(self, ids, cache, attention_mask=attention_mask, position_ids=position_ids + (ids.shape[1] == 1))

    monkeypatch.setattr(StaticCacheForward, "_run", wrong)
    model = lively("llama")
    with pytest.raises(AssertionError):
        assert_as_transformers(Decoder(model, compile=False), model)


def test_calls_share_graphs_and_leave_nothing_behind(recordings):
    model = lively("llama")
    decoder = Decoder(model, 16, compile=False)
    for _ in range(2):
        assert_as_transformers(decoder, model, count=3)
        for length in (9, 1):
            assert_as_transformers(decoder, model, {"input_ids": tokens(1, length)}, 7, repetition_penalty=length / 2)
        decoder.generate(**padded(), temperature=0.5)
        decoder.generate(**padded(8), temperature=2, top_k=5, top_p=0.9, seed=1)
    assert len(recordings) == 2  # one for each batch size, whatever the sampling
    assert_as_transformers(decoder, model, {"input_ids": tokens(4, 5)})  # a larger batch moves the cache
    assert_as_transformers(decoder, model, count=3)


def test_attention_stops_near_the_true_length(recordings):
    Decoder(lively("llama"), 512, compile=False).generate(tokens(1, 20), max_new_tokens=2)
    keys = [args[1] for op, args, *_ in recordings[0].calls if "scaled_dot_product" in str(op)]
    assert [key.shape[2] for key in keys] == [32, 32]


def test_float_experts_keep_their_implementation(recordings):
    model = lively("mixtral")
    model.set_experts_implementation("eager")
    assert_as_transformers(Decoder(model, compile=False), model)
    assert model.config._experts_implementation == "eager"


@pytest.mark.parametrize(
    ("family", "string"),
    [
        ("qwen2_moe", "int4wo-32"),
        ("mixtral", None),
        *(pytest.param(family, string, marks=pytest.mark.slow) for family in STATIC for string in ("int8wo", "none")),
    ],
)
def test_the_step_compiles_whole_and_once_for_all_lengths(family, string, traced):
    model = apply_quant(windowed(family), string)
    decoder = Decoder(model, 32, compile=True)
    assert_as_transformers(decoder, model)
    assert_as_transformers(decoder, model, padded(7), 3)
    assert decoder.path == "compiled" and len(traced) == 1


@pytest.mark.slow
def test_many_models_and_batch_sizes_stay_under_dynamos_limit(traced):
    for _ in range(10):
        decoder = Decoder(lively("gpt2", n_layer=1), compile=True)
        decoder.generate(tokens(1), max_new_tokens=2)
    for batch in range(2, 12):
        decoder.generate(tokens(batch), max_new_tokens=2)
    assert decoder.path == "compiled" and len(traced) <= 12


@pytest.mark.slow
@pytest.mark.parametrize(("family", "string"), [("llama", "int4wo-32"), ("qwen2_moe", "int8wo"), ("gpt_oss", None)])
def test_inductor(family, string):
    model = apply_quant(windowed(family), string, kernel="reference")
    decoder = Decoder(model, compile=True)
    assert_as_transformers(decoder, model, padded(250), 12)
    assert decoder.path == "compiled"


@pytest.mark.parametrize("family", [*STATIC, "mamba"])
def test_padded_prompts_are_read_in_chunks_so_that_the_mask_is_small(family, monkeypatch):
    model, (ids, mask) = windowed(family), padded().values()
    expected = model.generate(
        ids, attention_mask=mask, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    starts, lengths = (mask == 0).sum(1), []
    monkeypatch.setattr(causal, "PREFILL_CHUNK", 4)  # less than one row's padding
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    with torch.no_grad():
        logits, cache = (forward := causal.OwnCacheForward(model))(ids, starts, None)
        assert lengths == ([13] if family == "mamba" else [4, 4, 4, 1])
        found = logits, forward(expected.sequences[:, :-1], starts, cache)[0]
        torch.testing.assert_close(found, expected.logits, atol=1e-4, rtol=1e-4)
        if family != "mamba":
            logits, _ = StaticCacheForward(model).prefill(ids, starts)
            torch.testing.assert_close(logits, expected.logits[0], atol=1e-4, rtol=1e-4)
            assert lengths[-4:] == [4, 4, 4, 1]
