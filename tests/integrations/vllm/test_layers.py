"""vLLM's own layer classes and weight loaders with aoquant's method. Its compiled library is not needed."""

from pathlib import Path

import pytest

from tests.integrations.hosted_layers import run_ranks
from tests.integrations.vllm.asking import PYTHON, needs_vllm

pytestmark = [pytest.mark.slow, needs_vllm]


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_each_rank_holds_its_slice(device, ranks, tmp_path):
    for log in run_ranks([PYTHON, Path(__file__).with_name("layers.py"), device], ranks, tmp_path):
        assert "layers agree" in log
