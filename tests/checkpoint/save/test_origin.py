"""What an export takes from the checkpoint that the model came from."""

import shutil

import huggingface_hub
import pytest
import torch
import transformers

import aoquant
from aoquant.checkpoint.convert import convert
from aoquant.models import running
from tests.checkpoint.checkpoints import (
    TOOL_FREE,
    assert_same_model,
    config_of,
    edit_config,
    edit_tensors,
    quantized_checkpoint,
    tensors_of,
)
from tests.pretrained import language_model
from tests.tiny_models import tiny

NORM, DRAFT = "model.norm.weight", "model.layers.2."
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def add_draft(folder, prefix=DRAFT):
    def change(tensors):
        old = "model.layers.1."
        tensors |= {key.replace(old, prefix): tensor.clone() for key, tensor in tensors.items() if old in key}

    edit_tensors(folder, change)
    edit_config(folder, num_nextn_predict_layers=1)


@pytest.fixture
def source(tmp_path):
    """In bfloat16, with a float32 norm, a draft layer after the last, and other tensors that Llama does not use."""
    folder = language_model(tmp_path / "float", dtype=torch.bfloat16)
    add_draft(folder)
    unused = {"mtp.fc.weight": torch.randn(8, 8), "mtp.steps": torch.tensor(3)}
    edit_tensors(folder, lambda tensors: tensors.update(unused | {NORM: torch.rand(len(tensors[NORM])) + 1}))
    return folder


def assert_copied(source, out, keys):
    old, new = tensors_of(source), tensors_of(out)
    keys = [key for key in old if key.startswith(keys)]
    assert keys and all(new[key].dtype == old[key].dtype and new[key].equal(old[key]) for key in keys)


@pytest.mark.parametrize("route", ["quantize", "gptq", "load", "from_pretrained", "save_pretrained"])
def test_what_is_not_quantized_is_exported_bit_for_bit(tmp_path, source, route):
    out = tmp_path / "out"
    if route in ("quantize", "gptq"):
        method = {"method": "gptq", "calibration": ["Some text to read. " * 4]} if route == "gptq" else {}
        convert(source, out, torchao_config="int8wo", **method)
    elif route == "load":
        aoquant.save(aoquant.load(source, torchao_config="int8wo"), out, max_shard_size="100KB")
    else:
        model = aoquant.apply_quant(from_pretrained(source), "int8wo")
        model.save_pretrained(out) if route == "save_pretrained" else aoquant.save(model, out)
    config = config_of(out)
    assert {"mtp.fc", f"{DRAFT}mlp.up_proj"} < {*config["quantization_config"]["ignore"]}
    assert config["num_nextn_predict_layers"] == 1
    aoquant.save(aoquant.load(out), out)
    assert_copied(source, out, (NORM, DRAFT, "mtp.", "model.embed_tokens"))


def test_what_the_user_changed_is_exported_as_changed(tmp_path, source):
    model = aoquant.load(source, torchao_config="int8wo")
    model.model.norm.weight.data[0] = 5
    aoquant.save(model, tmp_path / "edited")
    assert tensors_of(tmp_path / "edited")[NORM].equal(model.model.norm.weight)
    assert_copied(source, tmp_path / "edited", (DRAFT,))

    convert(source, tmp_path / "half", torchao_config="int8wo", dtype="float16")
    assert tensors_of(tmp_path / "half")["model.embed_tokens.weight"].dtype == torch.float16
    assert_copied(source, tmp_path / "half", (NORM,))


def test_layers_that_were_cut_off_are_not_carried(tmp_path):
    add_draft(language_model(tmp_path / "float"))
    model = aoquant.load(tmp_path / "float", torchao_config="int8wo", num_hidden_layers=1)
    aoquant.save(model, tmp_path / "out")
    assert not [key for key in tensors_of(tmp_path / "out") if key.startswith((DRAFT, "model.layers.1."))]
    assert config_of(tmp_path / "out")["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_without_its_source_a_model_warns_and_promises_no_draft_layer(tmp_path, source, fate):
    model = aoquant.load(source, torchao_config="int8wo")
    if fate == "deleted":
        (source / "model.safetensors").unlink()
    else:
        edit_tensors(source, lambda tensors: [tensor.add_(1) for tensor in tensors.values()])
    with pytest.warns(UserWarning) as seen:
        aoquant.save(model, tmp_path / "out")
    assert "draft (MTP) layer" in str(seen[0].message)
    assert (tmp_path / "out/tokenizer.json").exists() == (fate == "deleted")
    assert config_of(tmp_path / "out")["num_nextn_predict_layers"] == 0
    assert "mtp.fc.weight" not in tensors_of(tmp_path / "out")


@pytest.mark.parametrize("layout", ["awq-gemm", "fp8-block"])
def test_a_quantized_draft_layer_changes_format_with_the_rest(tmp_path, layout):
    twin, _ = quantized_checkpoint(tmp_path / "in", TOOL_FREE[layout])
    add_draft(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out")
    saved = tensors_of(tmp_path / "out")
    last = {key.replace("model.layers.1.", DRAFT): tensor for key, tensor in saved.items() if ".layers.1." in key}
    assert last.keys() == {key for key in saved if key.startswith(DRAFT)}
    assert all(saved[key].float().equal(tensor.float()) for key, tensor in last.items())
    assert_same_model(aoquant.load(tmp_path / "out"), aoquant.load(tmp_path / "in"))

    with pytest.warns(UserWarning, match="saved dequantized"):
        aoquant.save(aoquant.dequantize(aoquant.load(tmp_path / "in")), tmp_path / "plain")
    found = tensors_of(tmp_path / "plain")[f"{DRAFT}mlp.up_proj.weight"]
    torch.testing.assert_close(found, twin.model.layers[1].mlp.up_proj.weight)


@pytest.fixture
def revisions(tmp_path, monkeypatch):
    """The hub's cache, offline, with two revisions of org/name whose chat templates say which they are."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, folders = tmp_path / "hub/models--org--name", {}
    (repository / "refs").mkdir(parents=True)
    for name, commit in {"main": "a" * 40, "v1": "b" * 40}.items():
        folders[name] = language_model(repository / "snapshots" / commit, chat_template=name)
        (repository / "refs" / name).write_text(commit)
    edit_tensors(folders["main"], lambda tensors: tensors["model.embed_tokens.weight"].mul_(1.01))
    return folders


def load_revision(revision, **options):
    model = from_pretrained("org/name", revision=revision, cache_dir=huggingface_hub.constants.HF_HUB_CACHE)
    vars(model.config).pop("_commit_hash", None)  # older releases of transformers keep it
    return aoquant.apply_quant(model, "int4wo-128", **options)


@pytest.mark.parametrize("revision", ["v1", "main"])
def test_the_tokenizer_is_of_the_revision_that_was_loaded(tmp_path, revisions, revision):
    model = load_revision(revision)
    aoquant.save(model, tmp_path / "save")
    model.save_pretrained(tmp_path / "method")
    assert {(tmp_path / name / "chat_template.jinja").read_text() for name in ("save", "method")} == {revision}
    assert running.own_tokenizer(model).chat_template == revision


@pytest.mark.filterwarnings("ignore:.*calibration tokens")
def test_a_method_that_rescales_norms_does_not_hide_the_revision(tmp_path, revisions):
    model = load_revision("v1", method="awq", calibration=["Some text to read. " * 4])
    assert not model.model.layers[0].input_layernorm.weight.equal(tiny("llama").model.layers[0].input_layernorm.weight)
    aoquant.save(model, tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").read_text() == "v1"


@pytest.mark.parametrize("doubt", ["same weights", "not cached"])
def test_no_tokenizer_is_saved_if_the_revision_is_in_doubt(tmp_path, revisions, doubt):
    model = load_revision("v1")
    if doubt == "same weights":
        shutil.copy(revisions["v1"] / "model.safetensors", revisions["main"])
    else:
        revisions["v1"].rename(tmp_path / "elsewhere")
    with pytest.warns(UserWarning) as seen:
        aoquant.save(model, tmp_path / "out")
    assert any("no tokenizer was saved" in str(warning.message) for warning in seen)
    assert not (tmp_path / "out/chat_template.jinja").exists()


def test_a_trained_model_keeps_the_tokenizer_of_the_only_revision(tmp_path, revisions):
    shutil.rmtree(revisions["main"])
    model = load_revision("v1")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "proj" not in name:
                parameter.add_(0.5)
    aoquant.save(model, tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").read_text() == "v1"


class Counting(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.batch_norm = torch.nn.BatchNorm1d(4)
        self.register_buffer("tid2eid", torch.zeros(5, 2, dtype=torch.int64))
        self.register_buffer("mask", torch.zeros(3, 3, dtype=torch.bool))
        self.table = torch.nn.Parameter(torch.zeros(2, 2, dtype=torch.int32), requires_grad=False)


def test_integer_and_bool_tensors_are_saved_but_not_another_quantizers_codes(tmp_path):
    model = aoquant.apply_quant(Counting(tiny("llama").config).eval(), "int8wo")
    names = ("batch_norm.num_batches_tracked", "tid2eid", "mask", "table")
    for name in names:
        model.get_parameter_or_buffer(name).fill_(True if name == "mask" else 2**30 + 1)
    aoquant.save(model, tmp_path)
    for state in (tensors_of(tmp_path), aoquant.load(tmp_path, model_class=Counting).state_dict()):
        for name in names:
            torch.testing.assert_close(state[name], model.state_dict()[name], rtol=0, atol=0)
    model.register_buffer("qweight", torch.zeros(4, 4, dtype=torch.int32))
    with pytest.raises(ValueError, match="qweight is a int32 tensor"):
        aoquant.save(model, tmp_path)
