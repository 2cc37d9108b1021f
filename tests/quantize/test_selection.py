import pytest
import torch
from torch import nn

from aoquant.quantize.selection import select
from tests.tiny_models import tiny

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}


@pytest.fixture(scope="module")
def llama():
    with torch.device("meta"):
        return tiny("llama", num_hidden_layers=12)


def schemes(model, config="s", **patterns):
    return {c.site.name.removesuffix(".weight"): c.scheme for c in select(model, config, **patterns) if c.scheme}


def leaves(names):
    return {name.rpartition(".")[2] for name in names}


def test_exclude_adds_to_the_defaults(llama):
    assert leaves(schemes(llama)) == ATTENTION | MLP
    assert leaves(schemes(llama, exclude=["down_proj"])) == ATTENTION | MLP - {"down_proj"}


def test_include_lifts_a_default_and_exclude_wins(llama):
    assert leaves(schemes(llama, include=["lm_head"])) == ATTENTION | MLP | {"lm_head"}
    assert leaves(schemes(llama, include="*", exclude=("lm_head", "mlp"))) == ATTENTION


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("down_proj", 12),
        (" down_proj ", 12),
        ("mlp.down_proj.weight", 12),
        ("layers.1", 7),  # not layers 10 and 11
        ("model.layers.1.", 7),
        ("layers.[01].mlp", 6),
        ("layers.*.mlp", 36),
        ("*.down_proj", 12),
        ("*attn*", 48),
        ("?_proj", 48),
        (r"re:.*\.1\d\.mlp\.up_proj", 2),
        (r"re:.*up_proj\.weight", 12),
        ("norm", 0),
    ],
)
def test_what_a_pattern_matches(llama, pattern, count):
    assert len(schemes(llama, exclude=pattern)) == 84 - count


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("donw_proj", "Did you mean 'down_proj'"),
        ("Down_proj", "Did you mean 'down_proj'"),
        ("attn", r"use '\*attn\*'"),
        ("q_proj,k_proj", "as a list"),
        (".*down_proj$", "'re:'"),
        ("layers.12", "matches no parameter"),
        ("", "matches no parameter"),
        ("re:down_proj", "matches no parameter"),
        ("re:(", "not a regular expression"),
    ],
)
def test_a_pattern_that_matches_nothing_is_an_error(llama, pattern, message):
    for config, patterns in [("s", {"exclude": [pattern]}), ("s", {"include": [pattern]}), ({pattern: "s"}, {})]:
        with pytest.raises(ValueError, match=message):
            select(llama, config, **patterns)


@pytest.mark.parametrize("patterns", [[nn.Linear], 3, [None]])
def test_patterns_are_text(llama, patterns):
    with pytest.raises(TypeError, match="name patterns"):
        select(llama, "s", exclude=patterns)


@pytest.mark.parametrize(("pattern", "reason"), [("bag", "an embedding table"), ("norm", "not a matrix")])
def test_asking_for_what_cannot_be_quantized_is_an_error(pattern, reason):
    llama = tiny("llama")
    llama.bag = nn.EmbeddingBag(8, 8)
    with pytest.raises(ValueError, match=reason):
        select(llama, "s", include=[pattern])
    with pytest.raises(ValueError, match=reason):
        select(llama, {"*": "s", pattern: "s"})


def test_a_mapping_takes_exact_names_then_the_first_match_then_the_star(llama):
    mapping = {"*": "rest", "down_proj": "down", "mlp": "mlp", "q_proj": None, "model.layers.3.mlp.down_proj": "exact"}
    chosen = schemes(llama, mapping)
    assert leaves(chosen) == (ATTENTION | MLP) - {"q_proj"}
    names = ["2.mlp.down_proj", "3.mlp.down_proj", "3.mlp.up_proj", "3.self_attn.k_proj"]
    assert [chosen[f"model.layers.{name}"] for name in names] == ["down", "exact", "mlp", "rest"]


def test_a_mapping_without_a_star_leaves_the_rest_float(llama):
    assert leaves(schemes(llama, {"mlp": "s"})) == MLP


def test_a_pattern_hidden_by_an_earlier_one_is_an_error(llama):
    with pytest.raises(ValueError, match="'down_proj' has no effect, because 'mlp'"):
        select(llama, {"mlp": "a", "down_proj": "b"})


def test_a_mapping_lifts_a_default_only_by_naming_it():
    with torch.device("meta"):
        model = tiny("qwen2_moe")
    chosen = schemes(model, {"mlp": "a", "lm_head": "b"})
    assert leaves(chosen) == MLP | {"gate_up_proj", "lm_head"}


def test_a_tensor_in_two_modules_is_quantized_in_both_or_neither():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    assert set(schemes(model)) == {"0", "1", "2"}
    assert [choice.reason for choice in select(model, "s", exclude="1")] == [
        "tied to 1.weight, which stays float",
        "excluded by '1'",
        None,
    ]
    with pytest.raises(ValueError, match="are one tensor"):
        select(model, {"0": "a", "1": "b"})


def test_a_module_under_two_names_answers_to_both():
    shared = nn.Linear(8, 8)
    model = nn.ModuleDict({"first": shared, "second": shared, "other": nn.Linear(8, 8)})
    assert set(schemes(model, exclude="second")) == {"other"}
    assert schemes(model, {"*": "a", "second": "b"}) == {"first": "b", "second": "b", "other": "a"}


def test_a_plan_with_a_key_for_each_of_many_weights():
    with torch.device("meta"):
        model = nn.ModuleList(nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(60)) for _ in range(50))
    plan = {f"{outer}.{inner}": f"s{inner % 3}" for outer in range(50) for inner in range(60)}
    assert schemes(model, plan) == plan
