"""An answer's tokens as text, in pieces that never need taking back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_PARTIAL = "\ufffd"  # what a tokenizer writes for the bytes of a character that is not yet whole


class TextStream:
    """Holds back half a character, and whatever may be the start of a stop string.

    A token's text can depend on those before it, as a leading space does, so it is decoded behind the last whole piece.
    At first that is `context`, the prompt that the text continues.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str] = (), context: Sequence[int] = ()) -> None:
        self.stopped = False
        self._tokenizer, self._stops, self._held = tokenizer, stops, ""
        self._begin(list(context))

    def add(self, token: int) -> str:
        """The text that is now certain. If that is all there is before a stop string, `stopped` is set."""
        self._window.append(token)
        text = self._decode()
        new = text.rstrip(_PARTIAL)[self._taken :]
        self._taken += len(new)
        if new and not text.endswith(_PARTIAL):
            self._begin(self._window[self._old :])
        return self._release(self._held + new)

    def rest(self) -> str:
        """What was held back, once no more tokens will come."""
        return "" if self.stopped else self._held + self._decode()[self._taken :]

    def _begin(self, tokens: list[int]) -> None:
        self._window, self._old = tokens, len(tokens)
        self._taken = len(self._decode())

    def _decode(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _release(self, text: str) -> str:
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]
