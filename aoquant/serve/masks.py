"""A compiled grammar's masks for the engine's steps, and the limit on their time."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from itertools import cycle

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from aoquant.engine.request import Bitmask

# The CPU seconds that one answer's masks may take, and so many more for each token. Other grammars wait for them.
_MASK_SECONDS, _MASK_SECONDS_PER_TOKEN = 0.5, 0.02
_TIMED_MASKS = 32  # how many of a matcher's masks are timed after a slow step
_COMPILE_SECONDS, _MOST_MATCHERS = 0.02, 16  # the limits on the matchers that one request has to itself


class Grammar:
    """A compiled grammar, which many requests may follow. It raises `ValueError` if llguidance refuses it."""

    def __init__(self, lark: str, threads: MaskThreads) -> None:
        self.is_too_slow, self.threads, self._lark = False, threads, lark
        start = time.thread_time()
        self._shared = self._compile()
        self._seconds = time.thread_time() - start

    def for_request(self, count: int) -> RequestGrammar:
        """The grammar for a request of `count` sequences, with a matcher compiled for each as far as that is quick.

        Copies of one matcher share a lock in llguidance, even from `deep_copy`, so their masks cannot run in parallel.
        """
        affordable = int(_COMPILE_SECONDS / max(self._seconds, _COMPILE_SECONDS / _MOST_MATCHERS))
        return RequestGrammar(self, [self._compile() for _ in range(min(count, affordable))] or [self._shared])

    def _compile(self) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.threads.vocabulary, self._lark, log_level=0, limits=limits)
        matcher.compute_bitmask()  # each copy then has the lexer's first states
        if matcher.is_error():
            raise ValueError(f"{cause_of(matcher.get_error())}.")
        return matcher


class RequestGrammar:
    """One API request's grammar, whose sequences take its matchers in turn."""

    def __init__(self, grammar: Grammar, matchers: list[LLMatcher]) -> None:
        self._grammar, self._matchers = grammar, cycle(matchers)

    def start(self) -> _Matcher:
        return _Matcher(self._grammar, next(self._matchers).deep_copy())


class MaskThreads:
    """llguidance's thread pool, which computes a step's token bitmasks in one call, without the GIL."""

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self.vocabulary, self._executor, self._words = vocabulary, LLExecutor(), -(-vocabulary.vocab_size // 32)

    def __call__(self, matchers: Sequence[LLMatcher]) -> list[memoryview]:
        masks = np.empty((len(matchers), self._words), np.int32)
        fill_next_token_bitmask_par(self._executor, [(each, row) for row, each in enumerate(matchers)], masks)
        data, size = masks.data.cast("B"), 4 * self._words
        return [data[start : start + size] for start in range(0, len(data), size)]


class _Matcher:
    """One request's place in its grammar.

    The thread pool cannot tell which matcher was slow. So after a slow step, its matchers are timed for a while.
    """

    def __init__(self, grammar: Grammar, matcher: LLMatcher) -> None:
        self._grammar, self._matcher, self._seconds, self._to_time = grammar, matcher, _MASK_SECONDS, 0

    @staticmethod
    def advance_all(matchers: Sequence[_Matcher], tokens: Sequence[list[int]]) -> list[Bitmask | ValueError]:
        moves, start = dict(zip(matchers, tokens, strict=True)), time.perf_counter()
        masks: dict[_Matcher, Bitmask] = {}
        if together := [each for each in matchers if not (each._to_time or each._grammar.is_too_slow)]:
            for each in together:
                each._matcher.consume_tokens(moves[each])
            masks.update(zip(together, together[0]._grammar.threads([each._matcher for each in together]), strict=True))
            if time.perf_counter() - start > _MASK_SECONDS_PER_TOKEN * (1 + len(together) / 10):
                for each in together:
                    each._to_time = _TIMED_MASKS
        for each in matchers:
            if each not in masks and not each._grammar.is_too_slow:
                masks[each] = each._timed_mask(moves[each])
        return [each._failure() or masks[each] for each in matchers]

    def _timed_mask(self, tokens: list[int]) -> bytes:
        start = time.thread_time()
        self._matcher.consume_tokens(tokens)
        mask = self._matcher.compute_bitmask()
        spare = _MASK_SECONDS_PER_TOKEN - (time.thread_time() - start)
        self._seconds, self._to_time = self._seconds + spare, _TIMED_MASKS if spare < 0 else self._to_time - 1
        self._grammar.is_too_slow = self._seconds < 0
        return mask

    def _failure(self) -> ValueError | None:
        if self._grammar.is_too_slow:
            return ValueError("it takes too long to find the tokens that it allows")
        return ValueError(cause_of(self._matcher.get_error())) if self._matcher.is_error() else None


def cause_of(error: str) -> str:
    """llguidance's message without its place in a grammar that the client never saw."""
    message = re.split(r"\n\s*\d+ \| |\n<non-verbose", re.sub(r"^at \d+\(\d+\): (failed to [^:]*: )?", "", error))[0]
    message = message.partition(". Enable '")[0].replace("NoExtensionBias", "no text can satisfy it")
    return " ".join(message.split())[:300].rstrip(".")
