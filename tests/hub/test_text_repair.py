"""Every text file of a model's folder, in the forms that editors and shells give it."""

import json
import shutil
import string

import pytest
import torch
import transformers

import aoquant
from aoquant.hub import text_repair
from aoquant.hub.tokenizer import load_tokenizer
from tests.pretrained import CHAT_TEMPLATE, embedding_model, language_model, letter_tokenizer, write_json
from tests.tiny_models import outputs, tiny

FORMS = {
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "unmarked UTF-16": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
    "DOS": lambda text: text.replace("\n", "\r\n").encode() + b"\x1a",
}


def sharded_chat(folder):
    aoquant.save(aoquant.apply_quant(tiny("llama"), "int4wo-32"), folder, format="gptq", max_shard_size="150KB")
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "quantize_config.json", config["quantization_config"])
    write_json(folder / "generation_config.json", {"eos_token_id": [2, 7]})
    letter_tokenizer(chat_template={"default": f"{CHAT_TEMPLATE}\né", "other": "Say “Hi” to them"}).save_pretrained(
        folder
    )
    write_json(folder / "special_tokens_map.json", {"eos_token": "</s>"})
    assert (folder / "model.safetensors.index.json").exists()


def vocabulary_and_merges(folder):
    tiny("gpt2").save_pretrained(folder)
    symbols = ["<|endoftext|>", "Ġ", *string.ascii_letters, "Hi", "Ġt"]
    (folder / "vocab.json").write_text(json.dumps({s: n for n, s in enumerate(symbols)}, ensure_ascii=False), "utf-8")
    (folder / "merges.txt").write_text("#version: 0.2\nH i\nĠ t\n", "utf-8")
    write_json(folder / "added_tokens.json", {"<x>": len(symbols)})


def word_list(folder):
    embedding_model(folder)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhi\n\ufeff\n語\nthere\n", "utf-8")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 40})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"q": "語 "}, "default_prompt_name": "q"})


def behaviour(folder, tokenizer=None):
    model, tokenizer = aoquant.load(folder), tokenizer or load_tokenizer("it", folder)
    found = [tokenizer("Hi there<x>")["input_ids"], tokenizer.get_vocab(), tokenizer.chat_template]
    found += [outputs(model).tolist()]
    return [
        *found,
        model.generation_config.eos_token_id if model.can_generate() else aoquant.embed(model, "Hi").tolist(),
    ]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", params=[sharded_chat, vocabulary_and_merges, word_list])
def clean(request, tmp_path_factory):
    torch.manual_seed(0)
    request.param(folder := tmp_path_factory.mktemp("clean"))
    return folder, behaviour(folder, transformers.AutoTokenizer.from_pretrained(folder))


def edited(source, folder, form):
    for path, data in contents(shutil.copytree(source, folder)).items():
        if path.suffix != ".safetensors":
            path.write_bytes(FORMS[form](data.decode() + "\n" * (path.suffix != ".jinja")))
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_an_edited_folder_is_the_same_model_and_is_left_as_it_is(clean, tmp_path, form):
    before = contents(folder := edited(clean[0], tmp_path / "edited", form))
    assert behaviour(folder) == clean[1] and contents(folder) == before


@pytest.mark.parametrize("how", ["save", "save_pretrained"])
def test_what_is_saved_from_it_is_plain_enough_for_transformers(clean, tmp_path, how):
    model = aoquant.load(edited(clean[0], tmp_path / "edited", "PowerShell"))
    if not aoquant.report(model).coverage:
        aoquant.apply_quant(model, "int8wo")
    aoquant.save(model, tmp_path / "out") if how == "save" else model.save_pretrained(tmp_path / "out")
    assert behaviour(tmp_path / "out", transformers.AutoTokenizer.from_pretrained(tmp_path / "out"))[:3] == clean[1][:3]
    assert all(json.loads(path.read_text("utf-8")) for path in (tmp_path / "out").rglob("*.json"))


def test_a_clean_folder_needs_no_stand_in(clean):
    assert text_repair.view(clean[0], [path.name for path in clean[0].iterdir()]) == clean[0]


def test_a_carriage_return_that_is_a_token_stays(tmp_path):
    (tmp_path / "vocab.txt").write_bytes(b"\xef\xbb\xbfa\n\r\nb\n")
    assert text_repair.repaired(tmp_path / "vocab.txt") == b"a\n\r\nb\n"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("chat_template.jinja", "\ncafé".encode("cp1252"), "chat_template.jinja, line 2: byte 0xe9"),
        ("tokenizer_config.json", b'{\n"a": 1,\n}', r"tokenizer_config.json is not valid JSON .*line \d"),
        ("chat_template.jinja", "“Hi”".encode("utf-16-be"), "chat_template.jinja has a NUL byte"),
        ("tokenizer.json", b"", "tokenizer.json is not valid JSON"),
        ("generation_config.json", b"{ // mine\n}", "generation_config.json is not valid JSON .*line 1"),
    ],
    ids=range(5),
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, data, message):
    (language_model(tmp_path) / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        behaviour(tmp_path)


def test_a_config_in_a_code_page_is_read_with_a_warning(tmp_path):
    config = json.loads((language_model(tmp_path) / "config.json").read_text()) | {"author": "Zoë"}
    (tmp_path / "config.json").write_text(json.dumps(config, ensure_ascii=False), "cp1252")
    with pytest.warns(UserWarning, match="read as cp1252"):
        assert aoquant.load(tmp_path).config.author == "Zoë"
