"""Checkpoints whose tensors have the right names and shapes, and which still are not the model."""

import json
import warnings

import pytest
import torch
import transformers
from safetensors.torch import save_file

import aoquant
from aoquant.checkpoint.convert import convert
from aoquant.hub import tensor_files
from tests.checkpoint.checkpoints import (
    TOOL_FREE,
    assert_close,
    edit_config,
    edit_tensors,
    float_checkpoint,
    quantized_checkpoint,
    tensors_of,
)
from tests.tiny_models import outputs

AWQ = TOOL_FREE["awq-gemm"]
AUTO = transformers.AutoModelForCausalLM
READERS = [
    lambda folder: aoquant.load(folder),
    lambda folder: AUTO.from_pretrained(folder, quantization_config=aoquant.AoQuantConfig("int8wo")),
    lambda folder: convert(folder, folder / "out", torchao_config="int8wo"),
]


def zero(path, start, stop):
    data = bytearray(path.read_bytes())
    data[start:stop] = bytes(len(data[start:stop]))
    path.write_bytes(data)


def test_a_file_whose_last_third_is_zeros(tmp_path):
    quantized_checkpoint(awq := tmp_path / "awq", AWQ, dtype=torch.bfloat16)
    float_checkpoint(floats := tmp_path / "float")
    for folder in (awq, floats):
        zero(path := folder / "model.safetensors", path.stat().st_size * 2 // 3, None)
    with pytest.warns(UserWarning, match=r"zeros fill .*\.scales.* in .*model\.safetensors"):
        assert any("zeros fill" in note for note in aoquant.report(aoquant.load(awq)).notes)
    for read in READERS:
        with pytest.warns(UserWarning, match=r"zeros fill .*layers\.1\.self_attn\.v_proj\.weight, model\.norm\.weight"):
            read(floats)


@pytest.mark.parametrize(
    ("key", "start", "stop"),
    [("model.norm.weight", 0, 512), ("lm_head.weight", 160 * 512 - 1300, 160 * 512), ("lm_head.weight", 0, 1300)],
)
def test_a_small_hole(tmp_path, key, start, stop):
    float_checkpoint(tmp_path, num_hidden_layers=1)
    offset = tensor_files.Files([path := tmp_path / "model.safetensors"]).entries[key].offset
    zero(path, offset + start, offset + stop)
    with pytest.warns(UserWarning, match=f"zeros fill all or much of {key} in"):
        aoquant.load(tmp_path)


@pytest.mark.parametrize("family", ["gemma", "bert"])
def test_zeros_that_belong(tmp_path, family):
    """A padded vocabulary, a padding token's row, biases, and norms that start as zeros."""
    float_checkpoint(tmp_path, family)

    def pad(tensors):
        for key, tensor in tensors.items():
            tensor[-20 if "embed_tokens" in key or "word" in key else 0 if "bias" in key else len(tensor) :] = 0

    edit_tensors(tmp_path, pad)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "zeros fill")
        assert aoquant.report(aoquant.load(tmp_path)).notes == []


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "model.norm.weight", "nan"),
        ("llama", "model.embed_tokens.weight", "-inf"),
        ("qwen2", "model.layers.1.self_attn.q_proj.bias", "inf"),
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias", "nan"),
    ],
)
def test_any_tensor_that_is_not_finite(tmp_path, family, key, value):
    float_checkpoint(tmp_path, family)
    edit_tensors(tmp_path, lambda tensors: tensors[key].view(-1)[2].fill_(float(value)))
    for read in READERS:
        with pytest.raises(ValueError, match=f"{key} holds NaN or infinite"):
            read(tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_mask_may_be_infinite(tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 32}
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes))
    model.final_logits_bias[0, 1] = -torch.inf
    model.save_pretrained(tmp_path)
    assert torch.equal(aoquant.load(tmp_path).final_logits_bias, model.final_logits_bias)


@pytest.mark.parametrize(("family", "field"), [("llama", "num_hidden_layers"), ("gpt2", "n_layer")])
def test_a_config_with_fewer_layers_than_its_file(tmp_path, family, field):
    float_checkpoint(tmp_path, family)
    expected, settings = AUTO.from_pretrained(tmp_path, **{field: 1}), aoquant.AoQuantConfig()
    assert_close(outputs(aoquant.load(tmp_path, **{field: 1})), outputs(expected))
    assert_close(outputs(AUTO.from_pretrained(tmp_path, quantization_config=settings, **{field: 1})), outputs(expected))
    edit_config(tmp_path, **{field: 1})
    for read in READERS:
        with pytest.raises(ValueError, match=rf"has \w+\.\w+\.1\..*only 1 such layers \({field}\)"):
            read(tmp_path)
    assert_close(outputs(aoquant.load(tmp_path, **{field: 1})), outputs(expected))


def test_fewer_quantized_layers_on_purpose(tmp_path):
    twin, _ = quantized_checkpoint(tmp_path, AWQ)
    del twin.model.layers[1]
    assert_close(outputs(aoquant.load(tmp_path, num_hidden_layers=1, kernel="reference")), outputs(twin))


def test_draft_layers_load_up_to_their_declared_number(tmp_path):
    model = float_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=3)
    del model.model.layers[2]
    edit_config(tmp_path, num_hidden_layers=2, num_nextn_predict_layers=1)
    assert_close(outputs(aoquant.load(tmp_path)), outputs(model))
    edit_config(tmp_path, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"has model\.layers\.2\."):
        aoquant.load(tmp_path)


def test_bytes_that_belong_to_no_tensor(tmp_path):
    float_checkpoint(tmp_path, num_hidden_layers=1)
    data = (path := tmp_path / "model.safetensors").read_bytes()
    path.write_bytes(data + b"\n")
    for read in READERS:
        with pytest.raises(ValueError, match=r"model\.safetensors has 1 bytes after its last tensor, model\.norm"):
            read(tmp_path)
    path.write_bytes(data.replace(b"[0,81920]", b"[4,81924]"))
    with pytest.raises(ValueError, match=r"data_offsets of lm_head\.weight in .*model\.safetensors"):
        aoquant.load(tmp_path)


def reshard(folder, shards, index):
    (folder / "model.safetensors").unlink(missing_ok=True)
    for name, tensors in shards.items():
        save_file(tensors, folder / f"{name}.safetensors", {"format": "pt"})
    weight_map = {key: f"{name}.safetensors" for key, name in index.items()}
    (folder / tensor_files.INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.mark.parametrize("reused", ["a", "z"])
def test_the_index_decides_which_shard_a_tensor_comes_from(tmp_path, reused):
    model = float_checkpoint(tmp_path, tie_word_embeddings=True)
    tensors, table = tensors_of(tmp_path), "model.embed_tokens.weight"
    stale = {key: torch.randn_like(tensor) for key, tensor in tensors.items()}
    stale |= {"lm_head.weight": stale[table], "model.layers.2.input_layernorm.weight": torch.ones(128)}
    shards = {reused: stale | {table: tensors.pop(table)}, "new": tensors}
    reshard(tmp_path, shards, index := dict.fromkeys(tensors, "new") | {table: reused})
    for loaded in (aoquant.load(tmp_path), AUTO.from_pretrained(tmp_path, quantization_config=aoquant.AoQuantConfig())):
        assert torch.equal(outputs(loaded), outputs(model))
        assert "the index does not take" in aoquant.report(loaded).notes[0]

    del tensors["model.norm.weight"]  # the stale one must not stand in for it
    reshard(tmp_path, shards, index)
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        aoquant.load(tmp_path)


def test_an_index_that_forgets_a_tensor(tmp_path):
    model = float_checkpoint(tmp_path)
    tensors = tensors_of(tmp_path)
    reshard(tmp_path, {"only": tensors}, dict.fromkeys(tensors.keys() - {"model.norm.weight"}, "only"))
    assert torch.equal(outputs(aoquant.load(tmp_path)), outputs(model))
