"""The name patterns of `exclude=`, `include=` and mappings."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable


class Names:
    """Parameter names, indexed so that a plan with one pattern for each of them is still quick."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._by_run: dict[str, set[str]] = defaultdict(set)
        for name in self._names:
            parts = name.split(".")
            for start in range(len(parts)):
                for end in range(start, len(parts)):
                    self._by_run[".".join(parts[start : end + 1])].add(name)

    def matching(self, pattern: str, argument: str) -> set[str]:
        """The names that hold the pattern as whole dotted parts, or that match it in full if it starts with `re:`."""
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} takes name patterns such as 'down_proj', not {type(pattern).__name__}")
        text = pattern.strip()
        if text.startswith("re:"):
            try:
                regex = re.compile(text[3:])
            except re.error as error:
                raise ValueError(f"{argument} pattern {pattern!r} is not a regular expression: {error}") from None
            found = {name for name in self._names if regex.fullmatch(name) or regex.fullmatch(name.rpartition(".")[0])}
        elif any(sign in text for sign in "*?["):
            regex = re.compile(fnmatch.translate(f"*.{text.strip('.')}.*"))
            found = {name for name in self._names if regex.match(f".{name}.") or fnmatch.fnmatchcase(name, text)}
        else:
            found = self._by_run.get(text.strip("."), set())
        if not found:
            raise ValueError(f"{argument} pattern {pattern!r:.200} matches no parameter. {self._advice(text[:200])}")
        return found

    def _advice(self, text: str) -> str:
        if text and any(text in name for name in self._names):
            return f"A pattern matches whole parts of a dotted name: use '*{text}*' to match inside one."
        if "," in text:
            return "Give several patterns as a list."
        if re.search(r"^\.\*|[\\^$|(+]", text) and not text.startswith("re:"):
            return "A regular expression needs 're:' in front."
        runs = [run for run in self._by_run if run.count(".") == text.count(".")]
        if nearest := difflib.get_close_matches(text, runs[:5000], n=1):
            return f"Did you mean {nearest[0]!r}?"
        return "model.named_parameters() lists the names."
