"""Prompt lookup: the drafts are what followed the last few tokens where they came before."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from aoquant.engine.batch import Chunk
from aoquant.engine.request import Request
from aoquant.engine.sampler import Sampler
from aoquant.engine.speculation.policy import Odds
from aoquant.engine.speculation.speculator import Drafter

_NGRAMS = (1, 2, 3, 4, 8)
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.85)  # the chance that a match of at least that many tokens goes on for one more
_KINDS = [sum(size <= length for size in _NGRAMS[1:]) for length in range(_NGRAMS[-1] + 1)]
_NEARBY = 32  # tokens after the end of a long match, where an edited copy is likely to go on
_CHARACTERS = 0x110000


class _Match:
    """One request's match. Every token tests it, drafted or not, so that the odds are learned at no cost to the model.

    The tokens are kept as a string's characters, which Python searches fast enough to need no index.
    """

    def __init__(self, tokens: list[int], max_ngram: int) -> None:
        self._sizes = [*(size for size in _NGRAMS if size < max_ngram), max_ngram]
        self._text, self._odds = "".join([chr(token % _CHARACTERS) for token in tokens]), list(map(Odds, _PRIORS))
        self.source = self._length = self._anchor = 0  # where the next token is copied from, after a match so long
        self._search()

    def follow(self, tokens: list[int]) -> None:
        for token in tokens[len(self._text) :]:
            self._text += chr(token % _CHARACTERS)
            hit = bool(self._length) and tokens[self.source] == token
            if self._length:
                self._odds_after(self._length).add(hit)
            if hit:
                self.source, self._length = self.source + 1, self._length + 1
            else:
                self._anchor = self.source if self._length >= _NGRAMS[-2] else self._anchor
                self._search()

    def chances(self, count: int) -> list[float]:
        chance, chances = 1.0, []
        for length in range(self._length, self._length + count * bool(self._length)):
            chances.append(chance := chance * self._odds_after(length).chance)
        return chances

    def _odds_after(self, length: int) -> Odds:
        return self._odds[_KINDS[length] if length < len(_KINDS) else -1]

    def _search(self) -> None:
        """The longest match: the first near the last long one, or else the latest."""
        text, anchor, self._length = self._text, self._anchor, 0
        for size in self._sizes:
            ngram, end = text[-size:], len(text) - 1
            at = text.find(ngram, max(anchor - size, 0), min(anchor + _NEARBY, end)) if anchor else -1
            if at < 0 and (at := text.rfind(ngram, 0, end)) < 0:
                return
            self.source, self._length = at + size, size


class LookupDrafter(Drafter):
    def __init__(self, max_ngram: int) -> None:
        self._max_ngram = max_ngram
        self._matches: WeakKeyDictionary[Request, _Match] = WeakKeyDictionary()

    def chances(self, request: Request, count: int, pending: bool) -> list[float]:
        if (match := self._matches.get(request)) is None:
            match = self._matches[request] = _Match(request.tokens, self._max_ngram)
        match.follow(request.tokens)
        return match.chances(count + pending)[pending:]

    def draft(self, chunks: Sequence[Chunk], sampler: Sampler) -> list[list[int]]:
        drafts = []
        for chunk in chunks:
            source, count = self._matches[chunk.request].source, chunk.count - 1
            drafts.append((chunk.request.tokens[source : source + count] * count)[:count])  # it may overlap its copy
        return drafts
