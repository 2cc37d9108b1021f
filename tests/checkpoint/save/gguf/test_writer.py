"""GGUF files as the gguf package reads them, and what is refused. test_llama_cpp.py runs them."""

import sys

import pytest
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers

import aoquant
from aoquant import cli
from aoquant.formats import FormatError
from tests.checkpoint.save.gguf import sources
from tests.packers import tool


def read(file):
    """The metadata, and each tensor's type and values."""
    gguf = tool("gguf")
    reader = gguf.GGUFReader(file)
    values = {each.name: gguf.dequantize(each.data, each.tensor_type).copy() for each in reader.tensors}
    tensors = {each.name: (each.tensor_type.name, torch.from_numpy(values[each.name])) for each in reader.tensors}
    return {key: field.contents() for key, field in reader.fields.items()}, tensors


def save(model, path, tokenizer=None):
    tool("gguf")
    aoquant.save(model, path, format="gguf", tokenizer=tokenizer or sources.tokenizer())


def quantized(name, string="int4wo-32-sym", **overrides):
    model = sources.model(name, **overrides)
    aoquant.apply_quant(model, string)
    return model


@pytest.mark.parametrize(
    ("string", "kind"), [("int4wo-32-sym", "Q4_0"), ("int4wo-128-sym", "Q4_0"), ("iq4wo-32", "IQ4_NL")]
)
def test_four_bit_weights_keep_their_values(string, kind, tmp_path, recwarn):
    model = quantized("qwen3_moe", string)
    save(model, tmp_path)
    (metadata, tensors), layer = read(tmp_path / "model.gguf"), model.model.layers[1]
    wanted = dict(
        zip(("ffn_gate_exps", "ffn_up_exps"), layer.mlp.experts.gate_up_proj.dequantize().chunk(2, 1), strict=True)
    )
    wanted |= {
        "ffn_down_exps": layer.mlp.experts.down_proj.dequantize(),
        "attn_q": layer.self_attn.q_proj.weight.dequantize(),
    }
    for name, values in wanted.items():
        assert tensors[f"blk.1.{name}.weight"][0] == kind
        assert torch.equal(tensors[f"blk.1.{name}.weight"][1], values)
    assert (metadata["general.architecture"], metadata["qwen3moe.expert_count"]) == ("qwen3moe", 8)
    assert (metadata["tokenizer.ggml.pre"], metadata["tokenizer.chat_template"]) == ("qwen2", sources.TEMPLATE)
    assert len(metadata["tokenizer.ggml.tokens"]) == sources.VOCABULARY
    assert not [each for each in recwarn if "rounded" in str(each.message)]


def test_eight_bit_scales_are_rounded_with_a_warning(tmp_path):
    model = quantized("qwen3", "int8wo")
    with pytest.warns(UserWarning, match="rounded to float16"):
        save(model, tmp_path / "own.gguf")
    kind, values = read(tmp_path / "own.gguf")[1]["blk.0.ffn_up.weight"]
    wanted = model.model.layers[0].mlp.up_proj.weight.dequantize()
    assert kind == "Q8_0"
    torch.testing.assert_close(values, wanted, rtol=torch.finfo(torch.float16).eps, atol=0)


@pytest.mark.parametrize("name", sources.MODELS)
@pytest.mark.filterwarnings("ignore:the GGUF file has the text decoder alone")
def test_every_tensor_has_a_name_of_its_architecture(name, tmp_path):
    gguf = tool("gguf")
    save(sources.model(name), tmp_path)
    reader = gguf.GGUFReader(tmp_path / "model.gguf")
    (kind,) = (k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == reader.fields["general.architecture"].contents())
    known = {gguf.TENSOR_NAMES[each].split(".")[-1] for each in gguf.MODEL_TENSORS[kind]}
    known |= {"ffn_gate_exps", "ffn_up_exps"}  # the package lists only their joined form for Gemma 4
    assert {each.name.split(".")[2 if each.name.startswith("blk.") else 0] for each in reader.tensors} <= known


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_the_command_writes_what_load_and_save_do(method, tmp_path, capsys):
    tool("gguf")
    source, text = tmp_path / "source", tmp_path / "text.txt"
    sources.model("qwen3").bfloat16().save_pretrained(source)
    sources.tokenizer().save_pretrained(source)
    text.write_text(sources.TEXT * 8, "utf-8")
    options = {"torchao_config": "iq4wo-32"} | ({} if method == "rtn" else {"method": method, "calibration": str(text)})
    flags = [part for key, value in options.items() for part in (f"--{key.replace('_', '-')}", value)]
    cli.main(
        ["quantize", "--model", str(source), *flags, "--format", "gguf", "--output", str(tmp_path / "out" / "a.gguf")]
    )
    assert "a.gguf" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.gguf"]
    aoquant.save(aoquant.load(source, device_map="cpu", **options), source, format="gguf")
    assert (tmp_path / "out" / "a.gguf").read_bytes() == (source / "model.gguf").read_bytes()
    assert (source / "config.json").exists()
    assert read(source / "model.gguf")[1]["token_embd.weight"][0] == "BF16"


def test_what_is_left_out_is_said(tmp_path):
    with pytest.warns(UserWarning, match="text decoder alone, without .*vision_tower"):
        save(sources.model("gemma3_vl"), tmp_path)
    with pytest.warns(UserWarning, match="no sliding window"):
        save(sources.model("mistral", sliding_window=9), tmp_path)
    assert read(tmp_path / "model.gguf")[0]["llama.context_length"] == 9


@pytest.mark.parametrize(
    ("name", "string", "overrides", "words"),
    [
        ("llama", "int4wo-32", {}, "'int4wo-32-sym' .Q4_0. or 'iq4wo-32'"),
        ("llama", "nvfp4wo", {}, "'int4wo-32-sym'"),
        ("llama", "fp8wo", {}, "'int8wo'"),
        ("llama", "int8dq", {}, "'int8wo'"),
        ("llama", "int8wo", {"intermediate_size": 200}, "200 inputs"),
        ("llama", None, {"hidden_act": "gelu"}, "activation is gelu"),
        ("llama", None, {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ("phi3", None, {}, "not written for this phi3 model"),
        ("qwen3", None, {"attention_bias": True}, "q_proj.bias"),
        ("qwen3_moe", None, {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", None, {"mlp_only_layers": [0]}, "only some of its layers"),
        ("qwen3_5", None, {"linear_value_head_dim": 64}, "differ in size"),
        ("qwen3_5", "int8wo", {"linear_value_head_dim": 16, "linear_key_head_dim": 16}, "span two heads"),
        ("gemma2", None, {"tie_word_embeddings": False}, "not tied"),
        ("gemma3", None, {"query_pre_attn_scalar": 24}, "query_pre_attn_scalar"),
        ("gemma3", None, {"layer_types": ["full_attention", "sliding_attention"]}, "repeat evenly"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused(name, string, overrides, words, tmp_path):
    model = quantized(name, string, **overrides) if string else sources.model(name, **overrides)
    with pytest.raises(FormatError, match=words):
        save(model, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path):
    model, lowering, splitting = sources.model("qwen3"), sources.tokenizer(), sources.tokenizer()
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    splitting.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    cases = {"changes the text": lowering, "splits text": splitting, "not plain BPE": transformers.BertTokenizer()}
    for words, tokenizer in cases.items():
        with pytest.raises(FormatError, match=words):
            save(model, tmp_path, tokenizer)
    with pytest.raises(FormatError, match="more tokens than its 160"):
        save(sources.model("qwen3", vocab_size=160), tmp_path)
    with pytest.raises(ValueError, match="Pass tokenizer="):
        aoquant.save(model, tmp_path, format="gguf")


def test_only_a_gguf_file_is_replaced_and_only_by_a_whole_one(tmp_path):
    model, file = quantized("qwen3"), tmp_path / "model.gguf"
    file.write_text("notes")
    with pytest.raises(FileExistsError, match="not a GGUF file"):
        save(model, tmp_path)
    file.unlink()
    save(model, tmp_path)
    before, huge = file.read_bytes(), sources.model("qwen3")
    huge.model.layers[1].mlp.down_proj.weight.data *= 1e9
    aoquant.apply_quant(huge, "int8wo")
    with pytest.raises(FormatError, match="range of float16"):
        save(huge, tmp_path)
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], before)


def test_the_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"aoquant\[gguf\]"):
        aoquant.save(sources.model("qwen3"), tmp_path, format="gguf")


def test_a_gguf_name_without_the_format_is_warned_of_and_gguf_is_not_read(tmp_path):
    model = quantized("llama")
    with pytest.warns(UserWarning, match="add format='gguf'"):
        aoquant.save(model, tmp_path / "folder.gguf")
    aoquant.save(model, tmp_path / "out", format="gguf", tokenizer=sources.tokenizer())
    for name in "out", "out/model.gguf":
        with pytest.raises((OSError, ValueError), match="does not read it"):
            aoquant.load(tmp_path / name)
