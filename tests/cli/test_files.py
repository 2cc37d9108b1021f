"""Each flag that names a text file, with that file as Windows saves it."""

import json

import pytest
import torch

from tests.pretrained import embedding_model, language_model

LINES = [f"Line {number}, with caf\u00e9 and a tab\there." for number in range(40)]
TEXTS = {"txt": "\n".join(LINES) + "\n", "jsonl": "".join(f"{json.dumps({'text': line})}\n" for line in LINES)}
METHOD = ["--torchao-config", "int4wo-32", "--method", "gptq"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("models")
    language_model(
        folder / "llama", num_hidden_layers=1, max_position_embeddings=2048, vocab_size=98, initializer_range=0.2
    )
    embedding_model(folder / "bert")
    (folder / "other.txt").write_text("Some other text to score.")
    return folder


@pytest.mark.parametrize(
    ("kind", "arguments", "written"),
    [
        ("txt", ["generate", "--model", "llama", "--max-new-tokens", 8, "--prompt-file"], None),
        ("txt", ["embed", "--model", "bert", "--output", "out.npy", "--input"], "out.npy"),
        ("jsonl", ["eval", "--model", "llama", "--json", "--text"], None),
        ("txt", ["eval", "--model", "llama", "--json", "--text", "other.txt", *METHOD, "--calibration"], None),
        ("jsonl", ["quantize", "--model", "llama", "--output", "q", *METHOD, "--calibration"], "q/model.safetensors"),
    ],
    ids=["generate", "embed", "eval", "eval-calibration", "quantize"],
)
def test_the_result_is_that_of_a_plain_file(command, folder, monkeypatch, kind, arguments, written):
    monkeypatch.chdir(folder)
    results = []
    for encoding, newline in [("utf-8", "\n"), ("utf-16", "\r\n")]:
        (path := folder / f"text.{kind}").write_text(TEXTS[kind], encoding, newline=newline)
        status, out, err = command(*arguments, path, "--device", "cpu")
        assert status == 0, err
        results.append((folder / written).read_bytes() if written else out)
    assert results[0].strip() and results[0] == results[1]


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"caf\xe9", "line 1: byte 0xe9"), (b'{"text": 1,}', "not valid JSON"), (rb"{\rtf1\ansi Hi}", "rich text")],
    ids=["cp1252", "json", "rtf"],
)
def test_a_refusal_names_no_flag_that_would_not_help(refusal, folder, tmp_path, data, words):
    (path := tmp_path / "text.txt").write_bytes(data)
    line = refusal("quantize", "--model", folder / "llama", "--output", tmp_path / "q", *METHOD, "--calibration", path)
    assert words in line and "--encoding" not in line and "--input-format" not in line
