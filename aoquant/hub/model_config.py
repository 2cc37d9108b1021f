"""A model's transformers config: reading it, and untying its output head."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers

from aoquant.hub import limits, text_repair, thread_safety


def read_config(folder: Path, trusted: bool, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config without its quantization_config, and the options that are not config fields."""
    settings = limits.read_json(path := folder / "config.json")
    limits.check_counts(path, settings)
    if not isinstance(classes := settings.get("auto_map", {}), dict):
        raise ValueError(f"{path}: auto_map must be a JSON object, not {classes!r:.60}. Correct it, or remove it.")
    limits.check_counts("the call", options)
    with limits.naming_fields(path, settings), thread_safety.BUILDING:
        config, options = transformers.AutoConfig.from_pretrained(
            text_repair.view(folder, ["config.json"]), trust_remote_code=trusted, return_unused_kwargs=True, **options
        )
    for part in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    return config, {key: value for key, value in options.items() if key != "name_or_path"}


def clear_tie_flag(config: Any, remaining: Collection[str]) -> None:
    """Unset `tie_word_embeddings` if no tie remains. It covers all ties, and in T5 it also scales the logits."""
    if not remaining and not config.is_encoder_decoder:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
