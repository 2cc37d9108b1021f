"""JSON schemas and forced tool calls as grammars for the engine, through llguidance.

answer = reasoning? (JSON of the schema  |  {"name": ..., "arguments": ...}  |  a call in the model's own way)
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLTokenizer

from aoquant.serve import schema_trial
from aoquant.serve.chat_format import Markers
from aoquant.serve.errors import ApiError
from aoquant.serve.masks import Grammar, MaskThreads, cause_of
from aoquant.serve.messages import Function

MAX_SCHEMA_BYTES = 100_000  # of all that one request must follow
_KEPT = 32  # grammars, so that an agent's tools are tried once
_TRIAL_WAIT = 10  # seconds, for a machine that is busy or has no CPU timer
# With free white space, a weak model may write nothing else until its length runs out.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_SIMPLIFY = "Simplify its patterns, or use fewer properties or references."


def call_start(name: str) -> str:
    """What precedes the arguments of a forced call. A closing brace follows them."""
    return f'{{"name": "{name}", "arguments": '


class Reasoning(NamedTuple):
    """Free text before the JSON, which the model may open unless the prompt has."""

    markers: Markers
    is_open: bool


class Grammars:
    """The grammars of one model. Any thread may ask for one, and others go on meanwhile."""

    def __init__(self, vocabulary: LLTokenizer, added_tokens: dict[str, int]) -> None:
        self._threads, self._compiled = MaskThreads(vocabulary), lru_cache(_KEPT)(self._compile)
        self._special = {text: id for text, id in added_tokens.items() if vocabulary.is_special_token(id)}

    def special_token(self, text: str) -> int | None:
        """The token that a grammar takes for this text, if it takes no other spelling of it."""
        return self._special.get(text)

    def of_schema(self, schema: dict[str, Any], reasoning: Reasoning | None, call_token: int | None) -> Grammar:
        """JSON that fits the schema, or else anything that starts with the `call_token`."""
        other = "" if call_token is None else f" | <[{call_token}]> <[*]>*"
        return self._get(f"json: {_json_rule(schema, 'response_format')}", other, reasoning, "response_format")

    def of_calls(self, functions: Sequence[Function], reasoning: Reasoning | None) -> Grammar:
        calls = [f'{json.dumps(call_start(each.name))} arguments{number} "}}"' for number, each in enumerate(functions)]
        rules = [f"arguments{n}: {_json_rule(each.arguments_schema, 'tools')}" for n, each in enumerate(functions)]
        return self._get("\n".join([f"json: {' | '.join(calls)}", *rules]), "", reasoning, "tools")

    def _get(self, rules: str, other: str, reasoning: Reasoning | None, param: str) -> Grammar:
        if len(rules) > MAX_SCHEMA_BYTES:
            raise ApiError(400, f"{param}: the schema has over {MAX_SCHEMA_BYTES} bytes. Send a smaller one.", param)
        start = f"start: json{other}" if reasoning is None else self._after_reasoning(reasoning, f"json{other}")
        try:
            grammar = self._compiled(start, rules)
            if grammar.is_too_slow:
                raise ValueError(f"it has been too slow for an earlier request. {_SIMPLIFY}")
        except ValueError as error:
            raise ApiError(400, f"{param}: the schema cannot be followed: {error}", param) from None
        return grammar

    def _after_reasoning(self, reasoning: Reasoning, body: str) -> str:
        opening, closing = map(self._spelled, reasoning.markers)
        ends_at_token = closing.startswith("<[")
        thought = f"thought: /(?s:.*)/ {closing}" if ends_at_token else f"thought[lazy]: /(?s:.*)/ {closing}"
        before = "thought gap" if reasoning.is_open else f"({opening} thought gap)?"
        return "\n".join([f"start: {before} ({body})", thought, r"gap: /\n{0,2}/"])

    def _spelled(self, marker: str) -> str:
        """A marker in Lark, where a special token is not its text."""
        tokens = [re.escape(text) for text in self._special if text in marker]
        parts = filter(None, re.split(f"({'|'.join(tokens)})", marker)) if tokens else [marker]
        return " ".join(f"<[{self._special[part]}]>" if part in self._special else json.dumps(part) for part in parts)

    def _compile(self, start: str, rules: str) -> Grammar:
        _try_apart(f"start: json\n{rules}")
        return Grammar(f"{start}\n{rules}", self._threads)


def _json_rule(schema: dict[str, Any], param: str) -> str:
    try:
        return f"%json {json.dumps(schema | _LAYOUT, separators=(',', ':'), allow_nan=False)}"
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"{param}: the schema is not valid JSON ({error}).", param) from None


def _try_apart(lark: str) -> None:
    command = [sys.executable, "-P", schema_trial.__file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(command, input=lark.encode(), capture_output=True, timeout=_TRIAL_WAIT, env=environment)
    except subprocess.TimeoutExpired:
        done = None
    if done and done.returncode == 1:
        raise RuntimeError(f"a schema's trial could not start: {done.stderr.decode(errors='replace')}")
    if done is None or done.returncode:
        raise ValueError(f"it nests too deeply, or takes over {schema_trial.SECONDS:g} s to compile. {_SIMPLIFY}")
    if error := done.stdout.decode(errors="replace").strip():
        raise ValueError(f"{cause_of(error)}.")
