"""How a model writes tool calls and reasoning, as a response template for transformers' parser.

A tokenizer may bring its own. Otherwise a call is written through the model's chat template, and the first known
response template that reads it back is the model's.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import regex

from aoquant.engine.chat import known_response_templates

_REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
_TAIL = 512  # characters of a prompt, which hold the start of the model's turn
_NAMED_CALL = {"repeats": True, "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_GLM_ARGUMENT = r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
# The fields of the families for which transformers has no response template.
_FAMILIES: dict[str, dict[str, dict[str, Any]]] = {
    "glm": {
        "tool_calls": {
            **{"open_pattern": r"\s*<tool_call>(?P<name>[\w.:-]+)(?=[\s<])", "close": "</tool_call>"},
            **{"content": "xml-inline", "content_args": {"tag_pattern": _GLM_ARGUMENT}, **_NAMED_CALL},
        },
    },
    "gpt_oss": {
        "reasoning": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "tool_calls": {
            "open_pattern": r"to=functions\.(?P<name>[\w.:-]+)(?:[\s<].{0,60}?)?<\|message\|>",
            **{"close": "<|call|>", "content": "json", **_NAMED_CALL},
        },
        "content": {"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close": "<|end|>"},
    },
    "llama3": {
        "tool_calls": {
            "open_pattern": r'(?:<\|python_tag\|>)?\{(?:"type": "function", )?"name": "(?P<name>[^"]+)", "parameters":',
            **{"close_pattern": r"\}\s*(?:<\|eo[tm]_id\|>|\Z)", "content": "json", **_NAMED_CALL},
        },
    },
    "mistral": {
        "reasoning": {"open": "[THINK]", "close": "[/THINK]"},
        "tool_calls": {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.:-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            **{"close_pattern": r"(?=\[TOOL_CALLS\])|</s>", "content": "json", **_NAMED_CALL},
        },
    },
}

_PROPERTIES = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "Days"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [*_PROPERTIES]}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A probe", "parameters": _PARAMETERS}}
_FUNCTION = {"name": "probe_tool", "arguments": {"city": "Tromso", "days": 2}}
_QUESTION = {"role": "user", "content": "Hi"}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "a" * 9, "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "tool_call_id": "a" * 9, "name": "probe_tool", "content": "probe_result"}


class Markers(NamedTuple):
    """The texts around a model's reasoning."""

    open: str
    close: str

    def open_in(self, prompt: str) -> bool:
        return prompt[-_TAIL:].rstrip().endswith(self.open.strip())

    def closed_in(self, prompt: str) -> bool:
        return prompt[-_TAIL:].rstrip().endswith(self.close.strip())


class ChatFormat:
    """What a tokenizer's chat template has a place for, and the `fields` that parse the model's turn."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.get_added_vocab()
        asked, called = self._render(_QUESTION), self._render(_QUESTION, _CALL)
        pairs = enumerate(zip(asked, called, strict=False))
        turn = called[next((at for at, (old, new) in pairs if old != new), len(asked)) :]
        self.shows_tools = "probe_tool" in asked
        self.shows_calls = "Tromso" in turn and "probe_result" in self._render(_QUESTION, _CALL, _RESULT)
        self._template = _renamed(getattr(tokenizer, "response_template", None) or self._guess(turn))
        self.fields: dict[str, dict[str, Any]] = self._template["fields"]
        self.markers = _markers(self.fields.get("reasoning", {}))
        opening = _pattern(self.fields.get("tool_calls", {}), "open")
        # The added token with which a call starts, if there is one.
        starts = (id for text, id in self._added.items() if text in turn and _may_start(opening, text))
        self.call_token: int | None = next(starts, None)

    def mentions(self, text: str) -> bool:
        return text in str(self._tokenizer.chat_template)

    def parser(self, fields: dict[str, dict[str, Any]], prompt: str, tools: list[dict[str, Any]]) -> Any:
        """A `ResponseParser` of these fields, for the turn that the prompt has begun."""
        prefix = prompt[-_TAIL:]
        if not regex.search(_pattern(self._template, "start_anchor"), prefix):
            prefix = self.markers.open if self.markers and self.markers.open_in(prompt) else ""
        template = self._template | {"fields": {name: own | {"optional": True} for name, own in fields.items()}}
        return self._tokenizer.get_response_parser(template, prefix=prefix, tools=tools)

    def _render(self, *turns: dict[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(list(turns), tools=[_TOOL], tokenize=False)
        except Exception:  # a template may raise anything at what it has no place for
            return ""

    def _guess(self, turn: str) -> dict[str, Any]:
        own = [{"start_anchor_pattern": "(?!)", "fields": {"content": {}} | fields} for fields in _FAMILIES.values()]
        known = [_renamed(template) for template in (*known_response_templates(), *own)]
        found = next((each for each in known if self._reads_call(each, turn)), None)
        fields = dict(found["fields"]) if found else {"content": {}}
        fields.pop("reasoning", None)
        for each in [found] * bool(found) + known:
            markers = _markers(each["fields"].get("reasoning", {})) if each else None
            if each and markers and all(map(self._knows, markers)):
                fields["reasoning"] = each["fields"]["reasoning"]
                break
        return (found or own[0]) | {"fields": fields}

    def _knows(self, marker: str) -> bool:
        return marker in self._added or self.mentions(marker.strip())

    def _reads_call(self, template: dict[str, Any], turn: str) -> bool:
        try:
            parser = self._tokenizer.get_response_parser(template, prefix="", tools=[_TOOL])
            parser.feed(turn)
            return [call["function"] for call in parser.finalize()[0]["tool_calls"]] == [_FUNCTION]
        except (ValueError, KeyError):
            return False


def _renamed(template: dict[str, Any]) -> dict[str, Any]:
    fields = {"reasoning" if name in _REASONING_NAMES else name: own for name, own in template["fields"].items()}
    return template | {"fields": fields}


def _markers(field: dict[str, Any]) -> Markers | None:
    texts = [field.get(name) for name in Markers._fields]
    firsts: list[Any] = [each[0] if isinstance(each, list) else each for each in texts]
    return Markers(*firsts) if all(firsts) else None


def _pattern(owner: dict[str, Any], name: str) -> str:
    """A delimiter of a response template as a regular expression, which matches nothing if there is none."""
    literals = [owner[name]] if isinstance(owner.get(name), str) else owner.get(name, [])
    return owner.get(f"{name}_pattern") or "|".join(map(regex.escape, literals)) or "(?!)"


def _may_start(pattern: str, text: str) -> bool:
    return bool(text.strip() and regex.fullmatch(pattern, text, partial=True))
