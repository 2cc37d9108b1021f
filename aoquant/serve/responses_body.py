"""What a client may send to `/v1/responses`, and the chat request that asks the same. Nothing is stored."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, model_validator

from aoquant.serve import bodies
from aoquant.serve.errors import ApiError
from aoquant.serve.fields import Body, JsonObject, Text

_STATELESS = "this server stores no responses. Send the whole conversation as input."
_LOGPROBS = "message.output_text.logprobs"
_AS_IN_A_CHAT = {"model", "temperature", "top_p", "parallel_tool_calls", "stream", "top_logprobs"}
# What OpenAI's API lacks here, and this server's chats take.
_EXTRA = (
    "seed",
    "top_k",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "chat_template_kwargs",
)
_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_NAMES |= {"reasoning_effort": "reasoning.effort"}


class _Item(JsonObject):
    ignored: ClassVar = ("type", "id", "status", "phase", "parsed_arguments")


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class _FunctionCall(_Item):
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(_Item):
    call_id: str
    output: Any


class _ReasoningText(JsonObject):
    type: str
    text: str


class _PastReasoning(_Item):
    content: list[_ReasoningText] = Field([], fail_fast=True)
    summary: list[_ReasoningText] = Field([], fail_fast=True)


class _TextOptions(JsonObject):
    off: ClassVar = {"verbosity": ["medium"]}
    format: dict[str, Any] = {"type": "text"}


class _ReasoningOptions(JsonObject):
    off: ClassVar = {"summary": ["auto"], "generate_summary": ["auto"]}
    effort: str | None = None


class Responses(Body):
    """`chat` is the same request for `/v1/chat/completions`."""

    off: ClassVar = {"truncation": ["disabled"], "background": [False]}
    ignored: ClassVar = ("stream_options", *_EXTRA)
    input: Any
    instructions: Text | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int = 0
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field([], max_length=8)
    tools: list[dict[str, Any]] = Field([], max_length=bodies.MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    stream: bool = False
    _chat: bodies.Chat = PrivateAttr()

    @property
    def chat(self) -> bodies.Chat:
        return self._chat

    @property
    def is_slow_to_read(self) -> bool:
        return self.chat.is_slow_to_read

    @model_validator(mode="wrap")
    @classmethod
    def _as_chat(cls, given: Any, validate: Any) -> Responses:
        for name in ("previous_response_id", "conversation") if isinstance(given, dict) else ():
            if given.get(name):
                raise ApiError(400, f"{name} is not supported: {_STATELESS}", name, "unsupported_parameter")
        body: Responses = validate(given)
        fields = body._chat_fields() | {name: given.get(name) for name in _EXTRA}
        try:
            body._chat = bodies.Chat.of(fields)
        except ApiError as error:
            raise in_own_terms(error) from None
        return body

    def _chat_fields(self) -> dict[str, Any]:
        first = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for number, tool in enumerate(self.tools):
            if tool.get("type") != "function":
                message = f"tools[{number}]: a tool of type {tool.get('type')!a:.60} is not supported, only 'function'."
                raise ApiError(400, message, f"tools[{number}].type")
        return self.model_dump(include=_AS_IN_A_CHAT) | {
            "messages": first + _messages(self.input),
            "max_tokens": self.max_output_tokens,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "tools": [_nested(tool, "function") for tool in self.tools],
            "tool_choice": _nested(self.tool_choice, "function"),
            "response_format": _nested(self.text.format, "json_schema"),
            "reasoning_effort": self.reasoning.effort,
        }


def in_own_terms(error: ApiError) -> ApiError:
    """An error about a chat's field, with this route's name for it."""
    name = (error.param or "").partition("[")[0].partition(".")[0]
    if name not in _NAMES:
        return error
    message = str(error).replace(error.param or name, _NAMES[name], 1).replace("max_tokens", _NAMES["max_tokens"])
    return ApiError(error.status, message, _NAMES[name], error.code)


def _nested(flat: Any, kind: str) -> Any:
    """A chat keeps the other fields of an object of this kind one level deeper."""
    if not (isinstance(flat, dict) and flat.get("type") == kind):
        return flat
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type"}}


def _messages(items: Any) -> list[dict[str, Any]]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not (isinstance(items, list) and items):
        raise ApiError(400, "input must be a string, or a list of one or more items.", "input")
    messages: list[dict[str, Any]] = []
    for number, item in enumerate(items):
        message = _message(item, f"input[{number}]")
        last: dict[str, Any] = messages[-1] if messages else {"role": None}
        # One turn of the model's comes as several items: its reasoning, its text, and then its calls.
        if last["role"] == message["role"] == "assistant" and "tool_calls" in message:
            last.setdefault("tool_calls", []).extend(message["tool_calls"])
        elif last["role"] == message["role"] == "assistant" and not last.keys() & message.keys() - {"role"}:
            last |= message
        else:
            messages.append(message)
    return messages


def _message(item: Any, place: str) -> dict[str, Any]:
    kind = (item.get("type") or "message") if isinstance(item, dict) else "message"
    if kind == "message":
        message = _Message.of(item, place)
        return {"role": message.role, "content": _parts(message.content)}
    if kind == "function_call":
        call = _FunctionCall.of(item, place)
        function = {"name": call.name, "arguments": call.arguments}
        return {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]}
    if kind == "function_call_output":
        result = _FunctionOutput.of(item, place)
        return {"role": "tool", "tool_call_id": result.call_id, "content": _parts(result.output)}
    if kind == "reasoning":
        past = _PastReasoning.of(item, place)
        return {"role": "assistant", "reasoning_content": "\n".join(part.text for part in past.content or past.summary)}
    reason = _STATELESS if kind == "item_reference" else "the server has only functions as tools."
    raise ApiError(400, f"{place}: an item of type {kind!a:.60} is not supported: {reason}", place)


def _parts(content: Any) -> Any:
    def renamed(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "input_image":
            return part | {"type": "image_url"}
        return part | {"type": "text"} if kind in ("input_text", "output_text") else part

    return [renamed(part) for part in content] if isinstance(content, list) else content
