"""Module names and the patterns that configs match them with."""

from __future__ import annotations

import re

from aoquant.formats.settings import Settings

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def compile_pattern(pattern: str, settings: Settings) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise settings.error(f"{pattern!r:.80} is not a regular expression ({error})") from None


def is_expert(module: str) -> bool:
    return ".experts." in module


def any_expert(module: str) -> str:
    """A pattern for this module in every expert of its layer."""
    return r"\d+".join(map(re.escape, _EXPERT_NUMBER.split(module))) + "$"


def split_stacked(key: str) -> tuple[str, str] | None:
    """Stacked experts are parameters, not modules: `experts.down_proj_scales` gives `experts.down_proj`, `scales`."""
    match = re.fullmatch(r"(.*\bexperts\.(?:gate_up|gate|up|down)_proj)(?:_(\w+))?", key)
    return (match[1], match[2] or "weight") if match else None
