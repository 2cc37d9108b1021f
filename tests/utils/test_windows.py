import json
import random

import pytest
import tokenizers
import transformers

from aoquant.utils import texts, windows
from tests.pretrained import letter_tokenizer

random.seed(0)
WORDS = ["the", "then", "cat", "cats", "naïve", "12", "345", "日本語", ",", ".", "'s", "\n", "\n\n", " ", "="]
TEXT = "".join(random.choice(["", " ", " ", " "]) + random.choice(WORDS) for _ in range(3000))


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
def test_pieces_give_the_tokens_of_the_whole_text(kind, monkeypatch):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = getattr(tokenizers.pre_tokenizers, kind)()
    backend.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=200, show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    monkeypatch.setattr(windows, "_CHUNK", 150)
    whole, found = tokenizer(TEXT)["input_ids"], list(windows.windows(TEXT, lambda: tokenizer, 64))
    assert found == [whole[start : start + 64] for start in range(0, len(whole) - 63, 64)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_read_in_blocks_is_the_whole_text(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_BLOCK", 64)
    parts = TEXT[:300].split("\n")
    forms = {
        "plain": (TEXT, TEXT),
        "lines": ("".join(json.dumps({"text": part}) + "\n" for part in parts), "\n\n".join(parts)),
        "list": (json.dumps(parts, indent=1), "\n\n".join(parts)),
        "pretty": ("\n".join(json.dumps({"text": part}, indent=1) for part in parts), "\n\n".join(parts)),
    }
    for name, (content, expected) in forms.items():
        (tmp_path / name).write_text(content, encoding, newline="\r\n")
        assert "".join(texts.read_running_text(tmp_path / name)) == expected


@pytest.mark.parametrize("name", ["corpus", "my notes.txt"])
def test_a_path_from_the_home_folder_is_read_and_not_taken_for_the_text(name, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / name).write_text("abcdefgh")
    tokenizer = letter_tokenizer("$A")
    assert list(windows.windows(f"~/{name}", lambda: tokenizer, 8)) == [tokenizer("abcdefgh")["input_ids"]]
