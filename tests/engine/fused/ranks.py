"""What each rank runs."""

import pytest
import torch

from aoquant import shard
from aoquant.engine import families
from aoquant.engine.fused.model import why_not
from tests.engine.batches import padded
from tests.engine.fused.models import build, errors
from tests.kernels.cuda.emulator import emulate


def split_models_match(group, device):
    if device == "cpu":
        emulate(pytest.MonkeyPatch())
    for family, ep_size in ("llama", 1), ("qwen2_moe", 2):
        model = shard(build(family, torch.device(device)), group, ep_size=ep_size)
        assert families.why_not(model) is None and why_not(model, families.read(model)) is None
        assert errors(model, padded(device=device), 3).max() < 0.01
