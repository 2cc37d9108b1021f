import copy
import itertools
import json
import math
import random
import re

import pytest
import torch
from torch import nn

import aoquant
from aoquant.core.scheme import STRINGS
from aoquant.models.structure import sites
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize.calibration import allocation, sensitivity
from tests.pretrained import language_model
from tests.tiny_models import outputs, tiny, tokens

IDS = tokens(2, 24)


def auto(model, budget, **options):
    return aoquant.apply_quant(model, budget, calibration=IDS, **options)


def bits(model):
    return aoquant.report(model).bytes_after * 8 / sum(parameter.numel() for parameter in model.parameters())


def test_the_choice_is_the_best_of_all_that_fit():
    rng = random.Random(0)
    for scale in [1] * 30 + [10**6] * 30:
        groups = [allocation.Group([], {name: rng.randint(1, 40) * scale for name in "abc"}) for _ in range(5)]
        costs = [{name: rng.random() for name in "abc"} for _ in groups]
        spare = rng.randint(0, 90) * scale + scale // 2
        limit = spare + sum(min(group.sizes.values()) for group in groups)
        plans = itertools.product("abc", repeat=5)
        fitting = [p for p in plans if sum(g.sizes[s] for g, s in zip(groups, p, strict=True)) <= limit]
        best = min(fitting, key=lambda p: sum(cost[s] for cost, s in zip(costs, p, strict=True)))
        assert tuple(allocation.choose(groups, costs, spare)) == best


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "layers.0.self_attn.v_proj"), ("gpt2", "h.1.mlp.c_proj"), ("gpt2", "wte"), ("mixtral", "down_proj")],
)
def test_the_estimate_is_near_the_kl_divergence_that_follows(family, name):
    reference, rows, scheme = tiny(family, initializer_range=0.05), tokens(8, 32), STRINGS["int4wo-64"]
    site = [site for site in sites(reference) if name in site.name][-1]
    estimate = sensitivity.measure(reference, [site], rows)[site.name].cost(scheme).item()
    model = aoquant.apply_quant(copy.deepcopy(reference), {site.name: str(scheme)}, kernel="reference")
    assert estimate == pytest.approx(aoquant.evaluate(model, rows, reference=reference).kl, rel=0.25)


def test_bits_go_to_the_layer_that_matters_though_its_rounding_error_is_no_larger():
    model = tiny("llama", num_hidden_layers=4)
    with torch.no_grad():
        model.model.layers[2].post_attention_layernorm.weight *= 8
    plan = aoquant.report(auto(model, "auto-5.6bit")).plan
    assert [plan[f"model.layers.{n}.mlp.down_proj.weight"][:4] for n in range(4)] == ["int4", "int4", "int8", "int4"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2", "mixtral", "qwen2_moe", "gpt_oss", "bert"])
def test_the_budget_is_kept_and_used_and_the_plan_repeats_it(family, device):
    original = tiny(family, torch.bfloat16).to(device)
    model = auto(copy.deepcopy(original), "auto-8bit")
    assert 7.5 < bits(model) <= 8
    plan = json.loads(json.dumps(aoquant.report(model).plan))
    assert torch.equal(outputs(aoquant.apply_quant(original, plan)), outputs(model))
    for name, scheme in plan.items():
        for merged in (("q_proj", "k_proj"), ("q_proj", "v_proj"), ("gate_proj", "up_proj"), ("gate_up_", "down_")):
            assert plan.get(name.replace(*merged)) == scheme


@pytest.mark.parametrize("kernel", [None, "reference"])
def test_an_impossible_budget_names_the_smallest_that_works(kernel):
    model = tiny("llama", intermediate_size=200, tie_word_embeddings=True)
    with pytest.raises(ValueError, match="the smallest") as caught:
        auto(model, "auto-3bit", kernel=kernel)
    assert aoquant.report(model).coverage == 0
    smallest = int(re.search(r"made is ([\d,]+)", str(caught.value))[1].replace(",", ""))
    with pytest.raises(ValueError, match="the smallest"):
        auto(model, f"auto-{smallest - 1}B", kernel=kernel)
    for budget in re.findall("'(auto-.*?)'", str(caught.value)):
        assert smallest <= aoquant.report(auto(copy.deepcopy(model), budget, kernel=kernel)).bytes_after
    assert aoquant.report(auto(model, f"auto-{smallest}B", kernel=kernel)).bytes_after == smallest
    assert isinstance(model.lm_head.weight, QuantTensor) and model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("excluded", ["lm_head", "embed_tokens"])
def test_excluding_half_of_a_tied_pair_leaves_it_whole_and_counted(excluded):
    model = auto(tiny("llama", tie_word_embeddings=True), "auto-7bit", exclude=excluded)
    assert model.lm_head.weight is model.model.embed_tokens.weight and type(model.lm_head.weight) is nn.Parameter
    assert bits(model) <= 7


def test_measuring_leaves_the_model_and_the_random_state_alone():
    model = tiny("gpt2").train()
    model.transformer.h[0].requires_grad_(False)
    model.lm_head.weight.grad = kept = torch.ones_like(model.lm_head.weight)
    before, state = {name: (p, p.requires_grad) for name, p in model.named_parameters()}, torch.get_rng_state()
    with torch.inference_mode():
        allocation.costs(model, allocation.find_groups(model), IDS.clone())
    assert all(before[name][0] is p and before[name][1] == p.requires_grad for name, p in model.named_parameters())
    assert [p.grad for p in model.parameters() if p.grad is not None] == [kept] and kept.eq(1).all()
    assert model.training and torch.equal(torch.get_rng_state(), state)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        assert bits(auto(tiny("llama"), "auto-5bit")) <= 5


def test_a_weight_that_the_text_never_reaches_is_not_taken_for_harmless():
    model = tiny("bert")
    found = sensitivity.measure(model, [site for site in sites(model) if not site.skip_reason], IDS)
    assert found["pooler.dense.weight"].cost(STRINGS["int4wo-32"]) > 0


def test_what_cannot_be_measured_or_needs_nothing_is_said():
    with pytest.warns(UserWarning, match="fits auto-1GB already"):
        assert aoquant.report(auto(tiny("llama"), "auto-1GB")).plan == {"*": "none"}
    broken = tiny("llama")
    broken.model.norm.weight.data[0] = math.inf
    for model, config, message in [
        (nn.Sequential(nn.Linear(128, 128)), "auto-6bit", "takes none"),
        (aoquant.apply_quant(tiny("llama"), "int8wo"), "auto-5bit", "is already int8wo"),
        (broken, "auto-5bit", "NaN or infinite"),
        (tiny("t5"), "auto-16bit", "an encoder and a decoder"),
    ]:
        with pytest.raises(ValueError, match=message):
            auto(model, config)
    with pytest.raises(ValueError, match="is for a whole model"):
        aoquant.apply_quant(tiny("llama"), {"mlp": "auto-5bit"})


def test_a_plans_names_match_only_themselves():
    model = nn.Sequential(nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 32)))
    assert aoquant.report(aoquant.apply_quant(model, {"0.weight": "int8wo"})).plan == {"0.weight": "int8wo"}


def test_a_method_rounds_what_the_budget_chose():
    original = tiny("llama", tie_word_embeddings=True)
    plain, calibrated = (auto(copy.deepcopy(original), "auto-5bit", method=method) for method in ("rtn", "gptq"))
    assert aoquant.report(plain).plan == aoquant.report(calibrated).plan
    losses = [aoquant.evaluate(model, IDS, reference=original).kl for model in (plain, calibrated)]
    assert losses[1] < losses[0]


@pytest.mark.filterwarnings("ignore:load this checkpoint")
def test_with_no_text_through_load_and_the_command_and_back(tmp_path, monkeypatch):
    from aoquant.cli import main

    monkeypatch.setattr(allocation, "LENGTH", 8)
    folder = language_model(tmp_path / "float", tie_word_embeddings=True)
    model = aoquant.apply_quant(aoquant.load(folder), "auto-5bit")
    flags = ["--model", str(folder), "--torchao-config", "auto-5bit", "--device", "cpu"]
    assert main(["quantize", *flags, "--output", str(tmp_path / "out")]) == 0
    for twin in (aoquant.load(folder, torchao_config="auto-5bit"), aoquant.load(tmp_path / "out")):
        assert aoquant.report(twin).plan == aoquant.report(model).plan and torch.equal(outputs(twin), outputs(model))
        assert bits(twin) <= 5


@pytest.mark.filterwarnings("ignore:load this checkpoint")
@pytest.mark.parametrize(("family", "size"), [("gpt2", 7), ("qwen2_moe", 4.8), ("bert", 7)])
def test_a_plan_and_its_checkpoint_both_load_as_the_same_model(family, size, tmp_path):
    (model := tiny(family, torch.bfloat16)).save_pretrained(tmp_path / "float")
    plan = aoquant.report(auto(model, f"auto-{size}bit")).plan
    assert isinstance(model.get_input_embeddings().weight, QuantTensor) and len(set(plan.values())) > 1
    aoquant.save(model, tmp_path / "out")
    for twin in (aoquant.load(tmp_path / "out"), aoquant.load(tmp_path / "float", torchao_config=plan)):
        assert aoquant.report(twin).plan == plan and torch.equal(outputs(twin), outputs(model))
