import json
import os
import pickle
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import aoquant
from aoquant.core.scheme import STRINGS
from tests import packers
from tests.checkpoint.checkpoints import (
    TOOL_FREE,
    assert_close,
    assert_same_model,
    config_of,
    contents,
    float_checkpoint,
    mxfp4_checkpoint,
    quantized,
    quantized_checkpoint,
    tensors_of,
)
from tests.pretrained import CHAT_TEMPLATE, embedding_model, language_model, letter_tokenizer
from tests.tiny_models import FAMILIES, outputs, tiny, tokens

pytestmark = pytest.mark.filterwarnings("ignore:load this checkpoint with aoquant.load")
SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_every_scheme_comes_back_bit_for_bit_in_a_new_process(tmp_path):
    expected = {}
    for family in ("llama", "qwen2_moe", "bert"):
        for string in sorted({str(scheme) for scheme in STRINGS.values() if scheme.bits == 8 or not scheme.symmetric}):
            # 192 is ragged for groups of 128, and 128 for groups of 256.
            model = aoquant.apply_quant(tiny(family, torch.bfloat16, intermediate_size=192), string)
            folder = tmp_path / f"{family}-{string}"
            model.save_pretrained(folder, max_shard_size="40KB")
            assert len(list(folder.glob("*.safetensors"))) > 3
            assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
            assert "aoquant" not in (folder / "config.json").read_text()
            expected[folder.name] = outputs(model)
    python(
        "import sys, pathlib, torch, aoquant, safetensors.torch\n"
        "root, ids = pathlib.Path(sys.argv[1]), torch.tensor(eval(sys.argv[2]))\n"
        "torch.set_grad_enabled(False); torch.set_num_threads(int(sys.argv[3]))\n"
        "safetensors.torch.save_file({f.name: aoquant.load(f)(ids)[0] for f in list(root.iterdir())}, root / 'out')",
        tmp_path,
        tokens().tolist(),
        torch.get_num_threads(),
    )
    found = load_file(tmp_path / "out")
    assert len(expected) == 30 and [name for name in expected if not torch.equal(found[name], expected[name])] == []


@pytest.mark.parametrize("family", [*FAMILIES, "granitemoe", "jetmoe", "llava"])
def test_each_family_comes_back_as_it_was(tmp_path, family):
    model = aoquant.apply_quant(tiny(family, torch.bfloat16), "int4wo-256")
    aoquant.save(model, tmp_path)
    assert_same_model(aoquant.load(tmp_path), model)


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("mixtral", "model.layers.0.block_sparse_moe.experts.3.w3.qweight"),
        ("qwen2_moe", "model.layers.1.mlp.experts.3.up_proj.qweight"),
        ("llama4_text", "model.layers.0.feed_forward.experts.3.gate_proj.qweight"),
        ("granitemoe", "model.layers.0.block_sparse_moe.experts.3.w2.qweight"),
        ("llava", "language_model.model.layers.0.mlp.up_proj.qweight"),
    ],
)
def test_tensors_have_the_names_of_published_checkpoints(tmp_path, family, key):
    model = float_checkpoint(tmp_path / "float", family)
    aoquant.save(aoquant.apply_quant(model, "int4wo-128"), tmp_path / "awq", format="awq")
    keys = tensors_of(tmp_path / "awq").keys()
    assert key in keys
    assert {key for key in keys if key.endswith(".weight")} < tensors_of(tmp_path / "float").keys()


@pytest.mark.parametrize("format", ["compressed-tensors", "awq", "gptq", "gptq_v2"])
def test_the_formats_own_tool_unpacks_what_is_written(tmp_path, format):
    """transformers then puts the floats in their places, so a swapped gate or a misplaced expert shows."""
    width = 128 if format == "gptq_v2" else 192  # auto-round's reader fails on more outputs than inputs
    model = aoquant.apply_quant(tiny("mixtral", intermediate_size=width), "int4wo-128", kernel="reference")
    aoquant.save(model, tmp_path, format=format, max_shard_size=50_000)
    tensors, config = tensors_of(tmp_path), config_of(tmp_path)["quantization_config"]
    for module in [key.rpartition(".")[0] for key in tensors if key.endswith((".qweight", ".weight_packed"))]:
        own = {key.rpartition(".")[2]: tensors.pop(key) for key in list(tensors) if key.startswith(f"{module}.")}
        own |= {name: own[name].float() for name in ("scales", "weight_scale") if name in own}
        if format == "compressed-tensors":
            [group] = config["config_groups"].values()
            tensors[f"{module}.weight"] = packers.unpack_compressed(own, group)
        else:
            tensors[f"{module}.weight"] = (packers.unpack_awq if format == "awq" else packers.unpack_gptq)(own, config)
    twin = type(model).from_pretrained(None, config=model.config, state_dict=tensors)
    for name, tensor in quantized(model).items():
        torch.testing.assert_close(twin.get_parameter(name), tensor.dequantize(), rtol=2**-10, atol=2**-24)
    assert_same_model(aoquant.load(tmp_path, kernel="reference"), model, codes=format != "gptq")


def test_conversion_keeps_every_value_or_is_refused(tmp_path):
    twin, _ = quantized_checkpoint(tmp_path / "awq", TOOL_FREE["awq-gemm"], "qwen2_moe", num_hidden_layers=1)
    model = aoquant.load(tmp_path / "awq")
    for format in ("gptq", "compressed-tensors", "gptq_v2", "awq"):
        aoquant.save(model, tmp_path / "next", format=format)
        model = aoquant.load(tmp_path / "next")
        assert config_of(tmp_path / "next")["quantization_config"]["quant_method"] == format.removesuffix("_v2")
        assert all(torch.equal(each.dequantize(), twin.get_parameter(name)) for name, each in quantized(model).items())

    quantized_checkpoint(tmp_path / "gptq", TOOL_FREE["gptq-act_order"], num_hidden_layers=1)
    before = contents(tmp_path / "next")
    for model, format, remedy in (
        (aoquant.load(tmp_path / "gptq"), None, "gptq"),
        (aoquant.load(tmp_path / "gptq"), "awq", "gptq"),
        (aoquant.apply_quant(tiny("llama"), "fp8wo"), "gptq", "compressed-tensors"),
        (aoquant.apply_quant(tiny("llama"), "int8wo"), "awq", "compressed-tensors"),
    ):
        with pytest.raises(ValueError, match=f"cannot hold.*format='{remedy}'"):
            aoquant.save(model, tmp_path / "next", format=format)
    assert contents(tmp_path / "next") == before


def test_mxfp4_and_block_fp8_are_saved(tmp_path):
    mxfp4_checkpoint(tmp_path / "mxfp4")
    quantized_checkpoint(tmp_path / "fp8", TOOL_FREE["fp8-block"], "mixtral")
    for name in ("mxfp4", "fp8"):
        model = aoquant.load(tmp_path / name)
        model.save_pretrained(tmp_path / name)
        assert_same_model(aoquant.load(tmp_path / name), model)


def test_save_pretrained_however_the_model_was_quantized(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    quantize_(model, aoquant.config("int8wo"))  # which takes the head too, and so unties it
    model.save_pretrained(tmp_path / "torchao")
    assert config_of(tmp_path / "torchao")["tie_word_embeddings"] is False
    assert_same_model(aoquant.load(tmp_path / "torchao"), model)
    model.save_pretrained(tmp_path / "state", state_dict=model.state_dict(), safe_serialization=True)
    assert contents(tmp_path / "state") == contents(tmp_path / "torchao")
    model.save_pretrained(tmp_path / "other rank", is_main_process=False)
    assert not (tmp_path / "other rank").exists()


@pytest.mark.slow
def test_save_pretrained_of_an_unpickled_model(tmp_path):
    model = aoquant.apply_quant(tiny("llama"), "int8wo")
    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    python(
        "import sys, pickle; pickle.load(open(sys.argv[1] + '/pickle', 'rb')).save_pretrained(sys.argv[1])", tmp_path
    )
    assert_same_model(aoquant.load(tmp_path), model)


def test_a_tied_head_is_written_once_and_named_as_float(tmp_path):
    model = aoquant.apply_quant(tiny("mixtral", tie_word_embeddings=True), "int8wo", exclude="layers.1.mlp")
    aoquant.save(model, tmp_path, max_shard_size=1)
    assert "lm_head.weight" not in tensors_of(tmp_path)
    ignored = config_of(tmp_path)["quantization_config"]["ignore"]
    assert {"lm_head", "model.layers.0.block_sparse_moe.gate", "model.layers.1.block_sparse_moe.experts.2.w1"} < {
        *ignored
    }
    loaded = aoquant.load(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same_model(loaded, model)
    (tmp_path / "plain").touch()
    assert {path.stat().st_mode for path in tmp_path.iterdir()} == {(tmp_path / "plain").stat().st_mode}


def test_an_offloaded_model_is_saved(tmp_path):
    import accelerate

    model = aoquant.apply_quant(tiny("llama", tie_word_embeddings=True), "int8wo")
    aoquant.save(model, tmp_path / "plain")
    aoquant.save(accelerate.cpu_offload(model, "cpu"), tmp_path / "offloaded")
    assert contents(tmp_path / "offloaded") == contents(tmp_path / "plain")


@pytest.mark.parametrize("method", ["save", "save_pretrained"])
def test_after_dequantize_a_plain_float_model_is_written(tmp_path, method):
    twin, _ = quantized_checkpoint(tmp_path / "awq", TOOL_FREE["awq-gemm"], "mixtral")
    model = aoquant.dequantize(aoquant.load(tmp_path / "awq"))
    aoquant.save(model, tmp_path / "out") if method == "save" else model.save_pretrained(tmp_path / "out")
    assert "quantization_config" not in config_of(tmp_path / "out")
    assert "model.layers.0.block_sparse_moe.experts.0.w1.weight" in tensors_of(tmp_path / "out")
    assert_same_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), twin)


def test_tokenizer_template_and_generation_config_travel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = aoquant.load(language_model(tmp_path / "float").name, torchao_config="int8wo")
    monkeypatch.chdir(tmp_path / "float")
    model.generation_config.temperature = 0.3  # without do_sample, as published configs have it
    aoquant.save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "method")
    for folder in (tmp_path / "saved", tmp_path / "method"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.chat_template == CHAT_TEMPLATE
        assert tokenizer("Hi").input_ids == letter_tokenizer("<s> $A")("Hi").input_ids
        assert aoquant.load(folder).generation_config.temperature == 0.3

    aoquant.save(model, tmp_path / "saved", tokenizer=letter_tokenizer(pad_token="x"))
    model.save_pretrained(tmp_path / "saved")  # keeps the tokenizer that it finds
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (tokenizer.pad_token, tokenizer.chat_template) == ("x", None)

    model = aoquant.load(tmp_path / "method")
    (tmp_path / "method").rename(tmp_path / "gone")
    with pytest.warns(UserWarning, match="no tokenizer was saved"):
        aoquant.save(model, tmp_path / "bare")


def test_an_embedding_model_keeps_its_pooling(tmp_path):
    folder = embedding_model(tmp_path / "float", "qwen3", {"pooling_mode_lasttoken": True})
    model = aoquant.load(folder, torchao_config="int8wo")
    aoquant.save(model, tmp_path / "out")
    assert (tmp_path / "out/1_Pooling/config.json").read_text() == (folder / "1_Pooling/config.json").read_text()
    assert (aoquant.embed(tmp_path / "out", ["A cat", "Hi"]) == aoquant.embed(model, ["A cat", "Hi"])).all()


def test_saving_over_a_checkpoint_replaces_it_and_nothing_else(tmp_path):
    model = aoquant.load(language_model(tmp_path), torchao_config="int8wo")
    mine = {"notes.txt": "mine", "mine.safetensors": "mine", "runs/model.safetensors": "mine", "train.py": "mine"}
    (tmp_path / "runs").mkdir()
    for name, text in (mine | {"quantize_config.json": '{"bits": 4}'}).items():
        (tmp_path / name).write_text(text)
    for size in ("20KB", "50KB", "1GB"):
        aoquant.save(model, tmp_path, max_shard_size=size)
        assert_same_model(aoquant.load(tmp_path), model)
        counts = {re.sub(r"^model(-\d+)?", "", path.name) for path in tmp_path.glob("model*.safetensors")}
        assert len(counts) == 1 and (tmp_path / "model.safetensors.index.json").exists() == (size != "1GB")
    assert {name: (tmp_path / name).read_text() for name in mine} == mine
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("existing", [False, True])
def test_a_full_disk_changes_nothing(tmp_path, existing):
    resource = pytest.importorskip("resource")
    if existing:
        language_model(tmp_path / "new/out")
    model, before = aoquant.apply_quant(tiny("llama"), "int8wo"), contents(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be written"):
            aoquant.save(model, tmp_path / "new/out", max_shard_size=150_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_what_cannot_be_saved_is_refused_before_any_file(tmp_path):
    model = aoquant.apply_quant(tiny("llama"), "int8wo")
    with torch.device("meta"):
        empty = tiny("llama")
    for arguments, options, error, message in (
        ([torch.nn.Linear(2, 2)], {}, TypeError, "takes a transformers model"),
        ([model], {"format": "exl2"}, ValueError, "The formats are"),
        ([model], {"max_shard_size": "big"}, ValueError, "shard size"),
        ([model], {"tokenizer": "gpt2"}, TypeError, "loaded tokenizer"),
        ([tiny("llama")], {"format": "awq"}, ValueError, "no quantized weight"),
        ([empty], {}, ValueError, "meta device"),
        ([aoquant.apply_quant(tiny("llama"), Int8WeightOnlyConfig())], {}, ValueError, r"q_proj\.weight is a .*Int8"),
    ):
        with pytest.raises(error, match=message):
            aoquant.save(*arguments, tmp_path / "out", **options)
    assert os.listdir(tmp_path) == []
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        aoquant.save(model, tmp_path / "file" / "out")


@pytest.mark.parametrize(
    ("family", "string"),
    [("llama", "int4wo-128"), ("llama", "fp8wo"), ("bert", "int8wo"), ("mixtral", "int8wo"), ("qwen3_moe", "fp8wo")],
)
def test_transformers_loads_the_default_format(tmp_path, family, string):
    """Not int4 experts: transformers drops their zero points, and stops."""
    packers.tool("compressed_tensors")
    # Some releases round fp8 experts to bfloat16 whatever the model's dtype.
    model = tiny(family, torch.bfloat16, num_experts_per_tok=4) if family == "qwen3_moe" else tiny(family)
    aoquant.save(aoquant.apply_quant(model, string, kernel="reference"), tmp_path)
    theirs, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert_close(outputs(theirs), outputs(model))


@pytest.mark.parametrize("family", ["gpt2", "granitemoe", "gpt_oss", "llama4_text", "deepseek_v3"])
def test_saving_warns_just_when_transformers_would_leave_weights_random(tmp_path, family, recwarn):
    packers.tool("compressed_tensors")
    model = aoquant.apply_quant(tiny(family), "int8wo")
    aoquant.save(model, tmp_path)
    warned = any("may leave them random" in str(warning.message) for warning in recwarn)
    assert warned == bool(type(model).from_pretrained(tmp_path, output_loading_info=True)[1]["missing_keys"])


def test_a_prime_width_is_saved_with_a_warning_and_comes_back_small(tmp_path):
    model = aoquant.apply_quant(tiny("llama", intermediate_size=577), "int4wo-128")
    with pytest.warns(UserWarning, match="down_proj came out larger"):
        aoquant.save(model, tmp_path)
    assert_same_model(aoquant.load(tmp_path), model)


@pytest.mark.real
def test_transformers_without_aoquant_gives_our_logits_for_smollm2(tmp_path):
    packers.tool("compressed_tensors")
    model = aoquant.load(SMOL, torchao_config="int4wo-128", dtype="float32", kernel="reference")
    aoquant.save(model, tmp_path)
    python(
        "import sys; sys.modules['aoquant'] = None\n"
        "import torch, transformers, safetensors.torch\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])\n"
        "chat = [{'role': 'user', 'content': 'Why is the sky blue?'}]\n"
        "ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors='pt')['input_ids']\n"
        "with torch.no_grad():\n"
        "    safetensors.torch.save_file({'ids': ids, 'logits': model(ids).logits}, sys.argv[1] + '/out')",
        tmp_path,
    )
    theirs = load_file(tmp_path / "out")
    assert_close(theirs["logits"], outputs(model, theirs["ids"]))
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == 2


@pytest.mark.real
@pytest.mark.slow
def test_granite_moe_gives_the_same_answer_after_saving(tmp_path):
    def answer(model, tokenizer):
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :])

    model = aoquant.load(GRANITE, torchao_config="int4wo-128")
    aoquant.save(model, tmp_path, max_shard_size="200MB")
    loaded = aoquant.load(tmp_path)
    assert_same_model(loaded, model)
    first = answer(model, transformers.AutoTokenizer.from_pretrained(GRANITE))
    assert "Paris" in first and answer(loaded, transformers.AutoTokenizer.from_pretrained(tmp_path)) == first


@pytest.mark.real
def test_a_quantized_sentence_transformer_saves_itself(tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    aoquant.apply_quant(model, "int8wo", kernel="reference")
    model.prompts["mine"] = "Mine: "
    model.save(str(tmp_path), create_model_card=False)
    expected = model.encode(["The sky is blue."], prompt_name="mine")
    found = aoquant.embed(tmp_path, ["The sky is blue."], prompt_name="mine", kernel="reference")
    assert abs(found - expected).max() < 1e-5


@pytest.mark.parametrize(
    ("config", "format", "clash"),
    [
        ({"*": "int8dq", "layers.1.self_attn.k_proj": "fp8dq"}, None, r"layers\.1\.self_attn"),
        ({"*": "int4wo-128", "layers.0.mlp.up_proj": None}, "awq", r"layers\.0\.mlp"),
        ({"*": "int4wo-128", "up_proj": "int4wo-32"}, "awq", None),
        ({"*": "int4wo-128", "down_proj": "int8wo", "layers.0": None}, None, None),
    ],
)
def test_projections_that_vllm_joins_get_a_warning_if_they_differ(tmp_path, recwarn, config, format, clash):
    aoquant.save(aoquant.apply_quant(tiny("llama"), config), tmp_path, format=format)
    said = [str(warning.message) for warning in recwarn if "vLLM" in str(warning.message)]
    assert len(said) == bool(clash) and all(re.search(clash, each) for each in said)


@pytest.mark.parametrize("string", ["int4wo-128", "fp8wo"])
@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder", "causal CrossEncoder"])
def test_sentence_transformers_runs_what_its_own_save_wrote(tmp_path, kind, string):
    pytest.importorskip("compressed_tensors")
    cls = getattr(pytest.importorskip("sentence_transformers"), kind.split()[-1])
    if kind == "SentenceTransformer":
        embedding_model(tmp_path / "float")
    elif kind == "CrossEncoder":
        transformers.BertForSequenceClassification(tiny("bert").config).save_pretrained(tmp_path / "float")
        letter_tokenizer("<s> $A </s>").save_pretrained(tmp_path / "float")
    else:
        language_model(tmp_path / "float", chat_template=None)

    def run(model):
        texts = ["A cat", "Hi"]
        return torch.tensor(model.encode(texts) if kind == "SentenceTransformer" else model.predict([texts]))

    model = aoquant.apply_quant(cls(str(tmp_path / "float"), device="cpu"), string, kernel="reference")
    model.save(str(tmp_path / "out"), create_model_card=False)
    loaded, expected = cls(str(tmp_path / "out"), device="cpu"), run(model)
    # compressed-tensors dequantizes in the dtype of the scales, which is bfloat16 for int4.
    rounding = torch.finfo(torch.bfloat16).eps / 2
    spent = ("weight_scale", "weight_shape", "weight_zero_point")  # which transformers 5.17 keeps after it dequantizes
    found = {name: tensor for name, tensor in loaded.state_dict().items() if not name.endswith(spent)}
    torch.testing.assert_close(found, aoquant.dequantize(model).state_dict(), rtol=rounding, atol=0)
    torch.testing.assert_close(run(loaded), expected, rtol=0, atol=rounding / 4)
