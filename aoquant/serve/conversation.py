"""A chat request as the text of a prompt, through the model's chat template."""

from __future__ import annotations

import inspect
import json
from typing import Any

from aoquant.engine.chat import chat_text
from aoquant.serve import bodies
from aoquant.serve.chat_format import ChatFormat
from aoquant.serve.errors import ApiError
from aoquant.serve.messages import CalledFunction, Message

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
    try:
        turns = _turns(body.messages, format.shows_calls)
        if tools and format.shows_tools:
            variables["tools"] = tools
        elif tools:
            _describe_tools(turns, tools)
        text = chat_text(tokenizer, turns, **variables)
        return text.encode().decode()  # a name or a variable may have brought half of a character
    except (ValueError, AttributeError, RecursionError) as error:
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


def _turns(messages: list[Message], shows_calls: bool) -> list[Turn]:
    """Where the template would drop calls and results, the user tells of both.

    A call in the model's own turn would only teach it to write more, which nothing would parse.
    """
    turns: list[Turn] = []
    called: dict[str | None, CalledFunction] = {}
    follows_result = False
    for message in messages:
        called |= {call.id: call.function for call in message.tool_calls}
        turn = _turn(message, function := called.get(message.tool_call_id))
        is_result = message.role == "tool" and not shows_calls
        if not shows_calls and turn.pop("tool_calls", None) and not turn["content"]:
            continue
        if is_result:
            call = f"{function.name}({_json(function.arguments)})" if function else turn.get("name", "a tool")
            turn = {"role": "user", "content": _joined(f"Result of {call}:", turn["content"])}
        if (is_result or follows_result) and turns and turns[-1]["role"] == turn["role"] == "user":
            turns[-1]["content"] = _joined(turns[-1]["content"], turn["content"])  # some want the roles to alternate
        else:
            turns.append(turn)
        follows_result = is_result
    if not turns:
        raise ValueError("the messages hold nothing but calls, for which the model's chat template has no place.")
    return turns


def _turn(message: Message, called: CalledFunction | None) -> Turn:
    content: Any = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.content
    ]
    optional = {
        "name": message.name or (called and called.name),
        "tool_call_id": message.tool_call_id,
        "tool_calls": [call.model_dump() for call in message.tool_calls],
        "reasoning_content": message.reasoning_content or message.reasoning,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if message.images else "\n".join(message.content),
        **{name: value for name, value in optional.items() if value},
    }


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
