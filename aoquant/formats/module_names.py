"""Module names and the patterns that configs match them with."""

from __future__ import annotations

import re
from collections.abc import Iterable

HEADS = re.compile(r"lm_heads?|embed_out")  # the last part of an output head's name
_EXPERT_NUMBER = re.compile(r"(?<=\bexperts\.)\d+(?=\.)")


def is_expert(module: str) -> bool:
    return ".experts." in module


def patterns_for(modules: Iterable[str], others: Iterable[str]) -> list[str]:
    """Regular expressions that match these modules and none of the others.

    They leave open what comes before `layers.0`, because engines rename it, and the expert's number where they can.
    """
    splits = {tuple(name.split(".")) for other in others for name in (other, _any_expert(other))}
    taken = {".".join(parts[start:]) for parts in splits for start in range(len(parts))}
    patterns = []
    for module in modules:
        endings = (ending for name in (_any_expert(module), module) for ending in _endings(name))
        ending = next((ending for ending in endings if ending not in taken), None)
        pattern = (r"(.*\.)?" if ending else "") + re.escape(ending or module).replace(r"\*", r"\d+") + "$"
        # transformers gives the experts the first group that has a pattern with that word in it.
        patterns.append(pattern if is_expert(module) else pattern.replace("experts", "expert[s]"))
    return list(dict.fromkeys(patterns))


def _any_expert(module: str) -> str:
    return _EXPERT_NUMBER.sub("*", module)


def _endings(module: str) -> list[str]:
    """A name's suffixes, from `layers.0.mlp.up_proj` to the whole name."""
    parts = module.split(".")
    lists = (index for index, part in enumerate(parts[:-1]) if parts[index + 1].isdigit() or part == "experts")
    shortest = next(lists, 0)
    return [".".join(parts[start:]) for start in range(shortest, -1, -1)]


def split_stacked(key: str) -> tuple[str, str] | None:
    """A stacked expert key as module and suffix: `experts.down_proj_scales` gives `experts.down_proj`, `scales`."""
    match = re.fullmatch(r"(.*\bexperts\.(?:gate_up|gate|up|down)_proj)(?:_(\w+))?", key)
    return (match[1], match[2] or "weight") if match else None
