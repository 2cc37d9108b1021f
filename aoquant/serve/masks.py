"""A compiled grammar's masks for the engine's steps, and the limit on their time."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

# The CPU seconds that one answer's masks may take, and so many more for each token. The model waits for them.
_MASK_SECONDS, _MASK_SECONDS_PER_TOKEN = 0.5, 0.02


class Grammar:
    """A compiled grammar, which many requests may follow."""

    def __init__(self, matcher: LLMatcher, threads: MaskThreads) -> None:
        self.is_too_slow, self.threads, self._matcher = False, threads, matcher

    def start(self) -> _Matcher:
        return _Matcher(self, self._matcher.deep_copy())


class MaskThreads:
    """llguidance's thread pool, which computes a step's token bitmasks in one call, without the GIL."""

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._executor, self._words = LLExecutor(), -(-vocabulary.vocab_size // 32)

    def __call__(self, matchers: Sequence[LLMatcher]) -> list[bytes]:
        masks = np.zeros((len(matchers), self._words), np.int32)
        fill_next_token_bitmask_par(self._executor, [(each, row) for row, each in enumerate(matchers)], masks)
        return [mask.tobytes() for mask in masks]


class _Matcher:
    """One request's place in its grammar.

    The thread pool cannot tell which matcher was slow. So after a slow step, its matchers run one by one and are timed.
    """

    def __init__(self, grammar: Grammar, matcher: LLMatcher) -> None:
        self._grammar, self._matcher, self._seconds, self._is_timed = grammar, matcher, _MASK_SECONDS, False

    @staticmethod
    def advance_all(matchers: Sequence[_Matcher], tokens: Sequence[list[int]]) -> list[bytes | ValueError]:
        moves, start = dict(zip(matchers, tokens, strict=True)), time.perf_counter()
        masks: dict[_Matcher, bytes] = {}
        if together := [each for each in matchers if not (each._is_timed or each._grammar.is_too_slow)]:
            for each in together:
                each._matcher.consume_tokens(moves[each])
            masks.update(zip(together, together[0]._grammar.threads([each._matcher for each in together]), strict=True))
            were_slow = time.perf_counter() - start > _MASK_SECONDS_PER_TOKEN
            for each in together:
                each._is_timed = were_slow
        for each in matchers:
            if each not in masks and not each._grammar.is_too_slow:
                masks[each] = each._timed_mask(moves[each])
        return [each._failure() or masks[each] for each in matchers]

    def _timed_mask(self, tokens: list[int]) -> bytes:
        start = time.thread_time()
        self._matcher.consume_tokens(tokens)
        mask = self._matcher.compute_bitmask()
        self._seconds += _MASK_SECONDS_PER_TOKEN - (time.thread_time() - start)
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
