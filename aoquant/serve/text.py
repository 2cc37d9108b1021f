"""An answer's tokens as text, in pieces that never need taking back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

_PARTIAL = "\ufffd"  # what a tokenizer writes for the bytes of a character that is not yet whole
_LONGEST = 4  # bytes in a character, and so tokens


class TextStream:
    """An incremental detokenizer. It holds back half a character, and whatever may start a stop string.

    A token's text can depend on those before it, as a leading space does, so it is decoded behind the last whole piece.
    At first that is `context`, the prompt that the text continues. If it ends inside a character, the text starts with
    that character.
    """

    def __init__(
        self, tokenizer: Any, stops: Sequence[str] = (), context: Sequence[int] = (), keep_special: bool = False
    ) -> None:
        self.stopped = False
        self.length = 0  # of the whole characters so far, those that are held back included
        self._decode, self._stops, self._held = _decoder(tokenizer, not keep_special), stops, ""
        self._begin(list(context))
        if self._before.endswith(_PARTIAL):
            # Some tokenizers blot out a whole run of bytes for its broken end, so the prompt is also read without that.
            shorter = (self._decode(self._window[: -cut or None]) for cut in range(_LONGEST))
            self._taken = max(len(text.rstrip(_PARTIAL)) for text in shorter)
            self._old = 0  # or the next window would start inside the character

    def add(self, token: int, may_stop: bool = True) -> str:
        """The text that is now certain. If that is all there is before a stop string, `stopped` is set."""
        self._window.append(token)
        text = self._decode(self._window)
        new = self._take(text.rstrip(_PARTIAL))
        self.length += len(new)
        if new and not text.endswith(_PARTIAL):
            self._begin(self._window[self._old :])
        return self._release(self._held + new, may_stop) if self._stops else new

    def rest(self) -> str:
        """What was held back, once no more tokens will come."""
        return "" if self.stopped else self._held + self._take(self._decode(self._window))

    def _begin(self, tokens: list[int]) -> None:
        self._window, self._old = tokens, len(tokens)
        self._before: str = self._decode(tokens)
        self._taken = len(self._before)

    def _take(self, text: str) -> str:
        """What is new in the window's text. The prompt's bytes that stay broken are not."""
        start = self._taken
        while start < len(self._before) and text[start : start + 1] == self._before[start]:
            start += 1
        self._taken = max(start, len(text))
        return text[start:]

    def _release(self, text: str, may_stop: bool) -> str:
        if found := [text.index(stop) for stop in self._stops if may_stop and stop in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop[:-1].startswith(text[at:]) for stop in self._stops))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]


def _decoder(tokenizer: Any, skip_special: bool) -> Callable[[list[int]], str]:
    """The Rust tokenizer's own `decode`, which takes a quarter of the time, unless the tokenizer's class adds to it."""
    owner = next(vars(each) for each in type(tokenizer).__mro__ if "decode" in vars(each) or "_decode" in vars(each))
    if "backend_tokenizer" in owner:
        return partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=skip_special)
    return partial(tokenizer.decode, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)
