"""A chat request as the text of a prompt, through the model's chat template."""

from __future__ import annotations

import inspect
import json
from typing import Any

from aoquant.engine.chat import chat_text
from aoquant.serve import bodies
from aoquant.serve.chat_format import ChatFormat
from aoquant.serve.errors import ApiError
from aoquant.serve.messages import Message

_FORCE = "Force a call with tool_choice='required' or a function's name, or leave the tools out."
_HOW_TO_CALL = 'To call one, answer with {"name": NAME, "arguments": ARGUMENTS}.'
Turn = dict[str, Any]


def prompt_text(body: bodies.Chat, tokenizer: Any, format: ChatFormat) -> str:
    if not tokenizer.chat_template:
        raise ApiError(400, "this model has no chat template. Use /v1/completions.", "messages")
    variables, tools = _variables(body, tokenizer, format), [tool.for_template() for tool in body.offered]
    if tools and not body.forced:
        if not format.shows_tools:
            raise ApiError(400, f"this model's chat template has no place for tools. {_FORCE}", "tools")
        if "tool_calls" not in format.fields:
            raise ApiError(400, f"the server cannot parse the way that this model writes tool calls. {_FORCE}", "tools")
    names = {call.id: call.function.name for message in body.messages for call in message.tool_calls}
    turns = [_turn(message, names) for message in body.messages]
    try:
        if not format.shows_calls:
            turns = _calls_as_text(turns)
        if tools and format.shows_tools:
            variables["tools"] = tools
        elif tools:
            _describe_tools(turns, tools)
        text = chat_text(tokenizer, turns, **variables)
        return text.encode().decode()  # a name or a variable may have brought half of a character
    except (ValueError, RecursionError) as error:
        raise ApiError(400, str(error), "messages") from None


def _variables(body: bodies.Chat, tokenizer: Any, format: ChatFormat) -> dict[str, Any]:
    # Only the template's own variables: these others would replace the template, or change what is returned.
    reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "tokenizer", "turns"}
    for name in reserved & body.chat_template_kwargs.keys():
        raise ApiError(400, f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
    if body.reasoning_effort is None:
        return dict(body.chat_template_kwargs)
    if not format.mentions("reasoning_effort"):
        raise ApiError(400, "this model's chat template has no reasoning_effort. Leave it out.", "reasoning_effort")
    return body.chat_template_kwargs | {"reasoning_effort": body.reasoning_effort}


def _turn(message: Message, names: dict[str, str]) -> Turn:
    content: Any = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.content
    ]
    optional = {
        "name": message.name or names.get(message.tool_call_id),  # type: ignore[arg-type]
        "tool_call_id": message.tool_call_id,
        "tool_calls": [call.model_dump() for call in message.tool_calls],
        "reasoning_content": message.reasoning_content or message.reasoning,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if message.images else "\n".join(message.content),
        **{name: value for name, value in optional.items() if value},
    }


def _calls_as_text(turns: list[Turn]) -> list[Turn]:
    """For a template that would drop them: calls as a forced one is written, and results as the user's words."""
    plain: list[Turn] = []
    follows_result = False
    for turn in turns:
        is_result = turn["role"] == "tool"
        if calls := turn.pop("tool_calls", None):
            turn["content"] = _joined(turn["content"], "\n".join(_json(call["function"]) for call in calls))
        if is_result:
            turn = {"role": "user", "content": _joined(f"Result of {turn.get('name', 'the tool')}:", turn["content"])}
        if follows_result and turn["role"] == "user":  # some templates want the roles to take turns
            plain[-1]["content"] = _joined(plain[-1]["content"], turn["content"])
        else:
            plain.append(turn)
        follows_result = is_result
    return plain


def _describe_tools(turns: list[Turn], tools: list[dict[str, Any]]) -> None:
    """They go into the user's first turn, since not every template takes a system message."""
    turn = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    lines = ["You have these tools:", *(_json(tool["function"]) for tool in tools), _HOW_TO_CALL, ""]
    turn["content"] = _joined("\n".join(lines), turn["content"])


def _joined(*contents: Any) -> Any:
    if all(isinstance(each, str) for each in contents):
        return "\n".join(filter(None, contents))
    return [part for each in contents for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
