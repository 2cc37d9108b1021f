"""Text of any length as non-overlapping windows of tokens, read and tokenized a chunk at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import chain, islice
from numbers import Integral
from typing import Any

from aoquant.utils import texts as files

_CHUNK = 1 << 15  # characters that are tokenized at once
_FILE_NAME = re.compile(r"\S+\.(txt|text|raw|md|json|jsonl|ndjson|csv|tsv)", re.IGNORECASE)
_LAST_WORD = re.compile(r".*\s(\S*\w)(?= \w)", re.DOTALL)


@dataclass(frozen=True)
class TextFile:
    """A file, and the options of `texts.read_texts` that say how to read it."""

    path: Any
    options: Mapping[str, Any]


def as_file(texts: Any) -> TextFile | None:
    """The file that the argument names, if any. A mistyped name must not be scored as if it were the text."""
    short = isinstance(texts, str) and len(texts) < 4096
    named = short and (_FILE_NAME.fullmatch(texts) or os.path.isfile(os.path.expanduser(texts)))
    if named or isinstance(texts, os.PathLike):
        return TextFile(texts, {})
    return texts if isinstance(texts, TextFile) else None


def is_ordered(texts: Any) -> bool:
    """Whether iterating gives its members in order. A mapping or a data frame would give its keys."""
    return (
        isinstance(texts, Iterable) and not isinstance(texts, Mapping | Set | bytes) and not hasattr(texts, "columns")
    )


def items(texts: Any) -> Iterator[Any]:
    """One string, or the members of a collection that has an order."""
    if not is_ordered(texts):
        raise TypeError(f"strings, token ids or a file's path are needed, not a {type(texts).__name__}.")
    return iter([texts] if isinstance(texts, str) else texts)


def windows(texts: Any, tokenizer: Callable[[], Any], length: int) -> Iterator[list[int]]:
    """Whole windows. What is left over is dropped, unless it is all there is. Rows of ids are cut one by one."""
    if file := as_file(texts):
        return _split(_tokens(files.read_running_text(file.path, **file.options), tokenizer()), length)
    rest = items(texts)
    first = next(rest, "")
    rest = chain([first], rest)
    if isinstance(first, str):
        return _split(_tokens(_joined(rest), tokenizer()), length)
    if isinstance(first, Integral) or getattr(first, "ndim", None) == 0:
        return _split(map(_token_id, rest), length)
    return (window for row in rest for window in _split(map(_token_id, items(row)), length))


def checked(texts: Iterable[Any], noun: str = "text") -> Iterator[str]:
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise TypeError(f"{noun} {number} (counting from 1) is {text!r:.60}, not a string.")
        if broken := re.search("[\ud800-\udfff]", text):
            raise ValueError(
                f"{noun} {number} (counting from 1) holds {broken[0]!a}, which is not a whole character. "
                "It was cut inside a character or read in the wrong encoding."
            )
        yield text


def _token_id(value: Any) -> int:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if type(value) is not int:
        raise TypeError(f"token ids are whole numbers, not {value!r:.60}.")
    return value


def _joined(texts: Iterable[Any]) -> Iterator[str]:
    for number, text in enumerate(checked(texts)):
        yield from ("\n\n", text) if number else (text,)


def _split(tokens: Iterator[int], length: int) -> Iterator[list[int]]:
    if len(window := list(islice(tokens, length))) > 1:
        yield window
    while len(window := list(islice(tokens, length))) == length:
        yield window


def _tokens(parts: Iterable[str], tokenizer: Any) -> Iterator[int]:
    """The tokens of the parts as one text, after the start token if the tokenizer adds one."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    start = tokenizer("a")["input_ids"][:1]
    if start == [tokenizer.bos_token_id] != encode("a")[:1]:
        yield from start
    # A chunk ends between two words, and the next opens with the last of them again, because tokenizers treat the
    # start of a text apart. Only a chunk with no such place is cut blindly.
    pending, known = "", 0
    for part in parts:
        for offset in range(0, len(part), _CHUNK):
            pending += part[offset : offset + _CHUNK]
            if len(pending) >= _CHUNK:
                start, end = word.span(1) if (word := _LAST_WORD.match(pending)) else (len(pending), len(pending))
                yield from encode(pending[:end])[known:]
                pending, known = pending[start:], len(encode(pending[start:end]))
    yield from encode(pending)[known:]
