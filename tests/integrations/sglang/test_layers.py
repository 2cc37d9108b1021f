"""SGLang's own command line, layer classes and loader with aoquant's method. Its compiled kernels are not needed.

AOQUANT_TEST_SGLANG=/path/to/venv/bin/python pytest -m slow tests/integrations/sglang
"""

import os
from pathlib import Path

import pytest
import torch
import transformers

import aoquant
from tests.integrations.hosted_layers import CONFIG, run_ranks

PYTHON = os.environ.get("AOQUANT_TEST_SGLANG")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="AOQUANT_TEST_SGLANG does not name a Python that has SGLang and aoquant"),
]


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_rank_holds_its_slice(ranks, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    config, folders = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes), ["float", "awq"]
    floats, export = (tmp_path / each for each in folders)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(floats)
    aoquant.save(aoquant.load(floats, torchao_config=CONFIG), export, format="awq")
    for log in run_ranks([PYTHON, Path(__file__).with_name("layers.py")], ranks, tmp_path, floats, export):
        assert "layers agree" in log
        assert log.count("agrees on rank") == len(folders)
