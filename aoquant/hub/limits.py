"""Limits on a model's JSON files, and errors that name the field on which transformers has failed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aoquant import formats
from aoquant.utils import texts

MAX_NESTING = 64
# transformers makes a module, a list entry or a name for each of these before it looks at any tensor.
_COUNTS = {
    "layers": (2048, r"(?!max_|.*per_layer$)((.*_)?(layers?|depths?)|(.*_)?(num|n)_(.*_)?(layers|blocks)(_.*)?)"),
    "experts": (65_536, r"(.*_)?((num|n)_(.*_)?experts?|experts?_num)"),
    "heads, codebooks or stages": (65_536, r"(.*_)?(num|n)_(.*_)?(heads?|codebooks|quantizers|stages)"),
    "labels": (1_000_000, r"(.*_)?(num|n)_(labels|classes)"),
}
_LISTS_OF_COUNTS = ("depths", "num_blocks")  # other lists hold hidden sizes or indices
_MAX_KEY_LENGTH = 100
_SIZE = re.compile(r"(.*_)?(size|dim|heads?|layers?|experts|groups|embd|inner|model|ff|kv|embeddings|positions)")
_CORE_SIZE = re.compile(r"(.*_)?(heads?|hidden_size|vocab_size|head_dim|n_embd|d_model)|intermediate_size")
_NEVER_NEGATIVE = re.compile(r".*norm_eps(ilon)?|rope_theta")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)


def read_json(path: Path) -> dict[str, Any]:
    check_nesting(path, texts.read_config(path, legacy=True))
    return formats.read_json(path)


def check_nesting(path: Path, text: str) -> None:
    """Refuse JSON that is nested too deep. The text is scanned, since the parser would fail without saying where."""
    depth, field = 0, ""
    for token in map(re.Match.group, _JSON_TOKEN.finditer(text)):
        if token[0] == '"':
            field = token if depth == 1 else field
        elif (depth := depth + (1 if token in "[{" else -1)) > MAX_NESTING:
            raise ValueError(
                f"{path}: {field[:_MAX_KEY_LENGTH] or 'the JSON'} is nested more than {MAX_NESTING} deep, which is the "
                "limit. Repair the file, or get it again."
            )


def fields(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each setting's dotted name, its own key and its value, also within nested configs."""
    for key, value in settings.items():
        if isinstance(key, str) and len(key) <= _MAX_KEY_LENGTH and key not in ("label2id", "quantization_config"):
            if isinstance(value, Mapping):
                yield from fields(value, f"{prefix}{key}.")
            else:
                yield prefix + key, key, value


def layer_counts(settings: Mapping[str, Any]) -> dict[str, int]:
    pattern = _COUNTS["layers"][1]
    return {name: value for name, key, value in fields(settings) if type(value) is int and re.fullmatch(pattern, key)}


def check_counts(where: object, settings: Mapping[str, Any]) -> None:
    for name, key, value in fields(settings):
        if isinstance(value, int | float) and not value >= 0 and _NEVER_NEGATIVE.fullmatch(key):
            raise ValueError(f"{where}: {name} is {value!r:.60}, which would make the model's outputs NaN. Correct it.")
        values = value if isinstance(value, list) and key.endswith(_LISTS_OF_COUNTS) else [value]
        count = sum(each for each in values if isinstance(each, int | float))
        for noun, (limit, pattern) in _COUNTS.items():
            if count > limit and re.fullmatch(pattern, key):
                raise ValueError(f"{where}: {name} is {value!r:.60}, over the limit of {limit:,} {noun}. Correct it.")


@contextmanager
def naming_fields(path: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Name the config field at fault if building a config or a model fails. Nothing that can be built is refused."""
    try:
        yield
    except (MemoryError, OSError, ImportError, Warning):
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
        if suspects := _suspect_fields(settings, error):
            raise ValueError(f"{path}: transformers cannot use {suspects} ({reason}). Correct it.") from error
        if isinstance(error, ValueError | TypeError):  # of the call, or clear as it is
            raise
        raise ValueError(f"transformers cannot build the model that {path} describes ({reason}).") from error


def empty_sizes(settings: Mapping[str, Any]) -> str:
    """The settings that leave a weight with no rows or columns, in words."""
    found = ((name, value) for name, key, value in fields(settings) if _CORE_SIZE.fullmatch(key))
    return _listed([(name, value) for name, value in found if type(value) is int and value < 1])


def _suspect_fields(settings: Mapping[str, Any], error: Exception) -> str:
    """The fields that an error quotes by key or by value, or else the sizes that no tensor can have."""
    quoted = set(re.findall(r"""['"`]([^'"`\s]*)['"`]""", str(error)))
    quoted |= {str(key) for key in error.args} if isinstance(error, KeyError) else set()  # it may hold spaces
    quoted |= {"pad_token_id"} if "padding_idx" in str(error).lower() else set()  # torch's name for it
    own = [field for field in fields(settings) if not field[1].startswith("_")]
    sizes = [(name, value) for name, key, value in own if _SIZE.fullmatch(key) and value is not None]
    return (
        _listed([(name, value) for name, _, value in own if isinstance(value, str) and value and value in quoted])
        or _listed([(name, value) for name, key, value in own if key in quoted and key != "dtype"])
        or empty_sizes(settings)
        or _listed([(name, value) for name, value in sizes if _is_impossible(value, error)])
    )


def _is_impossible(size: object, error: Exception) -> bool:
    if isinstance(error, ZeroDivisionError):
        return size == 0
    return type(size) is int and (size >= 2**31 or (size < 0 and "negative" in str(error)))


def _listed(found: list[tuple[str, Any]]) -> str:
    return " or ".join(f"{name} = {value!r:.60}" for name, value in found[:4])
