import copy
import json
import math
import statistics
import tracemalloc

import pytest
import torch
from torch import nn

import aoquant
from tests.pretrained import embedding_model, language_model, letter_tokenizer
from tests.tiny_models import VOCABULARY, tiny, tokens

TEXT = "The quick brown fox jumps over the lazy dog, and 12 more follow. " * 3


def pair(family="llama", string="int4wo-32"):
    reference = tiny(family, initializer_range=0.1)
    return aoquant.apply_quant(copy.deepcopy(reference), string, kernel="reference"), reference


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@torch.no_grad()
def test_the_figures_are_those_of_float64_maths(family, device):
    model, reference = pair(family)
    ids = tokens(1, 3 * 150 + 20)[0]
    result = aoquant.evaluate(model.to(device), ids, reference=reference, window=150)

    rows = ids[:450].view(3, 150)
    theirs, ours = (each(rows.to(each.device)).logits[:, :-1].cpu().double().softmax(-1) for each in (reference, model))
    losses = [model(row[None].to(device), labels=row[None].to(device)).loss.item() for row in rows]
    kl = (theirs * (theirs / ours).log()).sum(-1).mean(1).tolist()
    assert result.tokens == 3 * 149
    assert result.perplexity == pytest.approx(math.exp(statistics.mean(losses)), rel=1e-5)
    assert result.reference_perplexity == pytest.approx(reference(rows, labels=rows).loss.exp().item(), rel=1e-4)
    assert result.samples["kl"] == pytest.approx(kl, rel=1e-3) and result.kl == pytest.approx(sum(kl) / 3, rel=1e-3)
    assert result.top1 == pytest.approx((theirs.argmax(-1) == ours.argmax(-1)).double().mean().item())
    assert result.standard_errors["kl"] == pytest.approx(statistics.stdev(kl) / 3**0.5, rel=1e-2)
    spread = result.perplexity * statistics.stdev(losses) / 3**0.5
    assert result.standard_errors["perplexity"] == pytest.approx(spread, rel=1e-2)
    assert json.loads(json.dumps(result.to_dict()))["kl"] == result.kl and f"{result.kl:.5f} ± " in repr(result)


@torch.no_grad()
def test_error_by_layer_starts_at_the_first_quantized_block():
    reference = tiny("llama", num_hidden_layers=3)
    model = aoquant.apply_quant(copy.deepcopy(reference), {"layers.1": "int4wo-32"}, kernel="reference")
    layers = aoquant.evaluate(model, tokens(), reference=reference).layers
    theirs, ours = (each(tokens(), output_hidden_states=True).hidden_states[2] for each in (reference, model))
    assert list(layers) == [f"model.layers.{n}" for n in range(3)] and layers["model.layers.0"] == 0
    expected = ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).mean().item()
    assert layers["model.layers.1"] == pytest.approx(expected, rel=1e-3)


def test_every_way_of_giving_a_text_scores_the_same(tmp_path):
    model = aoquant.load(language_model(tmp_path / "model"))
    parts = [TEXT, "A second text."]
    whole = "\n\n".join(parts)
    (tmp_path / "windows.txt").write_bytes(whole.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "records").write_text("".join(json.dumps({"text": part}) + "\n" for part in parts))
    ids = letter_tokenizer("<s> $A")(whole)["input_ids"]
    expected = aoquant.evaluate(model, ids, window=50)
    assert expected.kl is None and expected.layers == {} and len(expected.samples["perplexity"]) == len(ids) // 50
    forms = whole, parts, iter(parts), tmp_path / "windows.txt", str(tmp_path / "records"), torch.tensor([ids])
    for form in forms:
        assert aoquant.evaluate(model, form, window=50) == expected


def test_rows_of_different_lengths_count_by_their_tokens():
    model, (long, short) = tiny("llama"), tokens(2, 41).tolist()
    first, second = (math.log(aoquant.evaluate(model, row).perplexity) for row in (long, short[:11]))
    both = aoquant.evaluate(model, [long, short[:11]])
    assert math.log(both.perplexity) == pytest.approx((40 * first + 10 * second) / 50)
    assert aoquant.evaluate(model, long).standard_errors == {}


def test_an_endless_text_is_read_only_as_far_as_needed():
    def endless():
        while True:
            yield TEXT

    result = aoquant.evaluate(tiny("llama"), endless(), tokenizer=letter_tokenizer(), window=16, limit=3)
    assert result.tokens == 45


def test_memory_does_not_grow_with_a_file(tmp_path):
    model, tokenizer, peaks = tiny("llama"), letter_tokenizer(), []
    for copies in (5_000, 50_000):
        (tmp_path / "long.txt").write_text((TEXT + "\n") * copies)
        tracemalloc.start()
        aoquant.evaluate(model, tmp_path / "long.txt", tokenizer=tokenizer, window=16, limit=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_the_models_are_left_as_they_were_also_after_a_failure():
    model, reference = pair("gpt2")
    model.train()
    first = aoquant.evaluate(model, tokens(), reference=reference)
    assert aoquant.evaluate(model, tokens(), reference=reference) == first, "dropout was on"
    with pytest.raises(ValueError, match=f"token {VOCABULARY} is not among"):
        aoquant.evaluate(model, [5, VOCABULARY], reference=reference)
    assert model.training and not reference.training
    assert not any(module._forward_hooks for each in (model, reference) for module in each.modules())


def test_a_plain_module_is_scored_on_ids():
    model = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY))
    nn.init.zeros_(model[1].weight), nn.init.zeros_(model[1].bias)
    assert aoquant.evaluate(model, tokens()).perplexity == pytest.approx(VOCABULARY, rel=1e-5)


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        ("", {}, ValueError, "nothing to score"),
        ([], {}, ValueError, "nothing to score"),
        ([7], {}, ValueError, "nothing to score"),
        ("absent.txt", {}, FileNotFoundError, "absent.txt"),
        (["fine", None], {}, TypeError, "text 2 .* is None"),
        (["half \ud83d"], {}, ValueError, "not a whole character"),
        ({"input_ids": [1, 2]}, {}, TypeError, "not a dict"),
        (torch.rand(2, 5), {}, TypeError, "whole numbers"),
        (TEXT, {"window": 513}, ValueError, "the model holds 512"),
        (TEXT, {"window": 1}, ValueError, "at least 2"),
        (TEXT, {"limit": 0}, ValueError, "at least 1"),
        (TEXT, {"tokenizer": None}, ValueError, "Pass tokenizer="),
        (TEXT, {"reference": "gpt2"}, TypeError, "loaded models"),
    ],
)
def test_bad_input_is_refused(texts, options, error, message):
    with pytest.raises(error, match=message):
        aoquant.evaluate(tiny("llama"), texts, **({"tokenizer": letter_tokenizer()} | options))


def test_models_that_cannot_be_compared_are_refused():
    model, broken = tiny("llama"), tiny("llama")
    broken.model.norm.weight.data[0] = math.nan
    for reference, message in [
        (model, "the model itself"),
        (tiny("llama", vocab_size=200), "200 tokens in its vocabulary"),
        (tiny("bert"), "only one of"),
        (tiny("t5"), "an encoder and a decoder"),
        (broken, "the reference gave NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            aoquant.evaluate(model, tokens(), reference=reference)


def test_an_embedding_model_is_judged_by_its_vectors(tmp_path):
    folder = embedding_model(tmp_path / "model")
    reference, model = aoquant.load(folder), aoquant.load(folder, torchao_config="int4wo-per_row", kernel="reference")
    texts = [TEXT[n : n + 5 + n % 23] + str(n) for n in range(40)]
    result = aoquant.evaluate(model, [*texts, " "], reference=reference)

    theirs, ours = (torch.from_numpy(aoquant.embed(each, texts)).double() for each in (reference, model))
    near = [[set(row[1:11]) for row in torch.cdist(each, each).argsort().tolist()] for each in (theirs, ours)]
    assert result.samples["cosine"] == pytest.approx(torch.cosine_similarity(theirs, ours).tolist(), abs=1e-6)
    assert result.neighbours == pytest.approx(sum(len(a & b) for a, b in zip(*near, strict=True)) / 400, abs=0.003)
    assert result.neighbours < 1 and result.perplexity is None and len(result.layers) == 2
    with pytest.raises(ValueError, match="no perplexity"):
        aoquant.evaluate(model, texts)
