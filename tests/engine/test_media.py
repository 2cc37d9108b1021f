"""Prompts with images, videos and sounds through the engine, against transformers' own `generate`."""

import copy
from dataclasses import replace

import pytest
import torch

from aoquant import Decoder, apply_quant, dequantize, report
from aoquant.engine import media, paths
from aoquant.engine.settings import UnsupportedError
from aoquant.engine.torch_runner import TorchRunner
from aoquant.models import generate_state
from tests.engine.families import tiny
from tests.engine.families.check import FLOAT32_TOLERANCE
from tests.engine.media_prompts import vision_model, with_media

pytestmark = pytest.mark.filterwarnings("error:the .* step failed")
ROWS = [3, "image", 2, "image", 2], [5], [14, "image", 1]
STEPS = 6
_WHOLE = {"max_new_tokens": STEPS, "return_dict_in_generate": True, "output_logits": True}
# Changes to a request's media, each with a model in which it matters
WRONG = {
    "positions": ("qwen3_5_vl", lambda each: replace(each, positions=each.positions[[0, 2, 1]])),
    "offset": ("qwen3_5_vl", lambda each: replace(each, offset=each.offset + 1)),
    "embeds": ("ministral3_vl", lambda each: replace(each, embeds=each.embeds.flip(0))),
    "causal images": ("gemma4_vl", lambda each: replace(each, spans=())),
    "causal full layers": ("gemma3_vl", lambda each: replace(each, spans_in_full_layers=False)),
    "spans in full layers": ("gemma4_vl", lambda each: replace(each, spans_in_full_layers=True)),
}


def error(found, expected):
    found, expected = torch.stack(found.logits).float(), torch.stack(expected.logits).float()
    return ((found - expected).norm(dim=2) / expected.norm(dim=2)).max().item()


def assert_same(found, expected):
    assert error(found, expected) < FLOAT32_TOLERANCE and torch.equal(found.sequences, expected.sequences)


def changing(monkeypatch, change):
    read = media.read
    monkeypatch.setattr(media, "read", lambda *arguments: [each and change(each) for each in read(*arguments)])


@pytest.fixture
def on_engine(monkeypatch):
    """Lets `model.generate` take the plain-torch runner, as it takes the fused one on a GPU."""
    monkeypatch.setattr(paths, "why_not_fused", lambda *_, **__: None)
    monkeypatch.setattr(paths, "FusedRunner", lambda spec, *_, **__: TorchRunner(spec))

    def twins(name):
        own = vision_model(name)
        generate_state.record_fast_generate(fast := copy.deepcopy(own), True)
        return fast, own

    return twins


@pytest.mark.parametrize("name", tiny.VISION_MODELS)
def test_a_padded_batch_with_images_gives_transformers_tokens_and_logits(name):
    model = vision_model(name)
    inputs, decoder = with_media(model, *ROWS), Decoder(model)
    expected = model.generate(**inputs, **_WHOLE)
    assert_same(decoder.generate(**inputs, **_WHOLE), expected)
    assert torch.equal(decoder.generate(**inputs, max_new_tokens=STEPS), expected.sequences)
    assert decoder.path == "paged"


@pytest.mark.parametrize("wrong", WRONG)
def test_the_comparison_sees_a_wrong_position_or_mask(wrong, monkeypatch):
    name, change = WRONG[wrong]
    model = vision_model(name)
    inputs = with_media(model, ROWS[0])
    changing(monkeypatch, change)
    options = _WHOLE | {"max_new_tokens": 2}
    assert error(Decoder(model).generate(**inputs, **options), model.generate(**inputs, **options)) > 1e-3


@pytest.mark.parametrize(("name", "kinds"), [("qwen3_5_vl", ["video"]), ("gemma4_vl", ["video", "audio"])])
def test_videos_and_sounds(name, kinds, monkeypatch):
    if "audio" in kinds:
        tower = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
        *types, config = tiny.VISION_MODELS[name]
        config = config | {"audio_config": tower | {"subsampling_conv_channels": [16, 4]}}
        monkeypatch.setitem(tiny.VISION_MODELS, name, (*types, config))
    model = vision_model(name)
    inputs = with_media(model, *([2, kind, 1, "image", 2] for kind in kinds))
    assert_same(Decoder(model).generate(**inputs, **_WHOLE), model.generate(**inputs, **_WHOLE))


@pytest.mark.parametrize("name", ["gemma3_vl", "ministral3_vl"])
def test_the_same_tokens_with_another_image_share_no_prefix_from_there_on(name):
    model = vision_model(name)
    decoder, first, second = Decoder(model), *(with_media(model, [14, "image", 20]) for _ in range(2))
    for inputs in (first, second, first):
        assert_same(decoder.generate(**inputs, **_WHOLE), model.generate(**inputs, **_WHOLE))


@pytest.mark.parametrize("name", ["qwen3_5_vl", "gemma4_vl"])
def test_drafts_after_an_image_change_no_token(name):
    model = vision_model(name)
    inputs = with_media(model, [3, "image", 2, "image", 2])
    found = Decoder(model).generate(**inputs, max_new_tokens=12, prompt_lookup_num_tokens=3)
    assert torch.equal(found, model.generate(**inputs, max_new_tokens=12))


def test_padding_on_the_right_and_several_answers_to_each_prompt():
    model = vision_model("qwen3_5_vl")
    inputs = with_media(model, [2, "image", 2], [1, "image", 6])
    expected = model.generate(**inputs, max_new_tokens=STEPS)[:, -STEPS:]
    for name in ("input_ids", "attention_mask", "mm_token_type_ids"):
        inputs[name][0] = inputs[name][0].roll(-3)
    found = Decoder(model).generate(**inputs, max_new_tokens=STEPS, top_k=1, num_return_sequences=2)
    assert torch.equal(found[:, -STEPS:], expected.repeat_interleave(2, 0))


@pytest.mark.parametrize("name", ["qwen3_5_vl", "gemma3_vl", "gemma4_edge_vl", "ministral3_vl"])
def test_model_generate_takes_the_engine_and_hands_back_transformers_cache(name, on_engine):
    fast, own = on_engine(name)
    inputs = with_media(own, *ROWS)
    found, expected = fast.generate(**inputs, **_WHOLE), own.generate(**inputs, **_WHOLE)
    assert_same(found, expected)
    assert report(fast).generate_path == "paged"
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, STEPS), value=1)
    step = {"input_ids": expected.sequences[:, -1:], "attention_mask": mask, "position_ids": mask.sum(1, True) - 1}
    cache = list(expected)[-1]  # its name differs between versions
    following = (own(**step, **{cache: each[cache]}).logits for each in (found, expected))
    torch.testing.assert_close(*following, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_5_vl", "ministral3_vl"])
def test_text_and_images_in_turn_keep_one_engine(name, on_engine):
    fast, own = on_engine(name)
    runners = []
    for rows in ([[4], [6]], ROWS, [[5]]):
        inputs = with_media(own, *rows)
        assert torch.equal(fast.generate(**inputs, max_new_tokens=3), own.generate(**inputs, max_new_tokens=3))
        runners.append(generate_state.ENGINES[fast].engine.runner)
        assert report(fast).generate_path == "paged"
    assert runners[0] is runners[1] is runners[2]


def test_transformers_finishes_an_answer_that_the_engine_fails_in(on_engine, monkeypatch):
    (fast, own), forward = on_engine("qwen3_5_vl"), TorchRunner.forward

    def failing(self, batch, previous):
        if any(len(chunk.request.new_tokens) == 3 for chunk in batch.chunks):
            raise RuntimeError("no luck")
        return forward(self, batch, previous)

    monkeypatch.setattr(TorchRunner, "forward", failing)
    inputs = with_media(own, *ROWS)
    with pytest.warns(UserWarning, match="no luck"):
        assert_same(fast.generate(**inputs, **_WHOLE), own.generate(**inputs, **_WHOLE))


def _marks_text(inputs):
    inputs["token_type_ids"][0, :2] = 1


def _own_positions(inputs):
    inputs["position_ids"] = torch.arange(inputs["input_ids"].shape[1]) * torch.tensor([1, 1, 2, 1])[:, None, None]


@pytest.mark.parametrize(
    ("name", "row", "change", "reason"),
    [
        ("qwen3_5_vl", [3, "image"], lambda inputs: None, "ends within an image"),
        ("qwen3_5_vl", [3, "image", 2], _own_positions, "position_ids of its own"),
        ("qwen3_5_vl", [3], _own_positions, "position_ids of its own"),
        ("gemma4_unified_vl", [3, "image", "image", "image", 2], lambda inputs: None, "further back than its"),
        ("gemma3_vl", [3, "image", 2], _marks_text, "mark other tokens as media"),
    ],
)
def test_what_the_engine_cannot_say_goes_to_transformers_loop(name, row, change, reason, on_engine):
    fast, own = on_engine(name)
    change(inputs := with_media(own, row))
    assert torch.equal(fast.generate(**inputs, max_new_tokens=2), own.generate(**inputs, max_new_tokens=2))
    assert report(fast).generate_path == "transformers" and reason in report(fast).generate_reason


def test_a_decoder_refuses_media_that_it_would_have_to_ignore(recordings):
    model = vision_model("gemma3_vl")
    decoder, inputs = Decoder(model, compile=False), with_media(model, ROWS[0])
    with pytest.raises(UnsupportedError, match=r"the path is captured.*Use model\.generate"):
        decoder.generate(**inputs, max_new_tokens=2)
    with pytest.raises(ValueError, match="token_type_ids must hold a number for each"):
        decoder.generate(**inputs | {"token_type_ids": [1, 1]})
    with pytest.raises(UnsupportedError, match="does not take pixel_values="):
        Decoder(tiny.build("gemma3")).generate([5], pixel_values=inputs["pixel_values"])


@pytest.mark.parametrize("name", ["qwen3_5_vl", "gemma4_vl"])
def test_text_is_captured_where_the_fused_step_cannot_run(name, recordings):
    model = vision_model(name)
    decoder, inputs = Decoder(model, compile=False), with_media(model, [4], [11])
    assert_same(decoder.generate(**inputs, **_WHOLE), model.generate(**inputs, **_WHOLE))
    assert decoder.path == "captured"


def fused_error(name):
    """Of the fused runner in float16 against the same weights in float32, along the latter's tokens."""
    model = apply_quant(vision_model(name, torch.float16, steady=True).cuda(), "int8wo")
    exact, inputs = dequantize(copy.deepcopy(model)).float(), with_media(model, *ROWS)
    expected = exact.generate(**{k: v.float() if v.is_floating_point() else v for k, v in inputs.items()}, **_WHOLE)

    def follow(ids, scores):
        return torch.zeros_like(scores).scatter_(1, expected.sequences[:, ids.shape[1], None], 1)

    found = model.generate(**inputs, **_WHOLE, logits_processor=[follow])
    assert report(model).generate_path == "fused", report(model).generate_reason
    return error(found, expected)


# Each of about 30 roundings behind a logit costs up to half an eps, and the tower's as many.
_FLOAT16_TOLERANCE = 30 * torch.finfo(torch.float16).eps


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_5_vl", "gemma3_vl", "gemma4_vl"])
def test_the_fused_step_gives_transformers_logits_for_images(name, monkeypatch):
    assert (right := fused_error(name)) < _FLOAT16_TOLERANCE
    changing(monkeypatch, lambda each: replace(each, positions=None, spans=()))
    assert fused_error(name) > max(_FLOAT16_TOLERANCE, 3 * right)
