"""`load`'s arguments, and the config files that it reads."""

import json

import pytest
import torch

import aoquant
from tests.checkpoint.checkpoints import (
    TOOL_FREE,
    assert_close,
    assert_same_model,
    config_of,
    edit_config,
    edit_tensors,
    float_checkpoint,
    quantized_checkpoint,
)
from tests.tiny_models import outputs, tiny

AWQ = TOOL_FREE["awq-gemm"]
GPTQ = TOOL_FREE["gptq-act_order"]
ONE = {"num_hidden_layers": 1}


def test_an_old_gptq_folder_as_an_editor_saved_it(tmp_path):
    twin, _ = quantized_checkpoint(tmp_path, GPTQ)
    config = config_of(tmp_path) | {"architectures": ["LLaMAForCausalLM"]}
    (tmp_path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")), "utf-16")
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7]}', "utf-8-sig")
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    model = aoquant.load(str(tmp_path), kernel="reference")
    assert_close(outputs(model), outputs(twin))
    assert model.generation_config.eos_token_id == [2, 7]
    model.save_pretrained(tmp_path / "again")
    assert_same_model(aoquant.load(tmp_path / "again", kernel="reference"), model)


def test_dtypes(tmp_path):
    quantized_checkpoint(tmp_path / "awq", AWQ, dtype=torch.bfloat16)
    for said in ("bfloat16", None):  # the scales are float16, and must not decide
        edit_config(tmp_path / "awq", dtype=said)
        assert {parameter.dtype for parameter in aoquant.load(tmp_path / "awq").parameters()} == {torch.bfloat16}
    assert outputs(aoquant.load(tmp_path / "awq", dtype="FP16")).dtype == torch.float16
    with pytest.raises(ValueError, match="dtype must be"):
        aoquant.load(tmp_path / "awq", dtype=torch.int8)

    cls = type(float_checkpoint(tmp_path / "t5", "t5"))
    expected = aoquant.apply_quant(cls.from_pretrained(tmp_path / "t5", dtype=torch.float16), "int8wo")
    assert expected.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert_same_model(aoquant.load(tmp_path / "t5", torchao_config="int8wo", dtype=torch.float16), expected)

    edit_tensors(tmp_path / "t5", lambda tensors: tensors["shared.weight"][3].fill_(1e5))
    with pytest.raises(ValueError, match=r"shared\.weight holds values too large for float16"):
        aoquant.load(tmp_path / "t5", dtype="float16")


def test_the_model_class_and_settings(tmp_path):
    model = tiny("qwen3")
    model.model.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["Qwen3ForCausalLM"])
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight.*model_class="):
        aoquant.load(tmp_path)
    (tmp_path / "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    loaded = aoquant.load(tmp_path, attn_implementation="eager", use_cache=False)
    assert type(loaded) is type(model.model) and loaded.name_or_path == str(tmp_path)
    assert (loaded.config._attn_implementation, loaded.config.use_cache) == ("eager", False)
    assert_close(outputs(loaded), outputs(model.model))


def test_remote_code_runs_only_when_trusted(tmp_path):
    model = float_checkpoint(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class MineConfig(LlamaConfig):\n    model_type = 'mine'\n"
        "class MineForCausalLM(LlamaForCausalLM):\n    config_class = MineConfig\n"
    )
    classes = {"AutoConfig": "mine.MineConfig", "AutoModelForCausalLM": "mine.MineForCausalLM"}
    edit_config(tmp_path, auto_map=classes, architectures=["MineForCausalLM"])
    assert type(aoquant.load(tmp_path)) is type(model)
    edit_config(tmp_path, model_type="mine")
    for trust in (False, None):
        with pytest.raises(ValueError, match="trust_remote_code"):
            aoquant.load(tmp_path, trust_remote_code=trust)
    assert not (tmp_path / "ran").exists()
    loaded = aoquant.load(tmp_path, torchao_config="int8wo", trust_remote_code=True)
    assert type(loaded).__name__ == "MineForCausalLM"
    aoquant.save(loaded, tmp_path / "out")
    assert torch.equal(outputs(aoquant.load(tmp_path / "out", trust_remote_code=True)), outputs(loaded))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantization": "gptq"}, ValueError, "gptq was asked for.*is awq"),
        ({"torchao_config": "int8wo"}, ValueError, "is already int4wo-128"),
        ({"torchao_config": "int4wo-12"}, ValueError, "Did you mean"),
        ({"exclude": "mlp"}, ValueError, "need a config string"),
        ({"kernel": "marlin"}, ValueError, "marlin"),
        ({"torchao_cofig": "int8wo"}, TypeError, "Did you mean torchao_config="),
        ({"ignore_mismatched_sizes": True}, TypeError, "random"),
    ],
)
def test_options_that_contradict_the_checkpoint(tmp_path, options, error, message):
    quantized_checkpoint(tmp_path, AWQ, **ONE)
    with pytest.raises(error, match=message):
        aoquant.load(tmp_path, **options)


def test_the_checkpoints_own_scheme_is_harmless(tmp_path):
    quantized_checkpoint(tmp_path, AWQ, **ONE)
    assert_same_model(aoquant.load(tmp_path, torchao_config="int4wo-128"), aoquant.load(tmp_path))
