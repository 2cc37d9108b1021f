"""`Speculation`: what a call asks of speculative decoding, under transformers' names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aoquant.engine.batch import MAX_DRAFTS
from aoquant.engine.settings import DRAFTER_OPTIONS, UnsupportedError, number

_NAMES = dict(zip(DRAFTER_OPTIONS, ("lookup", "assistant", "mtp"), strict=True))
_SCHEDULES = ("heuristic", "heuristic_transient", "constant")


@dataclass(frozen=True)
class Speculation:
    drafter: str  # "lookup", "assistant" or "mtp"
    max_drafts: int = MAX_DRAFTS
    constant: bool = False  # always verify as many as there are, whether or not that pays
    max_ngram: int = 8
    assistant: Any = None


def read(options: Mapping[str, Any], model: Any) -> Speculation | None:
    """The speculation that these options ask for, if any. One that can never work raises."""
    if not isinstance(options.get("use_mtp"), bool | None):
        raise ValueError(f"use_mtp must be True or False, not {options['use_mtp']!r:.60}")
    asked = [name for name in _NAMES if options.get(name) is not None and options[name] is not False]
    if not asked:
        return None
    if len(asked) > 1:
        raise UnsupportedError(f"{' and '.join(asked)} each name a drafter. Set all but one to None.")
    drafter = _NAMES[asked[0]]

    def count(name: str, default: int) -> int:
        return default if options.get(name) is None else number(name, options[name], int, 1)

    if (schedule := options.get("num_assistant_tokens_schedule")) not in (None, *_SCHEDULES):
        raise ValueError(f"num_assistant_tokens_schedule must be one of {', '.join(_SCHEDULES)}, not {schedule!r:.60}")
    if drafter == "assistant":
        _check_assistant(model, options["assistant_model"])
    return Speculation(
        drafter,
        min(count(asked[0] if drafter == "lookup" else "num_assistant_tokens", MAX_DRAFTS), MAX_DRAFTS),
        schedule == "constant",
        count("max_matching_ngram_size", Speculation.max_ngram),
        options.get("assistant_model"),
    )


def _check_assistant(model: Any, assistant: Any) -> None:
    if not all(hasattr(assistant, name) for name in ("config", "get_output_embeddings")):
        raise TypeError(f"assistant_model must be a causal transformers model, not {assistant!r:.60}")
    own, other = (each.config.get_text_config().vocab_size for each in (model, assistant))
    if own != other:
        raise UnsupportedError(
            f"the assistant's vocabulary has {other} tokens, and the model's {own}. "
            "Choose an assistant with the same tokenizer."
        )
