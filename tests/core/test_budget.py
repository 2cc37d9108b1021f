import pytest

from aoquant.core.budget import parse_budget


@pytest.mark.parametrize(
    ("text", "usual", "limit"),
    [
        ("auto-4.5bit", "auto-4.5bit", 4500),
        (" AUTO-4.1 bits ", "auto-4.1bit", 4100),
        ("auto-6GB", "auto-6GB", 6 * 10**9),
        ("auto-0.5gib", "auto-0.5GiB", 2**29),
        ("auto-130.001MB", "auto-130.001MB", 130_001_000),
        ("auto-12345B", "auto-12345B", 12345),
    ],
)
def test_a_budget_in_bytes_for_8000_parameters(text, usual, limit):
    budget = parse_budget(text)
    assert (str(budget), budget.bytes_for(8000)) == (usual, limit) and parse_budget(usual) == budget


@pytest.mark.parametrize("text", ["auto", "auto-4.5", "auto-4,5bit", "auto--4bit", "auto-6G", "auto-4b", "auto-nanGB"])
def test_a_doubtful_budget_is_refused(text):
    with pytest.raises(ValueError, match="A budget is bits a parameter"):
        parse_budget(text)
