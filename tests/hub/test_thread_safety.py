"""Loads that overlap with each other, and with other threads' own models."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import aoquant
from tests.checkpoint.checkpoints import assert_same_model, float_checkpoint
from tests.tiny_models import tiny

AUTO = transformers.AutoModelForCausalLM
TIED = {"tie_word_embeddings": True, "num_hidden_layers": 1}
LOADS = {
    "load": lambda folder: aoquant.load(folder, torchao_config="int8wo"),
    "config": lambda folder: AUTO.from_pretrained(folder, quantization_config=aoquant.AoQuantConfig("int8wo")),
    "plain": lambda folder: aoquant.apply_quant(AUTO.from_pretrained(folder), "int8wo"),
}


@pytest.mark.parametrize("names", [("load", "load", "load"), ("load", "config", "plain")])
def test_overlapping_loads_give_whole_models(tmp_path, monkeypatch, names):
    expected = aoquant.apply_quant(float_checkpoint(tmp_path, dtype=torch.bfloat16, **TIED), "int8wo")
    LOADS["load"](tmp_path)
    start, build = threading.Barrier(len(names)), transformers.LlamaModel.__init__

    def slowly(self, config):  # so that builds overlap, unless something keeps them apart
        threading.Event().wait(0.02)
        build(self, config)

    def work(name):
        start.wait()
        return [LOADS[name](tmp_path) for _ in range(3)]

    monkeypatch.setattr(transformers.LlamaModel, "__init__", slowly)
    with ThreadPoolExecutor(len(names)) as pool:
        models = [model for made in pool.map(work, names) for model in made]
    assert torch.get_default_dtype() == torch.float32
    for model in [*models, LOADS["load"](tmp_path)]:
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_same_model(model, expected)


@pytest.mark.parametrize("name", ["load", "config"])
def test_another_thread_builds_its_own_modules_meanwhile(tmp_path, monkeypatch, name):
    float_checkpoint(tmp_path, "llava", torch.bfloat16)
    config, build, made = tiny("qwen2", **TIED).config, transformers.LlamaModel.__init__, []

    def meanwhile(self, own):
        made.append(pool.submit(lambda: (torch.nn.Linear(2, 2).weight, torch.get_default_dtype())).result())
        made.append(pool.submit(transformers.Qwen2ForCausalLM, config))
        threading.Event().wait(0.1)
        build(self, own)

    monkeypatch.setattr(transformers.LlamaModel, "__init__", meanwhile)
    monkeypatch.setitem(globals(), "AUTO", transformers.AutoModelForImageTextToText)
    with ThreadPoolExecutor(1) as pool:
        loaded = LOADS[name](tmp_path)
    (weight, default), other = made[0], made[1].result()
    assert (weight.dtype, weight.device.type, default) == (torch.float32, "cpu", torch.float32)
    assert other.lm_head.weight is other.model.embed_tokens.weight and other.dtype == torch.float32
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.bfloat16}


def test_a_threads_dtype_acts_as_the_default_would(tmp_path):
    class Odd(transformers.PreTrainedModel):
        config_class = transformers.LlamaConfig

        def __init__(self, config):
            super().__init__(config)
            counts = torch.arange(1, 4)
            made = [torch.Tensor(3).fill_(1), counts.log(), counts / 2, counts.float(), torch.tensor([1.0])]
            made += [torch.ones(3, dtype=torch.float32) * 2, counts.to(torch.get_default_dtype()), torch.ones(3) * 2]
            self.odd = torch.nn.ParameterList(made)
            self.post_init()

    Odd(transformers.LlamaConfig()).save_pretrained(tmp_path)
    ours = aoquant.load(tmp_path, model_class=Odd, dtype=torch.bfloat16)
    dtypes = [parameter.dtype for parameter in Odd.from_pretrained(tmp_path, dtype=torch.bfloat16).parameters()]
    assert [parameter.dtype for parameter in ours.parameters()] == dtypes and len(set(dtypes)) == 2


@pytest.mark.parametrize("name", ["load", "config"])
def test_a_parameter_that_nothing_filled_is_an_error(tmp_path, monkeypatch, name):
    float_checkpoint(tmp_path, **TIED)
    monkeypatch.setattr(transformers.PreTrainedModel, "tie_weights", lambda *_, **__: None)
    with pytest.raises(ValueError, match=r"nothing has filled lm_head\.weight"):
        LOADS[name](tmp_path)
