"""What one call of `Decoder.generate` asks for: its arguments, laid over the model's generation config."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from aoquant.engine.request import Sampling

# Each table gives transformers' options with the value at which they do nothing. None is off too.
_WARPERS: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
# Those that need one of transformers' processors or criteria, and so the host at each token.
HOST_OPTIONS: dict[str, Any] = {
    **_WARPERS,
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"), []),  # noqa: RUF024
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    "remove_invalid_values": False,
}
_OTHER_LOOPS: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups"), 1),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers")),
    **{"penalty_alpha": 0, "token_healing": False},
}
_OUTPUTS = ("return_dict_in_generate", "output_scores", "output_logits")
_OTHER_OUTPUTS = dict.fromkeys(("output_attentions", "output_hidden_states"), False)
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
TYPE_IDS = ("token_type_ids", "mm_token_type_ids")
DRAFTER_OPTIONS = ("prompt_lookup_num_tokens", "assistant_model", "use_mtp")
_DRAFTING = (*DRAFTER_OPTIONS, "max_matching_ngram_size", "num_assistant_tokens", "num_assistant_tokens_schedule")
_SUPPORTED = (
    *("max_new_tokens", "max_length", "min_new_tokens", "eos_token_id", "pad_token_id", "num_return_sequences"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "renormalize_logits"),
    *("tokenizer", "negative_prompt_ids", "negative_prompt_attention_mask", "generation_config"),
    *(*HOST_OPTIONS, *_OUTPUTS, *_CALLBACKS, *_DRAFTING),
)
_TOP_K = 50  # transformers' default


class UnsupportedError(ValueError):
    """A model or an option that transformers' own `generate` can serve, and a `Decoder` cannot."""


@dataclass(frozen=True)
class Settings:
    """What the engine needs to generate with no help from the host."""

    max_new_tokens: int
    min_new_tokens: int = 0
    eos_token_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()  # noqa: RUF009


def unsupported(options: Mapping[str, Any]) -> list[str]:
    """The names of those options that would change transformers' result, and that `Settings` cannot express."""
    return _in_force(options, {**HOST_OPTIONS, **_OTHER_LOOPS, "num_return_sequences": 1})


def other_loops(options: Mapping[str, Any]) -> list[str]:
    """The names of those options that ask for another method than greedy search or sampling."""
    return _in_force(options, _OTHER_LOOPS)


def needs_host(options: Mapping[str, Any]) -> bool:
    """Whether the host must see the logits of each token."""
    keeps_logits = options.get("output_scores") or options.get("output_logits")
    has_callback = any(options.get(name) for name in _CALLBACKS)
    return bool(_in_force(options, HOST_OPTIONS) or has_callback or (keeps_logits and options.get(_OUTPUTS[0])))


def merge(config: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """The options in force, without those that do nothing. Any that a `Decoder` would have to ignore is refused."""
    if "kv_cache_dtype" in asked:
        raise UnsupportedError("Decoder.generate does not take kv_cache_dtype=. Pass it to Decoder itself.")
    for name in asked:
        if name not in (*_SUPPORTED, *_OTHER_LOOPS, *_OTHER_OUTPUTS) and (name, asked[name]) != ("use_cache", True):
            remedy = f"Did you mean {nearest}=?" if (nearest := _nearest(name)) else "Use model.generate for it."
            raise UnsupportedError(f"Decoder.generate does not take {name}=. {remedy}")
    passed = _passed_config(asked.get("generation_config"))
    # Only the caller decides what kind of thing comes back.
    defaults = {name: value for name, value in config.items() if name not in (*_OUTPUTS, *_OTHER_OUTPUTS)}
    if "max_length" in passed:
        defaults.pop("max_new_tokens", None)
    options = {name: value for name, value in {**defaults, **passed, **asked}.items() if value is not None}
    for name in _in_force(options, _OTHER_LOOPS | _OTHER_OUTPUTS):
        owner = "generation_config" if name in passed else "the model's generation config"
        source = "" if name in asked else f", which {owner} sets"
        raise UnsupportedError(
            f"Decoder.generate does not support {name}={options[name]!r:.60}{source}. "
            f"Pass {name}=None to go without it, or use model.generate."
        )
    for name in HOST_OPTIONS.keys() - _in_force(options, HOST_OPTIONS):
        options.pop(name, None)
    shaping = {"temperature": None, "top_k": None, "top_p": None, "min_p": 0, **_WARPERS}
    if asked.get("do_sample") is None and _in_force(asked, shaping):
        options["do_sample"] = True
    if asked.get("max_new_tokens") is None:
        options["most_new_tokens"] = options.pop("max_new_tokens", None)
    if asked.get("max_length") is None:
        options["most_length"] = options.pop("max_length", None)
    return options


def resolve(options: Mapping[str, Any], prompt_length: int, max_length: int, padding: int = 0) -> Settings:
    """Check the values that `merge` gave, and that the prompt and its answer fit.

    `padding` is that of the longest prompt, which the option `max_length` counts, as it does in transformers.
    """

    def get(name: str, default: Any, kind: type, least: float, most: float = math.inf) -> Any:
        return default if options.get(name) is None else number(name, options[name], kind, least, most)

    room = max_length - prompt_length
    # The generation config's lengths are only upper bounds: the caller did not ask for them.
    usual = get("most_new_tokens", get("most_length", max_length, int, 1) - prompt_length, int, 1)
    count = min(usual, room) if usual > 0 and room > 0 else max(room, 1)
    if options.get("max_new_tokens") is None and (total := get("max_length", None, int, 1)):
        count = total - prompt_length - padding
        if count < 1:
            raise ValueError(
                f"the prompt has {prompt_length + padding} tokens, and max_length={total} counts them too. "
                "Raise it, or pass max_new_tokens."
            )
    count = get("max_new_tokens", count, int, 1)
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
        min_p=get("min_p", 0.0, float, 0, 1),
        repetition_penalty=get("repetition_penalty", 1.0, float, 0.01),
        seed=get("seed", None, int, 0, 2**64 - 1),
    )
    if get("num_return_sequences", 1, int, 1) > 1 and not sampling.temperature:
        raise ValueError("num_return_sequences above 1 needs sampling, or all would be alike. Pass do_sample=True.")
    eos_token_ids = frozenset(token_ids(options, "eos_token_id"))
    return Settings(count, min(get("min_new_tokens", 0, int, 0), count), eos_token_ids, sampling)


def is_fp8(kv_cache_dtype: object) -> bool:
    if kv_cache_dtype not in (None, "auto", "fp8", "fp8_e4m3"):
        raise ValueError(f'kv_cache_dtype must be "auto" or "fp8", not {kv_cache_dtype!r:.60}')
    return kv_cache_dtype not in (None, "auto")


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


def _in_force(options: Mapping[str, Any], neutrals: Mapping[str, Any]) -> list[str]:
    values = {name: options[name] for name in neutrals if name in options}
    lists = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}
    return [name for name, value in lists.items() if value not in (None, neutrals[name])]


def _passed_config(config: object) -> dict[str, Any]:
    if config is None:
        return {}
    if not hasattr(config, "get_generation_mode"):
        raise TypeError(f"generation_config must be a transformers.GenerationConfig, not {config!r:.60}")
    return {name: value for name, value in vars(config).items() if value is not None}


def _nearest(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, _SUPPORTED, n=1, cutoff=0.75)), None)
