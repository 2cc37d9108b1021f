"""A transformers tokenizer as GGUF metadata. llama.cpp has tokenizers of its own, so one of them must match it."""

from __future__ import annotations

import json
import re
from enum import IntEnum
from typing import Any

from aoquant.checkpoint.save.gguf.architectures import Architecture, Metadata, require


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # hidden in the output
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_SPACE = "▁"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# llama.cpp's names for byte-level BPE, by the steps that split a text and by whether a word that is a token stays whole
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("gpt2",), False): "gpt-2",
    (("digits", "gpt2"), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_WORDS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS,), False): "qwen2",
    ((_WORDS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _BLANKS,), False): "qwen35",
    ((f"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS,), True): "tekken",
}
_SPACE_STEPS = [
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
]
# Gemma 4's marks of thoughts and tool calls, which llama.cpp's chat parser must see
_SHOWN = re.compile(r'<\|?(channel|tool_call|tool_response)\|?>|<\|"\|>')


def vocabulary(tokenizer: Any, architecture: Architecture, size: int, eos_token_ids: list[int]) -> Metadata:
    """By the keys' names after "tokenizer.ggml.". The model has `size` tokens, and stops at `eos_token_ids`."""
    require(hasattr(tokenizer, "backend_tokenizer"), "its tokenizer has no tokenizer.json")
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    bpe = described["model"]
    is_plain = not any(bpe.get(key) for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"))
    require(bpe["type"] == "BPE" and is_plain, "its tokenizer is not plain BPE")
    require(max(bpe["vocab"].values()) < size, f"its tokenizer has more tokens than its {size:,} embeddings")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
    tokens, types = _tokens(described, size, ranks, architecture)
    found: Metadata = {"tokens": tokens, "token_type": [int(kind) for kind in types]}
    merges = [" ".join(pair) for pair in bpe["merges"]]
    if not bpe["byte_fallback"]:
        found |= {"model": "gpt2", "pre": _pre_tokenizer(described), "merges": merges}
    else:
        _check_sentencepiece(described, types)
        found["add_space_prefix"] = tokenizer.tokenize("a")[0].startswith(_SPACE)
        if architecture.name == "gemma4" and not found["add_space_prefix"]:
            found |= {"model": "gemma4", "merges": merges}
        else:  # which makes the token with the highest score first
            found |= {"model": "llama", "scores": [-float(ranks.get(token, len(merges))) for token in tokens]}
    return found | _special_tokens(tokenizer, size, eos_token_ids)


def chat_templates(holder: Any) -> list[dict[str, str]]:
    templates = holder.chat_template or {}
    named = {"default": templates} if isinstance(templates, str) else templates
    return [{"name": name, "template": template} for name, template in named.items()]


def _tokens(
    described: dict[str, Any], size: int, ranks: dict[str, int], architecture: Architecture
) -> tuple[list[str], list[TokenType]]:
    """Added tokens past the embeddings are left out, such as the image token of a text-only Gemma 3."""
    bpe = described["model"]
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for token, index in bpe["vocab"].items():
        is_byte = bpe["byte_fallback"] and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        tokens[index], types[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in described["added_tokens"]:
        token, index = added["content"], added["id"]
        if index >= size or (bpe["byte_fallback"] and _SPACE in token and token in ranks and not added["special"]):
            continue  # runs of spaces are merged as other tokens are
        is_shown = not added["special"] or (architecture.name == "gemma4" and _SHOWN.fullmatch(token))
        hidden = TokenType.UNKNOWN if token == bpe["unk_token"] else TokenType.CONTROL
        tokens[index], types[index] = token, TokenType.USER_DEFINED if is_shown else hidden
    return tokens, types


def _steps(described: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer's or a pre-tokenizer's."""
    if described is None or described["type"] != "Sequence":
        return [described] if described else []
    return [step for each in described.get("normalizers", described.get("pretokenizers", [])) for step in _steps(each)]


def _pre_tokenizer(described: dict[str, Any]) -> str:
    steps, splits = _steps(described["pre_tokenizer"]), []
    require(all(step["type"] == "NFC" for step in _steps(described["normalizer"])), "its tokenizer changes the text")
    require(any(step["type"] == "ByteLevel" for step in steps), "its tokenizer does not cover all bytes")
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            splits += ["gpt2"] * step["use_regex"]
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            splits.append(step["pattern"].get("Regex", ""))
        else:
            splits.append("digits" if step.get("individual_digits") else "")
    key = tuple(splits), described["model"]["ignore_merges"]
    require(key in _PRE_TOKENIZERS, f"its tokenizer splits text unlike {', '.join(_PRE_TOKENIZERS.values())}")
    return _PRE_TOKENIZERS[key]


def _check_sentencepiece(described: dict[str, Any], types: list[TokenType]) -> None:
    """It may only replace spaces. A split at spaces does nothing once they are replaced."""
    normalizers, splits = _steps(described["normalizer"]), _steps(described["pre_tokenizer"])
    require(all(step in _SPACE_STEPS for step in normalizers), "its tokenizer changes the text")
    replaced = _SPACE_STEPS[1] in normalizers
    whole = [
        (step["type"] == "Metaspace" and not step["split"]) or (replaced and step.get("pattern") == {"String": " "})
        for step in splits
    ]
    require(all(whole) and (replaced or splits), "its tokenizer splits text unlike SentencePiece")
    require(TokenType.BYTE in types, "its tokenizer does not cover all bytes")


def _special_tokens(tokenizer: Any, size: int, eos_token_ids: list[int]) -> Metadata:
    plain, marked = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    adds_bos, adds_eos = marked[0] == bos != plain[0], marked[-1] == eos != plain[-1]
    require(marked == [bos] * adds_bos + plain + [eos] * adds_eos, "its tokenizer adds other tokens than BOS and EOS")
    ends = dict.fromkeys(each for each in (eos, *eos_token_ids) if each is not None)
    ids = {"bos": bos, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    ids |= dict(zip(("eos", "eot", "eom"), ends, strict=False))
    found = {f"{name}_token_id": each for name, each in ids.items() if each is not None and each < size}
    return found | {"add_bos_token": adds_bos, "add_eos_token": adds_eos}
