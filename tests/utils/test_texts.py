import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aoquant.utils.texts import read_config, read_text, read_texts

TEXTS = ["Why is the sky blue?", "naïve café", "天空 🌍", "tab\there, form\x0cfeed, next\x85line, sep\u2028arator"]
JSON_LINES = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))


@pytest.fixture
def read(tmp_path):
    def read(content, name="texts.txt", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_texts(path, **options)

    return read


@pytest.mark.parametrize(
    "content", ["\n".join(TEXTS) + "\n", "\n".join(TEXTS), JSON_LINES], ids=["lines", "open", "json"]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
def test_every_encoding_and_line_ending_gives_the_same_texts(read, content, ending):
    content = content.replace("\n", ending)
    for encoding in ["utf-8", "utf-16-le", "utf-16-be"]:
        assert read(content.encode(encoding)) == TEXTS
    for encoding in ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]:
        assert read(("\ufeff" + content).encode(encoding)) == TEXTS


def test_blank_lines_keep_their_rows_and_are_reported(read):
    with pytest.warns(UserWarning, match="lines 1, 3, 5: blank"):
        assert read("\n one \n \t\ntwo\n\n") == ["", "one", "", "two", ""]


def test_a_stray_carriage_return_does_not_shift_the_rows(read):
    with pytest.warns(UserWarning, match="line 1: a carriage return"):
        assert read("one\rstill one\ntwo\n") == ["one\rstill one", "two"]


def test_joined_files_and_a_dos_ending(read):
    assert read(codecs.BOM_UTF8 + b"one\r\n" + codecs.BOM_UTF8 + b"two\r\n\x1a") == ["one", "two"]


def test_a_legacy_encoding_is_not_guessed(read):
    data = "one\ncafé\n".encode("cp1252")
    with pytest.raises(ValueError, match=r"line 2: byte 0xe9 .* --encoding cp1252"):
        read(data)
    assert read(data, encoding="cp1252") == ["one", "café"]
    assert read("\ufeffcafé", encoding="cp1252") == ["café"]


@pytest.mark.parametrize(
    "content",
    [
        '\n{"text": "a"}\n\n  {"text": " b\\n"}  \n\n',
        '{\n  "text": "a"\n}\n{\n  "text": " b\\n"\n}\n',
        '{"Text": "a"}\n{"text": " b\\n", "Text": "c"}',
        '["a", " b\\n"]',
        '[\n  {"text": "a"},\n  {"text": " b\\n"}\n]\n',
    ],
)
@pytest.mark.parametrize("name", ["texts.txt", "texts.JSONL", "texts.json"])
def test_json_in_its_usual_shapes(read, content, name):
    assert read(content, name) == ["a", " b\n"]


@pytest.mark.parametrize("first", ["[1] Smith", "[1]", '"Quoted"', "{braces} are fine", "42"])
def test_lines_that_only_resemble_json_stay_text(read, first):
    assert read(f"{first}\nsecond\n") == [first, "second"]


def test_the_format_and_the_field_can_be_named(read):
    assert read('{"text": "a"}\n', "texts.jsonl", format="lines") == ['{"text": "a"}']
    assert read('"a"\n"b"\n', format="json") == ["a", "b"]
    assert read('{"text": "a", "body": "b"}\n', field="body") == ["b"]
    assert read("a, b\n", "texts.csv", format="lines") == ["a, b"]


@pytest.mark.parametrize(
    ("content", "name", "options", "message"),
    [
        ("", "a.txt", {}, "holds no text"),
        ("\ufeff\r\n", "a.txt", {}, "holds no text"),
        (b"PK\x03\x04\x14\x00\x06\x00 and the rest of a workbook", "a.xlsx", {}, "not text"),
        ("id,text\n1,a\n", "a.csv", {}, "is a table"),
        ("a", "a.txt", {"encoding": "utf-9"}, "unknown encoding 'utf-9'"),
        ("a", "a.txt", {"format": "lines", "field": "body"}, "read as plain lines"),
        ('{"text": "a"}\n\n{"text": "b\n', "a.txt", {}, "line 3, column 10: not valid JSON"),
        ('{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "a.txt", {}, "not valid JSON"),
        ('{"text": "a"}\n\n{"body": "b"}\n', "a.txt", {}, r"line 3: no field 'text' among \['body'\]"),
        ('{"text": "a"}\n{"text": null}\n', "a.txt", {}, "line 2: null is not text"),
        ('{"text": "a"},\n{"text": "b"},\n', "a.txt", {}, "line 1, column 14: .* --input-format lines"),
        ('["a", 7]', "a.json", {}, "item 2: 7 is not text"),
        ('["a", "b"]\n["c", "d"]\n', "a.jsonl", {}, "line 1: .* is not text"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(read, content, name, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, name, **options)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.text(), min_size=1), st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_json_lines_carry_any_text_exactly(tmp_path_factory, texts, escaped, encoding):
    path = tmp_path_factory.getbasetemp() / "property.jsonl"
    lines = [json.dumps({"text": text}, ensure_ascii=escaped) + "\n" for text in texts]
    path.write_text("".join(lines), encoding, newline="\r\n")
    assert read_texts(path) == texts


def test_a_whole_file_keeps_its_blank_lines_and_indents(tmp_path):
    (path := tmp_path / "prompt.txt").write_text("  one\n\ntwo\n", "utf-16", newline="\r\n")
    assert read_text(path) == "  one\n\ntwo\n"


@pytest.mark.parametrize("text", ["a", "Hi", "café", "“Quoted,” he said.", '"Quoted"', "Příliš žluťoučký"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"])
def test_short_files_which_detectors_misread(read, text, encoding):
    assert read(text.encode(encoding)) == [text]


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_config_in_cp1252_is_read_with_a_warning_that_names_the_byte(tmp_path, mark):
    (path := tmp_path / "config.json").write_bytes(mark + '{\n"a": "“José” €"}'.encode("cp1252"))
    with pytest.warns(UserWarning, match="line 2: byte 0x93 is not utf-8 text"):
        assert read_config(path, legacy=True) == '{\n"a": "“José” €"}'


def test_deeply_nested_json_is_refused_with_its_place(read):
    with pytest.raises(ValueError, match=r"a.jsonl, line 2: .* nested too deeply"):
        read('"a"\n' + "[" * 200_000, "a.jsonl")
