"""The parser of quantization configs, which may span several files and use old key names or any letter case."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from aoquant.formats.known_keys import Harmless
from aoquant.formats.module_tensors import FormatError
from aoquant.utils import texts

T = TypeVar("T")
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object, in UTF-8, UTF-16, UTF-32 with a BOM, or a Windows code page."""
    try:
        content = json.loads(texts.read_config(path, legacy=True))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON ({error}). Repair it, or get the file again.") from None
    if not isinstance(content, dict):
        raise FormatError(f"{path} must hold a JSON object, not {content!r:.40}")
    return content


class Settings:
    """A quantization config, merged from its sources. A setting given twice, by two files or names, must agree.

    A setting that is not given comes from `defaults`. The keys that were asked for are noted, for `unread`.
    """

    def __init__(self, sources: Mapping[str, object], defaults: Settings | None = None) -> None:
        self._defaults = defaults
        self._asked: set[str] = set()
        self._parts: list[tuple[Settings, Harmless]] = []
        self.where = " and ".join(sources)
        self._entries: list[tuple[str, str, Any]] = []
        for source, values in sources.items():
            if not isinstance(values, Mapping):
                raise FormatError(f"{source} must be a JSON object, not {values!r:.40}")
            self._entries += [
                (source, str(key).strip().lower(), value) for key, value in values.items() if value is not None
            ]

    def __contains__(self, name: str) -> bool:
        return any(key == name for _, key, _ in self._entries) or name in (self._defaults or ())

    def part(self, label: str, values: object, harmless: Harmless, inherit: bool = False) -> Settings:
        """A nested object of the config, whose keys `unread` reports too."""
        part = Settings({f"{self.where}, {label}": values}, self if inherit else None)
        self._parts.append((part, harmless))
        return part

    def under(self, values: Mapping[str, object]) -> Settings:
        """These settings as the defaults of `values`, which say in another format's terms what they mean."""
        return Settings({self.where: values}, self)

    def ignore_rest(self) -> None:
        """Leave every key out of `unread`."""
        self._asked.update(key for _, key, _ in self._entries)

    def unread(self, harmless: Harmless) -> Iterator[str]:
        """Each setting that was never asked for and is not known to be harmless, as `key = value`."""
        for _, key, value in self._entries:
            known = key in harmless and (not harmless[key] or str(value).strip().lower() in harmless[key])
            if key not in self._asked and not known and value not in ({}, []):
                yield f"{key:.60} = {value!r:.60}"
        for part, own in self._parts:
            yield from part.unread(own)

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{self.where}: {problem}")

    def word(self, *names: str, default: str = "") -> str:
        return self._get(names, default, _word, "text")

    def integer(self, *names: str, default: int) -> int:
        return self._get(names, default, whole_number, "a whole number")

    def flag(self, *names: str, default: bool = False) -> bool:
        return self._get(names, default, lambda value: _FLAGS[str(value).strip().lower()], "true or false")

    def mapping(self, name: str) -> Mapping[str, object]:
        return self._get([name], {}, lambda value: {**value}, "a JSON object")

    def raw(self, name: str) -> object:
        return self._get([name], None, lambda value: value, "")

    def group_size(self, default: int | None) -> int | None:
        """The group size, or None for per-channel scales, which configs write as -1."""
        size = self.integer("group_size", "q_group_size", "groupsize", default=default or -1)
        if size < 1 and size != -1:
            raise self.error(f"group_size must be positive, or -1 for per-channel scales, not {size}")
        return None if size == -1 else size

    def require_int32_words(self) -> None:
        if (word := self.word("pack_dtype", default="int32").removeprefix("torch.")) != "int32":
            raise self.error(f"codes are read from int32 words, but pack_dtype is {word}")

    def block(self, name: str) -> tuple[int, int] | None:
        """The rows and columns that share a scale, from `[128, 128]` or `"128x128"`."""
        return self._get([name], None, _block, "two positive numbers, such as [128, 128]")

    def _get(self, names: tuple[str, ...] | list[str], default: T, convert: Callable[[Any], T], kind: str) -> T:
        self._asked.update(names)
        found: list[tuple[str, T]] = []
        for source, key, value in self._entries:
            if key in names:
                try:
                    found.append((f"{source} has {key} = {value!r:.60}", convert(value)))
                except (KeyError, OverflowError, TypeError, ValueError):
                    raise FormatError(f"{source}: {key} must be {kind}, not {value!r:.60}") from None
                if found[-1][1] != found[0][1]:
                    raise FormatError(f"{found[0][0]}, but {found[-1][0]}. Remove the one that is wrong.")
        if found:
            return found[0][1]
        return self._defaults._get(names, default, convert, kind) if self._defaults else default


def whole_number(value: Any) -> int:
    if isinstance(value, bool) or not float(value).is_integer():
        raise ValueError(value)
    return int(float(value))


def _word(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value.strip().lower().replace("-", "_")


def _block(value: Any) -> tuple[int, int]:
    rows, columns = map(whole_number, value.lower().split("x") if isinstance(value, str) else value)
    if min(rows, columns) < 1:
        raise ValueError(value)
    return rows, columns
