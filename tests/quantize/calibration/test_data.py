import itertools
import json

import pytest
import torch

import aoquant
from aoquant.quantize.calibration import data
from tests.pretrained import embedding_model, language_model, letter_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*calibration tokens are too few")
TEXTS = ["The first text.", "And a second, longer one."]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
TOKENIZER = letter_tokenizer("<s> $A")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return aoquant.load(language_model(tmp_path_factory.mktemp("model")))


def rows(model, calibration):
    return [row.tolist() for row in data.Samples(model, calibration).rows()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\r\n\r\n".join(TEXTS)),
        ("a.jsonl", "".join(json.dumps({"id": 1, "Text": text}) + "\r\n\r\n" for text in TEXTS)),
        ("a.json", json.dumps(TEXTS, indent=2)),
    ],
)
def test_a_file_gives_what_its_strings_give(model, tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    expected = [TOKENIZER("\n\n".join(TEXTS))["input_ids"]]
    assert rows(model, tmp_path / name) == rows(model, str(tmp_path / name)) == rows(model, iter(TEXTS)) == expected


def test_conversations_go_through_the_chat_template(model, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHAT}))
    (tmp_path / "b.jsonl").write_text(f"{json.dumps(CHAT)}\n" * 2)
    expected = [TOKENIZER("user: Hi</s>assistant: Yes?</s>", add_special_tokens=False)["input_ids"]]
    assert rows(model, CHAT) == rows(model, [CHAT]) == rows(model, tmp_path / "a.jsonl") == expected
    assert rows(model, tmp_path / "b.jsonl") == expected * 2


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_count(model, side):
    expected = TOKENIZER(TEXTS)["input_ids"]
    padded = TOKENIZER(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    masked = {"input_ids": padded["input_ids"].masked_fill(padded["attention_mask"] == 0, 9)}
    masked["attention_mask"] = padded["attention_mask"]
    for form in (expected, padded, masked, [masked], padded["input_ids"], padded["input_ids"].numpy()):
        assert rows(model, form) == rows(model, data.read(form)) == expected
    assert rows(model, expected[0]) == rows(model, torch.tensor(expected[0])) == expected[:1]


def test_long_text_is_cut_into_windows_that_each_open_as_a_text_does(model, monkeypatch):
    monkeypatch.setattr(data, "MAX_TOKENS", 4 * data.WINDOW)
    samples = data.Samples(model, ["a " * 3000, "b " * 3000])
    found = samples.rows()
    assert len(found) == 4 and all(row[0] == 1 and len(row) >= data.WINDOW - 1 for row in found)
    assert "a" in TOKENIZER.decode(found[0]) and "b" in TOKENIZER.decode(found[-1])
    assert "left the rest" in samples.take_notes()[0]


def test_an_endless_stream_is_cut_short(monkeypatch):
    monkeypatch.setattr(data, "MAX_TOKENS", 10)
    assert data.read(itertools.repeat("text")) == ["text"] * 10


def test_an_embedding_model_sees_each_text_on_its_own(tmp_path):
    model = aoquant.load(embedding_model(tmp_path / "model"))
    (tmp_path / "a.txt").write_text("\n\n".join(TEXTS))
    assert rows(model, TEXTS) == rows(model, tmp_path / "a.txt") == letter_tokenizer("<s> $A </s>")(TEXTS)["input_ids"]


def test_little_text_gets_a_warning(model):
    with pytest.warns(UserWarning, match="16 calibration tokens are too few"):
        rows(model, TEXTS[:1])


@pytest.mark.parametrize(
    ("calibration", "kind", "message"),
    [
        ("texts.jsnol", FileNotFoundError, "no calibration file 'texts.jsnol'"),
        ("Some text. " * 1000, FileNotFoundError, "pass a list of strings"),
        ([], ValueError, "holds no text"),
        (["", " \n"], ValueError, "holds no text"),
        (["a", None], TypeError, "item 2 is None"),
        (["a", "\ud83d"], ValueError, "item 2 holds half of a character"),
        ([{"body": "a"}], ValueError, r"no field 'text'.*\['body'\]"),
        ({"text": ["a"]}, TypeError, "not a dict"),
        (torch.full((2, 3), 0.5), TypeError, "row of token ids"),
        (128, TypeError, "not 128"),
        ([[0, 0, 0]], ValueError, "nothing but padding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_data_is_refused_with_its_cause(model, calibration, kind, message):
    with pytest.raises(kind, match=message):
        rows(model, calibration)
