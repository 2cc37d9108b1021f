"""Each drafter's guesses. Wrong ones would only cost time, so the tokens cannot show them."""

import shutil

import pytest
import torch
from transformers.generation import candidate_generator

import aoquant
from aoquant import Decoder
from aoquant.engine.batch import Chunk
from aoquant.engine.drafters import mtp_layer
from aoquant.engine.drafters.assistant import AssistantDrafter
from aoquant.engine.drafters.lookup import LookupDrafter
from aoquant.engine.drafters.mtp import MtpDrafter
from aoquant.engine.fused import draft_head
from aoquant.engine.request import Request
from tests.engine.media_prompts import with_media
from tests.engine.speculation.models import ALWAYS, Mtp, prompts, similar, terse

pytestmark = pytest.mark.filterwarnings("error:.*(step failed|without drafts)")


@pytest.fixture
def rounds(monkeypatch):
    """Lists the tokens and the drafts of each round."""
    found = []
    for drafter in AssistantDrafter, MtpDrafter:

        def draft(self, chunks, sampler, original=drafter.draft):
            drafts = original(self, chunks, sampler)
            found.extend((list(chunk.request.tokens), own) for chunk, own in zip(chunks, drafts, strict=True))
            return drafts

        monkeypatch.setattr(drafter, "draft", draft)
    return found


@pytest.mark.parametrize(
    ("prompt", "new", "drafts"),
    [
        ([1, 2, 3], [4], []),
        ([1, 2, 3, 4, 5, 6, 9, 2, 7, 1], [2], [3, 4, 5]),  # the longest match, and not the latest
        ([2, 3, 9, 2, 4, 5, 6], [2], [4, 5, 6]),  # the latest of equals
        ([9, 1, 2], [1, 2], [1, 2, 1]),  # a copy that overlaps itself
        ([*range(10, 30), 17, 50, 51], [10, 11, 12, 13, 14, 15, 99, 17], [18, 19, 20]),  # past an edit
    ],
)
def test_lookup_copies_what_followed(prompt, new, drafts):
    drafter, request = LookupDrafter(8), Request(prompt, 99)
    drafter.chances(request, 3, False)
    request.tokens += new
    assert len(drafter.chances(request, 3, False)) == len(drafts)
    assert not drafts or drafter.draft([Chunk(request, 0, 4, True)], None) == [drafts]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_an_assistants_drafts_are_its_own_greedy_tokens(name, rounds):
    assistant = similar(model := terse(name))
    Decoder(model).generate(
        prompts()[:2], max_new_tokens=20, assistant_model=assistant, num_assistant_tokens=4, **ALWAYS
    )
    assert len(rounds) > 8
    for tokens, drafts in rounds:
        logits = assistant(torch.tensor([tokens + drafts]), use_cache=False).logits[0, len(tokens) - 1 : -1]
        assert logits.argmax(1).tolist() == drafts


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe_vl", "qwen3_next", "deepseek_v3"])
def test_mtps_drafts_are_those_of_the_layer_run_with_no_cache(name, with_mtp, rounds, ahead):
    own = with_mtp(name)
    Decoder(own.model).generate(prompts()[:2], max_new_tokens=8, use_mtp=True, num_assistant_tokens=3, **ALWAYS)
    assert len(rounds) > 4 and all(drafts == own.drafts(tokens, len(drafts)) for tokens, drafts in rounds)


def test_mtps_drafts_are_those_of_transformers(with_mtp, rounds, monkeypatch):
    model, theirs, cls = with_mtp("glm4_moe").model, [], candidate_generator.MTPCandidateGenerator

    def get_candidates(self, input_ids, *args, original=cls.get_candidates, **kwargs):
        found = original(self, input_ids, *args, **kwargs)
        theirs.append((input_ids[0].tolist(), found[0][0, input_ids.shape[1] :].tolist()))
        return found

    monkeypatch.setattr(cls, "get_candidates", get_candidates)
    monkeypatch.setattr(model, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"])  # its list of MTP layers
    model.generate(torch.tensor(prompts()[2:]), max_new_tokens=20, use_mtp=True)
    Decoder(model).generate(prompts()[2:], max_new_tokens=20, use_mtp=True, num_assistant_tokens=1, **ALWAYS)
    assert len(rounds) > 8 and all(each in theirs for each in rounds)


def test_mtp_goes_on_after_a_pause_and_from_a_cached_prefix(with_mtp, rounds, ahead, monkeypatch):
    own, chances = with_mtp("glm4_moe"), MtpDrafter.chances
    decoder, options = Decoder(own.model), {"use_mtp": True, "num_assistant_tokens": 2, **ALWAYS}
    monkeypatch.setattr(MtpDrafter, "chances", lambda self, *args: chances(self, *args) * (len(args[0].tokens) > 110))
    decoder.generate(prompts([36]), max_new_tokens=2)  # a prefix that the layer has not seen
    first = decoder.generate(prompts([36]), max_new_tokens=70, **options)[0].tolist()
    assert not rounds
    decoder.generate([first + [5] * 3], max_new_tokens=8, **options)
    assert rounds and all(drafts == own.drafts(tokens, len(drafts)) for tokens, drafts in rounds)


def test_the_mtp_layer_is_quantized_like_its_model_and_outlives_a_save(with_mtp, tmp_path):
    model = aoquant.load(with_mtp("qwen3_5_moe_vl").model.name_or_path, torchao_config="int8wo")
    aoquant.save(model, tmp_path)
    for each in model, aoquant.load(tmp_path):
        layer = mtp_layer.load(each).lm.model.layers[0]
        assert {str(w.spec.scheme) for w in (layer.self_attn.q_proj.weight, layer.mlp.experts.down_proj)} == {"int8wo"}
        decoder = Decoder(each)
        expected = decoder.generate(prompts(), max_new_tokens=5)
        assert torch.equal(decoder.generate(prompts(), max_new_tokens=5, use_mtp=True, **ALWAYS), expected)


def test_a_checkpoint_without_an_mtp_layer_says_so(tmp_path):
    terse("qwen3_5").save_pretrained(tmp_path / "model")
    decoder = Decoder(aoquant.load(tmp_path / "model"))
    with pytest.warns(UserWarning, match="model has no MTP layer"):
        decoder.generate([5], max_new_tokens=2, use_mtp=True)
    shutil.rmtree(tmp_path / "model")
    with pytest.warns(UserWarning, match="files, which were not found"):
        decoder.generate([5], max_new_tokens=2, use_mtp=True)


def test_mtp_after_an_image_changes_no_token(with_mtp):
    model = with_mtp("qwen3_5_moe_vl").model
    decoder, inputs = Decoder(model), with_media(model, [3, "image", 2])
    expected = model.generate(**inputs, max_new_tokens=8)
    assert torch.equal(decoder.generate(**inputs, max_new_tokens=8, use_mtp=True, **ALWAYS), expected)
    assert decoder.speculation.drafted


@pytest.mark.gpu
def test_mtps_drafts_on_the_fused_step_are_the_layers_but_for_near_ties(tmp_path, rounds, monkeypatch):
    monkeypatch.setattr(draft_head, "_LEAST_BYTES", 0)
    own = Mtp("qwen3_5", tmp_path)
    decoder = Decoder(aoquant.load(tmp_path, dtype=torch.float16, device_map="cuda:0"))
    decoder.generate(prompts(), max_new_tokens=16, eos_token_id=None, use_mtp=True, num_assistant_tokens=3, **ALWAYS)
    same = [drafts == own.drafts(tokens, len(drafts)) for tokens, drafts in rounds]
    assert decoder.path == "fused" and len(same) > 15 and sum(same) >= len(same) - 2
