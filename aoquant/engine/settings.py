"""What one call of `Decoder.generate` asks for: its arguments, laid over the model's generation config."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from torch import Tensor

SUPPORTED = (
    *("max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("eos_token_id", "pad_token_id", "seed"),
)
# transformers' other options that change the result, each with the value at which it does nothing. None is off too.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "min_length"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("remove_invalid_values", "token_healing"), False),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"), []),  # noqa: RUF024
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")),
    **dict.fromkeys(("top_h", "max_time", "exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    "encoder_repetition_penalty": 1,
}
_TOP_K = 50  # transformers' default


class UnsupportedError(ValueError):
    """A model or an option that transformers' own `generate` can serve, and a `Decoder` cannot."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int
    min_new_tokens: int = 0
    ends: tuple[int, ...] = ()
    sampling: Sampling | tuple[Sampling, ...] = Sampling()  # the whole batch's, or each row's own


def unsupported(options: Mapping[str, Any]) -> list[str]:
    """The names of those options that would change transformers' result, and that a `Decoder` lacks."""
    return [name for name, neutral in _NEUTRAL.items() if options.get(name) not in (None, neutral)]


def merge(config: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """The options in force, without those that are None. Any that a `Decoder` would have to ignore is refused."""
    for name in asked:
        if name not in (*SUPPORTED, *_NEUTRAL) and (name, asked[name]) != ("use_cache", True):
            nearest = "max_new_tokens" if name == "max_length" else _nearest(name)
            remedy = f"Did you mean {nearest}=?" if nearest else "Use model.generate for it."
            raise UnsupportedError(f"Decoder.generate does not take {name}=. {remedy}")
    options = {name: value for name, value in {**config, **asked}.items() if value is not None}
    for name in unsupported(options):
        source = "" if name in asked else ", which the model's generation config sets"
        raise UnsupportedError(
            f"Decoder.generate does not support {name}={options[name]!r:.60}{source}. "
            f"Pass {name}=None to go without it, or use model.generate."
        )
    if asked.get("do_sample") is None and any(
        asked.get(name) is not None for name in ("temperature", "top_k", "top_p")
    ):
        options["do_sample"] = True
    if asked.get("max_new_tokens") is None:
        options["most_new_tokens"] = options.pop("max_new_tokens", None)
    return options


def resolve(options: Mapping[str, Any], prompt_length: int, max_length: int) -> Settings:
    """Check the values that `merge` gave, and that the prompt and its answer fit."""

    def get(name: str, default: Any, kind: type, least: float, most: float = math.inf) -> Any:
        return default if options.get(name) is None else number(name, options[name], kind, least, most)

    room = max_length - prompt_length
    # The generation config's lengths are only upper bounds: the caller did not ask for them.
    usual = get("most_new_tokens", get("max_length", max_length, int, 1) - prompt_length, int, 1)
    count = get("max_new_tokens", min(usual, room) if usual > 0 and room > 0 else max(room, 1), int, 1)
    if count > room:
        raise ValueError(
            f"the prompt's {prompt_length} tokens and {count} new make {prompt_length + count}, and this Decoder holds "
            f"{max_length}. Shorten the prompt, lower max_new_tokens, or raise max_length if the model allows it."
        )
    if options.get("do_sample", False) not in (True, False):
        raise ValueError(f"do_sample must be True or False, not {options['do_sample']!r:.60}")
    temperature = get("temperature", 1.0, float, 0)
    sampling = Sampling(
        temperature=temperature if options.get("do_sample") else 0.0,
        top_k=max(get("top_k", _TOP_K, int, -1), 0),  # vLLM and SGLang spell "all" as -1
        top_p=get("top_p", 1.0, float, 0, 1),
        repetition_penalty=get("repetition_penalty", 1.0, float, 0.01),
        seed=get("seed", None, int, 0, 2**64 - 1),
    )
    return Settings(count, min(get("min_new_tokens", 0, int, 0), count), token_ids(options, "eos_token_id"), sampling)


def token_ids(options: Mapping[str, Any], name: str) -> tuple[int, ...]:
    """An option that holds one id or several. Some configs use -1 for none."""
    value = options.get(name, ())
    value = value.tolist() if isinstance(value, Tensor) else value
    ids = (number(name, each, int, -1) for each in (value if isinstance(value, list | tuple | set) else [value]))
    return tuple(each for each in ids if each >= 0)


def number(name: str, value: Any, kind: type, least: float, most: float = math.inf) -> Any:
    fits = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not (fits and least <= value <= most and value != math.inf):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a {'whole ' * (kind is int)}number {bounds}, not {value!r:.60}")
    return kind(value)


def _nearest(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, SUPPORTED, n=1, cutoff=0.75)), None)
