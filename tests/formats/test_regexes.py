import re

import pytest

from aoquant import formats
from aoquant.formats import FormatError, regexes
from aoquant.formats.quant_config import Settings
from tests import packers

MODULE = "model.language_model.layers.10.self_attn.q_proj"
BACKTRACKING = r"(.|.|\w)*\1\d{5}"


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(regexes, "MAX_SECONDS", 0.1)


def test_matches_are_those_of_re():
    texts = [r"a\.b$", r"a\.b", r".*b$", r"a.b$", r"a\.b$", "$", r"(\w+\.)*c", r"a\.\d{1,3}$", r"(?!a).*", r"b$"]
    found = regexes.Patterns(texts, Settings({}))
    for name in ("a.b", "a.bc", "axb", "a.b.c", "a.12", "b"):
        assert found.matching(name) == [index for index, text in enumerate(texts) if re.match(text, name)]


@pytest.mark.parametrize("sign", ["+:", "-:", ""])
def test_a_backtracking_rule_is_refused(short_limit, sign):
    layout = packers.gptq()
    format = formats.from_config(layout.config | {"dynamic": {sign + BACKTRACKING: {"bits": 8}}})
    with pytest.raises(FormatError, match=r"\(\.\|\..*limit of 0.1 seconds"):
        format.read(MODULE, layout.pack(layout.weight(32, 128)))


def test_a_backtracking_target_is_refused(short_limit):
    group = {"targets": [f"re:{BACKTRACKING}"], "weights": {"num_bits": 8}}
    format = formats.from_config({"format": "int-quantized", "config_groups": {"group_0": group}})
    with pytest.raises(FormatError, match=r"limit of 0\.1 seconds"):
        format.read(MODULE, {}, (8, 8))


def test_many_matches_just_under_the_limit_share_it(short_limit):
    found = regexes.Patterns([BACKTRACKING], Settings({}))
    with pytest.raises(FormatError, match="limit"):
        for _ in range(10_000):
            found.matching("abcdefghi")


@pytest.mark.parametrize(
    "texts", [["((a{1000}){1000}){1000}"], ["a|" * 60_000], ["(" * 5000 + ")" * 5000], ["a.*"] * 10_001, ["("]]
)
def test_patterns_that_cannot_be_compiled_quickly_are_refused(texts):
    with pytest.raises(FormatError, match=r"limit|not a regular expression"):
        regexes.Patterns(texts, Settings({}))


def test_a_rule_for_each_expert_of_a_large_model_is_taken():
    texts = [rf"layers\.{layer}\.mlp\.experts\.{expert}\.up_proj$" for layer in range(60) for expert in range(384)]
    assert regexes.Patterns(texts, Settings({})).matching("layers.1.mlp.experts.2.up_proj") == [386]
