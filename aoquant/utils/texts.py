"""Text files as people save them: any byte-order mark or line ending, as plain lines, JSON Lines or a JSON list."""

from __future__ import annotations

import json
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

FORMATS = ("auto", "lines", "json")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_BLOCK = 1 << 18  # bytes
_BETWEEN_VALUES = re.compile(r"\s*")


class _Unreadable(ValueError):
    """An error with its remedy, and a second remedy that only some commands have a flag for."""

    def __str__(self) -> str:
        return ", or ".join(self.args) + "."


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """A file's text, or standard input's for `-`, with no byte-order mark and `\\n` for each line ending."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    return _decode(data, _encoding_of(data, encoding), path)


def read_config(path: Path, *, legacy: bool) -> str:
    """One of a model's files, less only a first byte-order mark and a last Ctrl-Z. `legacy` lets it be in cp1252."""
    data = path.read_bytes()
    try:
        text = data.decode(encoding := _encoding_of(data, None))
    except UnicodeDecodeError as error:
        problem = _undecodable(error, encoding, path)
        if not legacy or error.encoding != "utf-8":
            raise ValueError(f"{problem}. Save the file as UTF-8, or get it again.") from None
        warnings.warn(f"{problem}, so the file is read as cp1252. Save it as UTF-8 to be sure.", stacklevel=1)
        text = error.object.decode("cp1252", "replace")
    return text.removesuffix("\x1a")


def _encoding_of(data: bytes, named: str | None) -> str:
    """The encoding that a byte-order mark gives, or else the named one, or else UTF-16 or UTF-8.

    chardet and charset-normalizer misread short files without a word, and `json` knows unmarked UTF-16 only if it opens
    in ASCII. In a Latin script, UTF-16 has a zero in every other byte.
    """
    if (marked := json.detect_encoding(data)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    even, odd = (half.count(0) / max(len(half), 1) for half in (data[:4096:2], data[1:4096:2]))
    wide = max(even, odd) > 1 / 2 and min(even, odd) < 1 / 8
    return named or ("utf-8" if not wide else "utf-16-be" if even > odd else "utf-16-le")


def _undecodable(error: UnicodeDecodeError, encoding: str, path: str | Path, first_line: int = 1) -> str:
    line = error.object[: error.start].decode(encoding, "replace").count("\n") + first_line
    byte = error.object[error.start]
    return f"{_label(path)}, line {line}: byte {byte:#04x} is not {encoding.removesuffix('-sig')} text"


def _decode(data: bytes, encoding: str, path: str | Path, first_line: int = 1) -> str:
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r:.60}. Usual ones are utf-8, utf-16 and cp1252.") from None
    except UnicodeDecodeError as error:
        problem = f"{_undecodable(error, encoding, path, first_line)}. Save the file as UTF-8 text"
        raise _Unreadable(problem, "name its encoding (such as --encoding cp1252)") from None
    if first_line == 1 and text.startswith("{\\rtf1"):
        raise ValueError(
            f"{_label(path)} is rich text (RTF), whose markup would be read as words. Save it as plain text."
        )
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + first_line
        raise ValueError(f"{_label(path)}, line {line}: a NUL byte, so this is not text. Save the file as UTF-8 text.")
    # Files that were joined keep a mark at each seam, and DOS tools end a file with Ctrl-Z.
    text = re.sub(r"(?<!\r)\r+\n", "\n", text) if "\n" in text else text.replace("\r", "\n")
    return re.sub("(?m)^\ufeff+", "", text).removesuffix("\x1a")


def read_texts(
    path: str | Path, *, format: str = "auto", field: str | None = None, encoding: str | None = None
) -> list[str]:
    """One text for each line of a plain file, blank ones too, or for each record of a JSON file."""
    label, text = _label(path), read_text(path, encoding)
    if not text.strip():
        raise ValueError(f"{label} holds no text.")
    if _is_json(path, text, format, field):
        return [_text_of(record, field or "text", where) for where, record in _records(text, label)]
    return _lines(text, label)


def read_running_text(
    path: str | Path, *, format: str = "auto", field: str | None = None, encoding: str | None = None
) -> Iterator[str]:
    """A plain file as it is, or a JSON file's records with a blank line between them, a piece at a time."""
    blocks = _blocks(path, encoding)
    _, first = next(blocks)
    blocks = chain([(1, first)], blocks)
    if not _is_json(path, first, format, field):
        yield from (text for _, text in blocks)
        return
    if not re.match(r'\s*[{"].*[}"]\s*\n', first):  # a value spans lines, and so perhaps blocks
        blocks = iter([(1, "".join(text for _, text in blocks))])
    records = (record for line, text in blocks for record in _records(text, _label(path), line))
    for number, (where, record) in enumerate(records):
        yield "\n\n" * bool(number) + _text_of(record, field or "text", where)


def read_samples(path: str | Path) -> list[Any]:
    """A JSON file's records as they are, or a plain file as one text."""
    if Path(path).suffix.lower() in _TABLE_SUFFIXES:
        raise ValueError(f"{path} is a table. Save its column of text as JSON Lines or as a .txt file.")
    try:
        label, text = _label(path), read_text(path)
        return [record for _, record in _records(text, label)] if _is_json(path, text, "auto", None) else [text]
    except _Unreadable as error:
        raise _Unreadable(error.args[0]) from None  # no flag says how to read this file


def _blocks(path: str | Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """`read_text` in runs of whole lines, each with the number of its first."""
    with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).expanduser().open("rb") as file:
        data, line = file.read(_BLOCK), 1
        encoding = _encoding_of(data, encoding)
        # In UTF-16 and UTF-32, a newline's byte is also part of other characters.
        rest = file.read if re.search("16|32", encoding) else file.readline
        while True:
            yield line, (text := _decode(data + rest(), encoding, path, line))
            line += text.count("\n")
            if not (data := file.read(_BLOCK)):
                return


def _is_json(path: str | Path, text: str, format: str, field: str | None) -> bool:
    label, suffix = _label(path), Path(path).suffix.lower()
    if format == "auto" and suffix in _TABLE_SUFFIXES:
        raise ValueError(
            f"{label} is a table, whose header and other columns would be taken for text. "
            "Save the column as JSON Lines, or pass --input-format lines if each line is one text."
        )
    if format == "json" or (format == "auto" and (field or suffix in _JSON_SUFFIXES or _looks_like_json(text))):
        return True
    if field:
        raise ValueError(f"--field names a field of JSON records, but {label} is read as plain lines.")
    return False


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Words such as "line 3" or "lines 1, 2, 3, 4, 5 and 20 more", for a message."""
    rest = f" and {len(numbers) - 5} more" if len(numbers) > 5 else ""
    return f"{noun}{'s' * (len(numbers) != 1)} {', '.join(map(str, numbers[:5]))}{rest}"


def _label(path: str | Path) -> str:
    return "standard input" if path == "-" else str(path)


def _lines(text: str, label: str) -> list[str]:
    # Not `splitlines`, which also splits at form feeds and U+2028, and so would shift every later row.
    lines = [line.strip() for line in text.removesuffix("\n").split("\n")]
    if blank := [number for number, line in enumerate(lines, 1) if not line]:
        warnings.warn(
            f"{label}, {numbered('line', blank)}: blank, and kept as empty text so that rows match lines.", stacklevel=3
        )
    if returns := [number for number, line in enumerate(lines, 1) if "\r" in line]:
        warnings.warn(
            f"{label}, {numbered('line', returns)}: a carriage return inside the line does not start a new row.",
            stacklevel=3,
        )
    return lines


def _looks_like_json(text: str) -> bool:
    """Whether the file opens as an object or a list of texts does. A line such as "[1] Smith" does not."""
    return re.match(r'''\s*(\[\s*)?\{\s*"|\s*\[\s*"''', text) is not None


def _skip_space(text: str, start: int) -> int:
    found = _BETWEEN_VALUES.match(text, start)
    return found.end() if found else start


def _records(text: str, label: str, first_line: int = 1) -> Iterator[tuple[str, Any]]:
    """Each JSON value with its place, or the items of a file that is one list. A value may span lines."""
    # Not strict: a tab typed inside a string can mean only a tab.
    decoder = json.JSONDecoder(strict=False)
    first = start = _skip_space(text, 0)
    line = text.count("\n", 0, start) + first_line
    while start < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _Unreadable(
                f"{label}, line {error.lineno + first_line - 1}, column {error.colno}: not valid JSON ({error.msg}). "
                "Correct it",
                "pass --input-format lines if each line is one text",
            ) from None
        except RecursionError:
            raise ValueError(f"{label}, line {line}: the JSON is nested too deeply to be a record of text.") from None
        after = _skip_space(text, end)
        if isinstance(value, list) and (start, after) == (first, len(text)):
            yield from ((f"{label}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{label}, line {line}", value
        line += text.count("\n", start, after)
        start = after


def _text_of(record: Any, field: str, where: str) -> str:
    if isinstance(record, dict):
        near = [key for key in record if key.strip().lower() == field.strip().lower()]
        if field not in record and len(near) != 1:
            raise ValueError(f"{where}: no field {field!r} among {list(record)!r:.200}. Name the text's with --field.")
        record = record[field if field in record else near[0]]
    if not isinstance(record, str):
        raise ValueError(f'{where}: {json.dumps(record):.60} is not text. Give a string, or "" for none.')
    return record
