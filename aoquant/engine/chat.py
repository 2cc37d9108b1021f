"""Turning a prompt into tokens, and streaming a model's answer to stdout."""

from __future__ import annotations

import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jinja2
import torch
from transformers import TextStreamer

from aoquant.engine.decoder import Decoder
from aoquant.engine.settings import DRAFTER_OPTIONS, UnsupportedError, is_fp8
from aoquant.hub.model_config import read_config
from aoquant.hub.tokenizer import check_texts
from aoquant.models.running import context_limit


def encode_prompt(tokenizer: Any, prompt: str, *, system: str | None = None, raw: bool = False) -> list[int]:
    """The prompt as a user's turn in the chat template, or as it is where there is none or `raw` is set."""
    check_texts([prompt, system or ""], "prompt")
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise ValueError("--system needs a chat template, and this model has none. Put the text in the prompt.")
        return tokenizer(prompt, verbose=False)["input_ids"]
    turns = [] if system is None else [{"role": "system", "content": system}]
    turns.append({"role": "user", "content": prompt})
    try:
        text = chat_text(tokenizer, turns)
    except ValueError as error:
        raise ValueError(f"{error} --raw leaves the template out.") from None
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def chat_text(tokenizer: Any, turns: list[dict[str, Any]], **variables: Any) -> str:
    """A conversation up to the start of the model's turn. The text has its special tokens already."""
    try:
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False, **variables)
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template failed: {str(error).rstrip('.')}.") from None


def known_response_templates() -> list[dict[str, Any]]:
    """The response templates that transformers' own server has for tokenizers that bring none."""
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError as error:
        warnings.warn(f"transformers' formats of tool calls cannot be imported ({error}).", stacklevel=2)
        return []
    configs = [SimpleNamespace(model_type=name) for name in ("qwen3", "qwen3_5", "gemma4")]
    # It takes a config, and in transformers 5.17 a model.
    owners: list[Any] = [SimpleNamespace(**vars(config), config=config) for config in configs]
    return [template for owner in owners if (template := get_response_template(None, owner))]


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    # A chat model's turn ends with the tokenizer's end token, which some generation configs leave out.
    return [end for end in [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id] if end is not None]


def room_to_answer(folder: Path, prompt_length: int, trust_remote_code: bool = False) -> int | None:
    """How many tokens fit after the prompt, from the config alone; None where the model sets no limit."""
    config, _ = read_config(folder, trust_remote_code, {})
    if (limit := context_limit(config)) is None:
        return None
    if prompt_length >= limit:
        raise ValueError(f"the prompt has {prompt_length} tokens, and the model holds {limit} with its answer.")
    return limit - 1 if config.is_encoder_decoder else limit - prompt_length


def stream_answer(
    model: Any,
    tokenizer: Any,
    prompt: list[int],
    max_new_tokens: int,
    compile: bool,
    kv_cache_dtype: str = "auto",
    **settings: Any,
) -> tuple[int, bool, str]:
    """Print the answer as it comes. Returns its length in tokens, whether the model ended it, and how it was made."""
    ends, ids = end_tokens(model, tokenizer), torch.tensor([prompt], device=model.device)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    settings |= {"attention_mask": torch.ones_like(ids), "streamer": streamer, "max_new_tokens": max_new_tokens}
    settings |= {"num_beams": 1, "eos_token_id": ends or None, "pad_token_id": ends[0] if ends else 0}
    settings |= {"num_return_sequences": 1, "return_dict_in_generate": False, "tokenizer": tokenizer}
    try:
        decoder = Decoder(model, len(prompt) + max_new_tokens, compile=compile, kv_cache_dtype=kv_cache_dtype)
        (tokens,) = decoder.generate(ids, **settings)
        how = f"path {decoder.path}: {decoder.reason}" + f"; {decoder.speculation}" * bool(decoder.speculation)
    except UnsupportedError as error:
        if is_fp8(kv_cache_dtype) or any(name in settings for name in DRAFTER_OPTIONS):
            raise
        (tokens,) = model.generate(ids, max_length=None, **settings)
        how = f"by transformers' generate: {str(error).rpartition('. ')[0]}"
    answer = tokens[1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    return len(answer), answer[-1] in ends, how
