import re

from hypothesis import given, settings
from hypothesis import strategies as st

from aoquant.formats import module_names

NAMES = st.lists(st.sampled_from(["model", "layers", "0", "1", "10", "experts", "up"]), min_size=1, max_size=5)


def matches(patterns, module):
    return any(re.match(pattern, module) for pattern in patterns)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(NAMES.map(".".join), st.booleans(), max_size=12))
def test_patterns_match_their_modules_and_no_other(chosen):
    patterns = module_names.patterns_for([m for m in chosen if chosen[m]], [m for m in chosen if not chosen[m]])
    assert {module: matches(patterns, module) for module in chosen} == chosen


def test_a_renamed_prefix_still_matches():
    patterns = module_names.patterns_for(
        ["language_model.model.layers.0.mlp.up"], ["language_model.model.layers.10.mlp.up"]
    )
    assert matches(patterns, "model.language_model.layers.0.mlp.up")


def test_only_routed_experts_have_the_word():
    (pattern,) = module_names.patterns_for(["layers.0.mlp.shared_experts.up"], [])
    assert "experts" not in pattern
