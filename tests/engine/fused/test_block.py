"""Blocks that are split across ranks, with real processes on gloo."""

import pytest

from tests.engine.fused.ranks import split_models_match
from tests.parallel.world import Worlds


@pytest.mark.slow
def test_logits_of_two_ranks(marlin_device, tmp_path):
    worlds = Worlds(tmp_path, "spawn")
    try:
        worlds.run(2, split_models_match, str(marlin_device))
    finally:
        worlds.close()
