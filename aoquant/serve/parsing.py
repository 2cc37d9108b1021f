"""A chat answer's text as content, reasoning and tool calls, piece by piece, through transformers' response parser."""

from __future__ import annotations

import json
import secrets
import string
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aoquant.serve import bodies
from aoquant.serve.chat_format import ChatFormat
from aoquant.serve.grammars import call_start

_ID_LENGTH = 9  # Mistral's templates take no other
_PARSER_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class Call(NamedTuple):
    number: int  # among the answer's calls
    id: str
    name: str
    arguments: str  # JSON


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class _Trimmed:
    """A streamed text without the white space at its two ends."""

    def __init__(self) -> None:
        self._held: str | None = None

    def add(self, text: str) -> str:
        text = text.lstrip() if self._held is None else self._held + text
        certain = text.rstrip()
        self._held = text[len(certain) :] if text else self._held
        return certain


class MessageStream:
    """The parser of one choice.

    It gives way to plain text where JSON that a grammar has shaped begins, since its strings may spell any marker, and
    where a call does not parse. So a broken or unfinished call comes as content, and nothing is lost.

    If a grammar ends the reasoning only at a `closing_token`, so does this, whatever other tokens spell.
    """

    def __init__(
        self, format: ChatFormat, body: bodies.Chat, prompt: str, split_reasoning: bool, closing_token: int | None
    ) -> None:
        self.num_calls, self._closing_token = 0, closing_token
        self._forced, self._constrained = [each.name for each in body.forced], body.is_constrained
        self._most_calls = None if body.parallel_tool_calls else 1
        self._format, self._split = format, split_reasoning
        fields = dict(format.fields)
        if self._constrained:
            fields = {name: fields[name] for name in fields.keys() & {"reasoning", "tool_calls"}} | {"content": {}}
        if self._forced or not body.offered:
            fields.pop("tool_calls", None)
        if not split_reasoning and not fields.get("content", {}).keys() & {"open", "open_pattern"}:
            fields.pop("reasoning", None)  # it stays in the content, markers and all
        self._parser = format.parser(fields, prompt, [tool.for_template() for tool in body.offered])
        self._region: str | None = None
        for event in self._parser.initial_events:
            self._region = None if event["type"] == "region_close" else event["field"]
        self._content, self._reasoning = _Trimmed(), _Trimmed()
        self._unsent = ""  # what the parser has been given, and has made nothing of yet

    @staticmethod
    def is_needed(body: bodies.Chat, split_reasoning: bool) -> bool:
        return split_reasoning or bool(body.offered)

    @property
    def is_reasoning(self) -> bool:
        return self._split and self._region == "reasoning"

    @property
    def is_full(self) -> bool:
        """Whether it has all the calls that the request allows."""
        return self.num_calls == self._most_calls

    def add(self, token: int, text: str, finish_reason: str | None) -> Parts:
        if self.is_reasoning and self._closing_token not in (None, token):
            return Parts(reasoning=self._reasoning.add(text))
        parts = Parts()
        self._unsent += text
        if self._parser and (text or finish_reason):
            try:
                # A delimiter at the very end counts only once something follows it.
                self._take(self._parser.feed(text + "\n" * bool(finish_reason)), parts)
                if finish_reason and self._parser:
                    self._finalize(parts)
            except _PARSER_ERRORS:
                self._parser = self._region = None
        if self._parser or self.is_full or (self._forced and not finish_reason):
            return parts
        text, self._unsent = self._unsent, ""
        if self._forced and finish_reason == "stop":
            text = text.strip()
            name = next(name for name in self._forced if text.startswith(call_start(name)))
            self._add_call(name, text[len(call_start(name)) : -1], parts)
        else:
            parts.content += self._content.add(text)
        return parts

    def _finalize(self, parts: Parts) -> None:
        if self._region == "tool_calls" and self._format.fields["tool_calls"].get("content") != "json":
            raise ValueError("the call is unfinished, and unlike JSON would parse with arguments missing")
        self._take(self._parser.finalize()[1], parts)

    def _take(self, events: list[dict[str, Any]], parts: Parts) -> None:
        for event in events:
            kind, region, text = event["type"], event["field"], event.get("text", "")
            if self.is_full:
                return
            self._region = None if kind == "region_close" else region
            if region == "tool_calls":
                if kind == "region_close":
                    self._add_parsed(event["value"], parts)
            elif region == "reasoning" and kind == "region_close" and self._format.markers:
                self._unsent = self._unsent.partition(self._format.markers.close)[2]
            elif region == "content" and text.strip() and self._constrained and not self.num_calls:
                self._parser = None
                return
            elif text and region in ("content", "reasoning"):
                self._unsent = self._unsent.partition(text)[2]
                if self.is_reasoning:
                    parts.reasoning += self._reasoning.add(text)
                else:
                    parts.content += self._content.add(text)

    def _add_parsed(self, value: Any, parts: Parts) -> None:
        calls = []
        for call in value if isinstance(value, list) else [value]:
            name, arguments = call["function"]["name"], call["function"].get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not (isinstance(name, str) and isinstance(arguments, dict)):
                raise TypeError("a call needs a name, and an object of arguments")
            calls.append((name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
        for name, arguments in calls[: self._most_calls]:
            self._add_call(name, arguments, parts)
        self._unsent = ""

    def _add_call(self, name: str, arguments: str, parts: Parts) -> None:
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        parts.calls.append(Call(self.num_calls, id, name, arguments))
        self.num_calls += 1
