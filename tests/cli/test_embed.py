import errno
import io
import json
import os
import threading

import numpy as np
import pytest

import aoquant
from aoquant.cli import embed
from tests.pretrained import embedding_model

TEXTS = ["A cat.", "", "The sky is blue today.", "Hi"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return embedding_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def flags(bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS) + "\n", "utf-16", newline="\r\n")
    (tmp_path / "texts.jsonl").write_text("\n\n".join(json.dumps({"body": text}) for text in TEXTS), "utf-8-sig")
    return ["embed", "--model", bert, "--device", "cpu", "--input", "texts.jsonl", "--field", "body", "--output", "out"]


def test_rows_out_line_up_with_lines_in(command, bert, flags, tmp_path):
    model = aoquant.load(bert, torchao_config="int8wo", device_map="cpu")
    expected = np.stack([aoquant.embed(model, text) for text in TEXTS])
    status, out, err = command(*flags[:5], "--input", "texts.txt", "--output", "a.npy", "--torchao-config", "int8wo")
    assert (status, out) == (0, "") and "aoquant: warning: texts.txt, line 2: blank" in err
    assert np.load("a.npy").dtype == np.float32
    np.testing.assert_allclose(np.load("a.npy"), expected, atol=1e-5)
    assert command(*flags, "--torchao-config", "int8wo").status == 0
    assert np.array_equal(np.load("out"), np.load("a.npy"))
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "out", "texts.jsonl", "texts.txt"]


def test_embedding_flags_reach_the_model(command, bert, flags):
    _, _, err = command(*flags, "--pooling", "max", "--no-normalize", "--max-length", 12, "--prompt", "Q: ")
    assert "warning: truncated to 12 tokens: text 3" in err
    expected = aoquant.embed(bert, [f"Q: {text}"[:10] for text in TEXTS], pooling="max", normalize=False)
    np.testing.assert_allclose(np.load("out"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "absent.txt"], "absent.txt: No such file"),
        (["--input", "."], "Is a directory"),
        (["--field", "text"], "line 1: no field 'text'"),
        (["--output", "absent/out.npy"], "cannot write absent/out.npy: No such file"),
        (["--output", "texts.txt/out.npy"], "Not a directory"),
        (["--output", "."], "is not a file"),
        (["--output", "./texts.jsonl"], "is also the input"),
        (["--pooling", "avg"], "unknown pooling"),
        (["--prompt-name", "query"], "no prompt named"),
        (["--batch-size", "0"], "at least 1"),
    ],
)
def test_cheap_mistakes_are_refused_before_loading(refusal, flags, tmp_path, arguments, message):
    assert message in refusal(*flags, *arguments)
    assert sorted(os.listdir(tmp_path)) == ["texts.jsonl", "texts.txt"]


@pytest.mark.parametrize(("error", "status"), [(OSError(errno.ENOSPC, "No space left"), 1), (KeyboardInterrupt(), 130)])
def test_a_failed_write_keeps_the_earlier_result(command, flags, tmp_path, monkeypatch, error, status):
    def fail(vectors, path):
        path.write_bytes(b"half")
        raise error

    (tmp_path / "out").write_bytes(b"earlier")
    monkeypatch.setattr(embed, "_save", fail)
    assert command(*flags).status == status
    assert (tmp_path / "out").read_bytes() == b"earlier"
    assert sorted(os.listdir(tmp_path)) == ["out", "texts.jsonl", "texts.txt"]


def test_a_link_or_a_pipe_is_written_through(command, flags, tmp_path):
    (tmp_path / "out").symlink_to("target.npy")
    assert command(*flags).status == 0 and (tmp_path / "out").is_symlink()
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append((tmp_path / "pipe").read_bytes()), daemon=True)
    reader.start()
    assert command(*flags, "--output", "pipe").status == 0
    reader.join(10)
    assert np.array_equal(np.load(io.BytesIO(received[0])), np.load("target.npy"))
