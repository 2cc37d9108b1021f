import json
import shutil
from types import SimpleNamespace

import pytest
import transformers

import aoquant
from aoquant.checkpoint.convert import convert
from aoquant.checkpoint.load import calibrated
from aoquant.checkpoint.save import export
from tests.checkpoint.checkpoints import contents, tensors_of
from tests.hub.test_atomic import fill
from tests.pretrained import CHAT_TEMPLATE, language_model, letter_tokenizer
from tests.tiny_models import tiny

MINE = {"vocab.txt": b"a\nb\n", "merges.txt": b"left right\n", "vocab.json": b'{"a": 1}', "notes.txt": b"mine"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("float"))


@pytest.fixture(params=["quantize", "save", "save_pretrained"])
def save(request, source):
    if request.param == "quantize":
        return lambda folder: convert(source, folder, torchao_config="int8wo")
    model = aoquant.load(source, torchao_config="int8wo")
    return model.save_pretrained if request.param == "save_pretrained" else lambda folder: aoquant.save(model, folder)


def test_the_users_files_outlast_a_first_and_a_second_save(tmp_path, save):
    mine = MINE | {"model-00001-of-00009.safetensors": b"mine"}
    fill(tmp_path, mine)
    for _ in range(2):
        save(tmp_path)
        assert mine.items() <= contents(tmp_path).items()
        assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == CHAT_TEMPLATE


def test_a_file_that_is_no_checkpoints_is_not_replaced(tmp_path, save):
    configs = [("config.json", text) for text in (b'{"lr": 1}', b'{"model_type": "forest"}', b"[1]", b"lr: 1", b"")]
    others = ["model.safetensors", "quantize_config.json", "generation_config.json", "chat_template.jinja"]
    others += ["tokenizer.json", "tokenizer_config.json"]
    for number, (name, data) in enumerate([*configs, *((name, b"{}") for name in others)]):
        folder = fill(tmp_path / str(number), MINE | {name: data})
        with pytest.raises(FileExistsError, match=f"{name} is not part of a model's checkpoint"):
            save(folder)
        assert contents(folder) == MINE | {name: data}


@pytest.mark.parametrize("weights", ["best.safetensors", "model.safetensors", "pytorch_model.bin"])
def test_another_projects_config_and_weights_are_no_checkpoint(tmp_path, save, weights):
    mine = {"config.json": b'{"model_type": "cnn", "lr": 1}', weights: b"mine"}
    with pytest.raises(FileExistsError, match="is not part of a model's checkpoint"):
        save(fill(tmp_path, mine))
    assert contents(tmp_path) == mine


def test_a_tokenizer_and_config_that_were_saved_first_are_welcome(tmp_path, save):
    letter_tokenizer(pad_token="x").save_pretrained(tmp_path)
    before = contents(tmp_path)
    tiny("llama").config.save_pretrained(tmp_path)
    save(tmp_path)
    assert before.items() <= contents(tmp_path).items()
    assert aoquant.report(aoquant.load(tmp_path)).coverage


def test_an_old_tokenizers_own_word_lists_go_with_it(tmp_path, source):
    language_model(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps(letter_tokenizer().get_vocab()))
    (tmp_path / "special_tokens_map.json").write_text("{}")
    convert(source, tmp_path, torchao_config="int8wo")
    assert contents(tmp_path).keys() == contents(source).keys()


def test_the_models_own_folder_is_refused_under_any_name(tmp_path, source):
    model = shutil.copytree(source, tmp_path / "model")
    cached = shutil.copytree(source, tmp_path / "models--org--name/snapshots" / ("a" * 40))
    (tmp_path / "link").symlink_to(model)
    for path in model.iterdir():
        fill(tmp_path / "links", {}).joinpath(path.name).symlink_to(path)
    before = contents(tmp_path)
    pairs = [(model, model / "new/.."), (model, tmp_path / "link"), (model, tmp_path / "link/a/b/../..")]
    for name, output in [*pairs, (tmp_path / "link", model), (tmp_path / "links", model), ("org/name", cached)]:
        with pytest.raises(ValueError, match="own folder"):
            convert(name, output, torchao_config="int8wo", local_files_only=True)
    assert contents(tmp_path) == before
    convert(model, model / "new/../int8", torchao_config="int8wo")
    assert (model / "int8/config.json").exists() and not (model / "new").exists()


@pytest.mark.parametrize(("string", "method"), [("int4wo-128", "rtn"), ("int4wo-128", "gptq"), ("auto-12bit", "rtn")])
def test_a_lack_of_room_shows_before_the_work(tmp_path, source, monkeypatch, string, method):
    convert(source, tmp_path, torchao_config="int4wo-128")
    size, before = sum(tensor.nbytes for tensor in tensors_of(tmp_path).values()), contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**9, free=int(size * 0.8)))
        patch.setattr(export.Export, "write", None)
        patch.setattr(calibrated, "apply_quant", None)
        with pytest.raises(OSError, match="Make room"):
            convert(source, tmp_path, torchao_config=string, method=method)
    assert contents(tmp_path) == before
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**9, free=size))
    convert(source, tmp_path, torchao_config="int4wo-128")
