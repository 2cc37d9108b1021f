"""Regular expressions from a checkpoint's config, matched against module names under a time limit."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Sequence

import regex

from aoquant.formats.module_tensors import FormatError
from aoquant.formats.quant_config import Settings

MAX_PATTERNS = 10_000  # not counting those that spell out one name
MAX_LENGTH = 100_000  # characters of one pattern, times its counted repeats, which the compiler writes out
MAX_SECONDS = 2  # of processor time, beyond what ordinary patterns take
_ORDINARY_MATCH = 60e-6  # seconds: about ten times the usual
_ORDINARY_COMPILE = 2e-3
_ONE_NAME = re.compile(r"(?:\w|\\\.)*+\$")


class Patterns:
    """All the patterns of one config, which share one time limit."""

    def __init__(self, patterns: Sequence[str], settings: Settings) -> None:
        self._settings = settings
        self._seconds_left = float(MAX_SECONDS)
        self._by_name: dict[str, list[int]] = {}
        others = {}
        for index, pattern in enumerate(patterns):
            if _ONE_NAME.fullmatch(pattern):
                self._by_name.setdefault(pattern[:-1].replace("\\", ""), []).append(index)
            else:
                others[index] = pattern
        if len(others) > MAX_PATTERNS:
            raise settings.error(f"it has {len(others):,} patterns, and the limit is {MAX_PATTERNS:,}")
        self._compiled = {index: self._compile(pattern) for index, pattern in others.items()}

    def matching(self, name: str) -> list[int]:
        """The positions of the patterns that match from the start of the name, in order."""
        found = list(self._by_name.get(name, ()))
        for index, pattern in self._compiled.items():
            start = time.thread_time()
            try:
                if pattern.match(name, concurrent=False, timeout=MAX_SECONDS):
                    found.append(index)
            except TimeoutError:
                raise self._too_slow(pattern.pattern) from None
            self._charge(pattern.pattern, time.thread_time() - start - _ORDINARY_MATCH)
        return sorted(found)

    def _compile(self, pattern: str) -> regex.Pattern[str]:
        counts = re.findall(r"\{0*(\d{1,9})", "".join(pattern.split()))
        if len(pattern) * math.prod(max(float(count), 1) for count in counts) > MAX_LENGTH:
            raise self._settings.error(
                f"the pattern {pattern!r:.80} is past the limit of {MAX_LENGTH:,} characters, counting its repeats"
            )
        start = time.thread_time()
        try:
            compiled = regex.compile(pattern, cache_pattern=False)
        except (regex.error, RecursionError, ValueError) as error:
            raise self._settings.error(f"{pattern!r:.80} is not a regular expression ({error})") from None
        self._charge(pattern, time.thread_time() - start - _ORDINARY_COMPILE)
        return compiled

    def _charge(self, pattern: str, seconds: float) -> None:
        self._seconds_left = min(self._seconds_left - seconds, MAX_SECONDS)
        if self._seconds_left < 0:
            raise self._too_slow(pattern)

    def _too_slow(self, pattern: str) -> FormatError:
        return self._settings.error(
            f"matching the pattern {pattern!r:.80} went past the limit of {MAX_SECONDS} seconds. "
            "Rewrite it so that it does not backtrack: with no repeat inside or beside another like it."
        )
