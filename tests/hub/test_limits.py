"""A config that cannot be used is refused with its file and its field."""

import json

import pytest
import transformers

import aoquant
from aoquant.checkpoint.convert import convert
from aoquant.hub import limits
from aoquant.hub.tokenizer import load_tokenizer
from tests.checkpoint.checkpoints import config_of, edit_config, float_checkpoint
from tests.tiny_models import tiny


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("llama", "hidden_act", "SILU"),
        ("llama", "hidden_act", "silu "),
        ("llama", "pad_token_id", 10**6),
        ("llama", "rms_norm_eps", float("nan")),
        ("gpt2", "layer_norm_epsilon", -1e-5),
        ("llama", "rope_parameters.rope_theta", -1e4),
        ("llama", "auto_map", []),
        ("llama", "auto_map", None),
        ("llama", "num_attention_heads", 0),
        ("qwen3", "num_attention_heads", 0),
        ("llama", "num_key_value_heads", 0),
        ("llama", "dtype", "banana"),
        ("llama", "hidden_size", "128"),
        ("llama", "intermediate_size", -1),
        ("llama", "vocab_size", 10**30),
        ("llama", "rope_parameters.rope_type", "banana"),
        ("gpt2", "activation_function", "Gelu"),
        ("gpt2", "n_head", 0),
        ("llava", "text_config.hidden_act", "SILU"),
        ("llava", "vision_config.num_attention_heads", 0),
        ("llama", "num_hidden_layers", 10**6),
        ("llama", "num_labels", 10**9),
        ("gpt2", "n_layer", 10**6),
        ("t5", "num_decoder_layers", 10**6),
        ("mixtral", "num_local_experts", 10**8),
        ("deepseek_v3", "n_routed_experts", 10**8),
        ("dbrx", "ffn_config.moe_num_experts", 10**8),
        ("llava", "text_config.num_hidden_layers", 10**6),
        ("llava", "vision_config.num_labels", 1e9),
    ],
)
def test_a_bad_field_is_named(tmp_path, family, field, value):
    float_checkpoint(folder := tmp_path / "model", family)
    outer, _, key = field.rpartition(".")
    edit_config(folder, **({outer: config_of(folder)[outer] | {key: value}} if outer else {key: value}))
    with pytest.raises(ValueError, match=rf"config\.json.*\b{field}\b"):
        aoquant.load(folder)


def test_limits_hold_for_keywords_and_from_pretrained(tmp_path):
    float_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="num_labels is 1000000000, over the limit of 1,000,000"):
        aoquant.load(tmp_path, num_labels=10**9)
    edit_config(tmp_path, num_hidden_layers=10**6)
    with pytest.raises(ValueError, match="num_hidden_layers is 1000000"):
        convert(tmp_path, tmp_path / "out", torchao_config="int8wo")
    with pytest.raises(ValueError, match="num_hidden_layers is 1000000, over the limit of 2,048"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=aoquant.AoQuantConfig("int8wo"))


def test_settings_that_only_look_like_counts():
    settings = {"max_window_layers": 9999, "vocab_size_per_layer": 262144, "hidden_layers": [4096, 4096]}
    settings |= {"label2id": {"layers": 30000}, "num_experts": 16384, "moe_shared_expert_intermediate_size": 10**5}
    limits.check_counts("config.json", settings)
    with pytest.raises(ValueError, match="depths is"):
        limits.check_counts("config.json", settings | {"depths": [2, 10**6]})


@pytest.mark.parametrize("depth", [100, 100_000])
@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", "model.safetensors.index.json", "tokenizer_config.json", "header"],
)
def test_deeply_nested_json(tmp_path, name, depth):
    tiny("llama", num_hidden_layers=1).save_pretrained(tmp_path, max_shard_size="400KB")
    field = b'{"[text": "\\"[", "deep": ' + b"[" * depth + b"]" * depth
    if name == "header":
        path = min(tmp_path.glob("*.safetensors"))
        data = path.read_bytes()
        size = int.from_bytes(data[:8], "little") + len(field)
        path.write_bytes(size.to_bytes(8, "little") + field + b"," + data[9:])
    else:
        path = tmp_path / name
        path.write_bytes(field + (b"," + path.read_bytes()[1:] if path.exists() else b"}"))
    with pytest.raises(ValueError, match=rf'{path.name}: "deep" is nested more than 64 deep'):
        load_tokenizer("model", tmp_path) if "tokenizer" in name else aoquant.load(tmp_path)


def test_brackets_in_text_are_no_nesting(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(content := {"template": '\\"[{' * 100, "lists": [[]] * 100}))
    assert limits.read_json(path) == content
