"""The gradients that `best` rounds against, beside those of one plain backward pass through the whole model."""

import copy

import pytest
import torch
from torch import nn

from aoquant import apply_quant, report
from aoquant.models.structure import sites
from aoquant.quantize.calibration import blocks, gradients, sensitivity
from tests.quantize.calibration.test_driver import IDS, error, lively, notes
from tests.quantize.calibration.test_families import MODELS, build
from tests.tiny_models import outputs, tiny, tokens


def next_token_loss(model, leaves, ids, generator=None):
    """With labels that do not depend on how the tokens are cut into pieces."""
    logits = torch.func.functional_call(model, dict(leaves), ids, {"use_cache": False}).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), (ids.flatten() * 7 + 1) % 160, reduction="sum")


def whole_model_gradients(model, modules, ids):
    seen = []
    with blocks.hooked(dict(enumerate(modules)), after=lambda _, __, output: seen.append(blocks.first(output))):
        loss = next_token_loss(model, {}, ids)
    return torch.autograd.grad(loss, seen)


def by_block(model, ids):
    members = list(model.model.layers)
    with torch.no_grad():
        _, *batches = blocks.capture(model, members, [ids[0][:1, :16], *ids])
        return batches, gradients.at_blocks(model, members, ids, batches)


@pytest.mark.parametrize("name", ["phi3", "qwen3_5", "gemma3n"])
def test_gradients_at_the_blocks_are_the_whole_models(name, monkeypatch):
    monkeypatch.setattr(sensitivity, "sampled_loss", next_token_loss)
    monkeypatch.setattr(gradients, "_HEAD_TOKENS", 20)
    model, ids = build(name), [tokens(3, 48), tokens(5, 9)]
    _, found = by_block(model, ids)
    assert not any(parameter.grad is not None for parameter in model.parameters())
    for number, rows in enumerate(ids):
        expected = whole_model_gradients(model, model.model.layers, rows)
        for index, slope in enumerate(expected):
            if index or name != "gemma3n":  # its first block's output also acts through keys and values that it shares
                assert (found[index][number] - slope).norm() < 0.03 * slope.norm()


def test_a_layers_hessian_is_the_covariance_of_its_tempered_gradients(monkeypatch):
    monkeypatch.setattr(sensitivity, "sampled_loss", next_token_loss)
    model = lively("llama")
    (batch,), slopes = by_block(model, [IDS])
    block = blocks.working_copy(model.model.layers[0], torch.device("cpu"))
    matrices = {site.name: site for site in sites(block)}
    with torch.no_grad():
        found = gradients.at_layers(block, matrices, [(batch, slopes[0][0])])
    assert len(found) == 7
    for name, stats in found.items():
        module = model.model.layers[0].get_submodule(name.removesuffix(".weight"))
        rows = whole_model_gradients(model, [module], IDS)[0].flatten(0, 1).double()
        sizes = rows.square().sum(1, keepdim=True)
        rows *= (sizes / sizes.mean() + 1e-3) ** -0.4 / sizes.mean().sqrt()
        assert (stats.hessian - rows.T @ rows).norm() < 0.03 * (rows.T @ rows).norm()


def test_the_traced_sequences_are_from_all_over_a_long_text():
    rows = list(torch.arange(128).unsqueeze(1).expand(-1, 512))
    traced, others = gradients.split(rows)
    assert [int(row[0]) for row in traced] == list(range(0, 128, 8))
    assert sorted(int(row[0]) for row in traced + others) == list(range(128))
    assert gradients.split(rows[:16])[1] == []


@pytest.mark.parametrize("traced", [8192, 1024])
def test_gradients_bring_the_logits_nearer_on_new_text(traced, monkeypatch):
    monkeypatch.setattr(gradients, "_TOKENS", traced)
    reference, (ids, new) = lively("llama", tie_word_embeddings=False), tokens(48, 64).split(32)
    reference.lm_head.weight.data *= (torch.randn(reference.config.hidden_size) * 1.5).exp()

    def divergence():
        model = apply_quant(copy.deepcopy(reference), "int4wo-64", method="best", calibration=ids)
        ours, theirs = (outputs(each, new).double().log_softmax(-1) for each in (model, reference))
        return (theirs.exp() * (theirs - ours)).sum()

    with_them = divergence()
    monkeypatch.setattr(gradients, "is_worthwhile", lambda scheme: False)
    assert with_them < 0.8 * divergence()


@pytest.mark.filterwarnings("ignore:.*calibration tokens are too few")
@pytest.mark.parametrize("name", MODELS)
def test_recent_families_have_gradients(name):
    model = build(name)
    _, found = by_block(model, [tokens(2, 48)])
    assert len(found) == len(model.model.layers) and all(slope.any() for (slope,) in found.values())


def test_a_model_made_and_quantized_in_inference_mode_gets_the_same_weights():
    reference = lively("llama")
    with torch.inference_mode():
        model = apply_quant(copy.deepcopy(reference), "int4wo-64", method="best", calibration=IDS.clone())
        found = outputs(model)
    assert torch.equal(found, outputs(apply_quant(reference, "int4wo-64", method="best", calibration=IDS)))


@pytest.mark.parametrize("string", ["int4wo-64", "iq4wo-32"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_has_gradients_and_gets_the_same_weights_twice(dtype, device, string):
    reference = lively("llama", dtype).to(device)
    one, two = (apply_quant(copy.deepcopy(reference), string, method="best", calibration=IDS) for _ in range(2))
    assert not any("backward pass failed" in note for note in notes(one).values())
    assert torch.equal(outputs(one), outputs(two))
    assert error(one, reference) < 0.7 * error(apply_quant(copy.deepcopy(reference), string), reference)


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()


class Infinite(NoBackward):
    @staticmethod
    def backward(ctx, slope):
        return slope * torch.inf


@pytest.mark.parametrize(("function", "cause"), [(NoBackward, "must implement"), (Infinite, "are not finite")])
@pytest.mark.parametrize("index", [0, 1])
def test_a_model_without_gradients_is_calibrated_layer_by_layer_and_says_so(function, cause, index):
    reference = lively("llama")
    model = copy.deepcopy(reference)
    model.model.layers[index].mlp.register_forward_hook(lambda _, __, output: function.apply(output))
    apply_quant(model, "int4wo-64", method="best", calibration=IDS)
    assert all("backward pass failed" in note and cause in note for note in notes(model).values())
    assert "backward pass failed" in str(report(model))
    assert error(model, reference) < 0.6 * error(apply_quant(copy.deepcopy(reference), "int4wo-64"), reference)


def test_8_bit_weights_take_no_gradients(monkeypatch):
    monkeypatch.delattr(gradients, "at_blocks")
    assert len(notes(apply_quant(tiny("llama"), "int8wo", method="best", calibration=IDS))) == 14
