"""Quantizing a float checkpoint as it is read."""

import gc
import pickle
import weakref

import pytest
import torch
import transformers

import aoquant
from tests.checkpoint.checkpoints import assert_same_model, float_checkpoint
from tests.tiny_models import FAMILIES, outputs

ONE = {"num_hidden_layers": 1}


@pytest.mark.parametrize("family", [*FAMILIES, "granitemoe", "jetmoe", "dbrx", "llava", "mamba2"])
@pytest.mark.filterwarnings("ignore:.*cannot be quantized")
def test_quantizing_while_loading_equals_quantizing_afterwards(tmp_path, family):
    cls = type(float_checkpoint(tmp_path, family, torch.bfloat16))
    expected = aoquant.apply_quant(cls.from_pretrained(tmp_path), "int4wo-64")
    model = aoquant.load(tmp_path, torchao_config="int4wo-64")
    assert_same_model(model, expected)
    assert aoquant.report(model).to_dict() == aoquant.report(expected).to_dict()
    assert not model.training
    assert not any(hasattr(getattr(part, "config", None), "quantization_config") for part in model.modules())


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("fp8dq-per_tensor", {}),
        ("int8wo", {"exclude": ["experts"], "kernel": "reference"}),
        ("int8wo", {"include": "lm_head"}),
        ({"self_attn": "int8wo", "*": "int4wo-32"}, {}),
        (None, {}),
    ],
)
def test_load_and_from_pretrained_take_the_arguments_of_apply_quant(tmp_path, config, options):
    float_checkpoint(tmp_path, "mixtral", tie_word_embeddings=True)
    auto = transformers.AutoModelForCausalLM
    expected = aoquant.apply_quant(auto.from_pretrained(tmp_path), config, **options)
    settings = aoquant.AoQuantConfig(config, **options)
    assert repr(aoquant.AoQuantConfig.from_dict(settings.to_dict())) == repr(settings)
    for model in (
        aoquant.load(tmp_path, torchao_config=config, **options),
        auto.from_pretrained(tmp_path, quantization_config=settings),
    ):
        assert_same_model(model, expected)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == ("include" not in options)


def test_a_stock_torchao_config_is_applied(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    model = aoquant.apply_quant(float_checkpoint(tmp_path), Int8WeightOnlyConfig())
    assert torch.equal(outputs(aoquant.load(tmp_path, torchao_config=Int8WeightOnlyConfig())), outputs(model))


def test_a_fused_float_layer_that_transformers_cuts_is_quantized_and_saved(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 160, **ONE}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model("nomic_bert", **sizes)).save_pretrained(
        tmp_path
    )
    expected = aoquant.apply_quant(transformers.AutoModel.from_pretrained(tmp_path), "int8wo")
    model = aoquant.load(tmp_path, torchao_config="int8wo")
    assert_same_model(model, expected)
    with pytest.warns(UserWarning, match="transformers' own names"):
        aoquant.save(model, tmp_path / "out")
    assert_same_model(aoquant.load(tmp_path / "out"), expected)


def test_nothing_of_the_loader_stays_with_the_model(tmp_path):
    float_checkpoint(tmp_path, "mixtral")
    model = aoquant.load(tmp_path, torchao_config="int8wo")
    assert b"aoquant.checkpoint" not in (pickled := pickle.dumps(model))
    assert torch.equal(outputs(pickle.loads(pickled)), outputs(model))
    gc.disable()
    try:
        weight = weakref.ref(aoquant.load(tmp_path, torchao_config="int8wo").model.layers[0].self_attn.q_proj)
        assert weight() is None  # so that dropping a model frees its memory at once
    finally:
        gc.enable()


@pytest.mark.real
def test_gpt2_by_its_hub_name():
    """Its keys lack the base prefix, its head is tied, and it has stale buffers."""
    name = "openai-community/gpt2"
    expected = aoquant.apply_quant(transformers.AutoModelForCausalLM.from_pretrained(name), "int8wo")
    model = aoquant.load(name, torchao_config="int8wo")
    assert model.name_or_path == name
    assert_same_model(model, expected)
