"""A model's tokens as bytes, which grammars match and log-probabilities name."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from aoquant.engine.request import Logprobs
from aoquant.utils.wording import one_line

_KEPT_SPELLINGS = 1 << 14
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
# llguidance allows each of these sets of tokens at once where it can, and else tries them one by one. With its own
# sets alone, that takes twice as long near the end of a string with a maxLength.
_SLICES = LLTokenizer.json_slices()
_SLICES[1:1] = [rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in range(1, 10)]


class Vocabulary:
    """`exact` is llguidance's reading of the tokenizer. Without one, `why_no_grammars` has the reason."""

    def __init__(self, tokenizer: Any, size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self.spelling = tokenizer, lru_cache(_KEPT_SPELLINGS)(self._spelling)
        self.exact: LLTokenizer | None = None
        self.why_no_grammars = None if end_tokens else "the model has no end token"
        try:
            self.exact = from_tokenizer(tokenizer, max(size, len(tokenizer)), sorted(end_tokens) or [0], _SLICES)
        except ValueError as error:
            self.why_no_grammars = f"llguidance cannot read the model's tokenizer ({one_line(error)})"

    def entry(self, token: int, logprobs: Logprobs | None) -> dict[str, Any]:
        """A token as a chat's `logprobs.content` lists it. A prompt's first token has no `logprobs`."""
        if logprobs is None:
            return self.spelling(token) | {"logprob": None, "top_logprobs": None}
        top = [self.spelling(other) | {"logprob": max(_LEAST_LOGPROB, value)} for other, value in logprobs.top]
        return self.spelling(token) | {"logprob": max(_LEAST_LOGPROB, logprobs.own), "top_logprobs": top}

    def text(self, tokens: list[int]) -> str:
        """A prompt of token ids as text, special tokens included."""
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def offsets(self, tokens: list[int], text: str) -> list[int]:
        """Where each token starts in the text that it came from. One that is not there, as a BOS, takes no room."""
        data, at, characters, found = text.encode(), 0, 0, []
        for token in tokens:
            own = bytes(self.spelling(token)["bytes"])
            own = next((each for each in (own, own.lstrip(b" ")) if data.startswith(each, at)), b"")
            found.append(characters - (bool(own) and _continues(own[0])))
            at, characters = at + len(own), characters + sum(not _continues(byte) for byte in own)
        return found

    def _spelling(self, token: int) -> dict[str, Any]:
        data = self.exact.decode_bytes([token]) if self.exact else self._tokenizer.decode([token]).encode()
        return {"token": data.decode(errors="backslashreplace"), "bytes": list(data)}


def _continues(byte: int) -> bool:
    """Whether a byte of UTF-8 is not the first of its character."""
    return byte >> 6 == 2
