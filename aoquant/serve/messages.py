"""The parts of a chat request: its messages, its tools, and the format that it wants."""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from aoquant.serve.fields import JsonObject, Text, whole

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}


class ImageUrl(NamedTuple):
    url: str


def _part(part: Any) -> str | ImageUrl:
    if not isinstance(part, dict):
        raise ValueError("must be a string, or a list of parts such as {'type': 'text', 'text': 'Hello'}")
    if part.get("type") == "text":
        if not isinstance(part.get("text"), str):
            raise ValueError("a part of type 'text' needs a string as its 'text'")
        return whole(part["text"])
    if part.get("type") != "image_url":
        raise ValueError(f"a part of type {part.get('type')!r:.60} is not supported, only 'text' and 'image_url'")
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else image
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise ValueError("this server fetches no URL, so an 'image_url' must be a data URL: data:image/png;base64,...")
    return ImageUrl(url)


def _parts(value: Any) -> list[str | ImageUrl]:
    if isinstance(value, str):
        return [whole(value)]
    return [_part(part) for part in (value if isinstance(value, list) else [None])]


def _arguments(value: Any) -> Any:
    """Chat templates take them as an object, and OpenAI's clients send that as a string."""
    try:
        return json.loads(value or "{}") if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"must be JSON ({error})") from None


class CalledFunction(JsonObject):
    ignored: ClassVar = ("parsed_arguments",)
    name: Text
    arguments: Annotated[dict[str, Any], BeforeValidator(_arguments)] = {}


class ToolCall(JsonObject):
    ignored: ClassVar = ("index",)
    id: Text = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(JsonObject):
    ignored: ClassVar = ("parsed",)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Any], PlainValidator(_parts)]
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: Text | None = None
    reasoning_content: Text | None = None
    reasoning: Text | None = None  # vLLM's name for it

    @model_validator(mode="before")
    @classmethod
    def _an_assistant_may_say_nothing(cls, given: Any) -> Any:
        is_silent = isinstance(given, dict) and given.get("role") == "assistant" and given.get("content") is None
        return given | {"content": ""} if is_silent else given

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content or self.reasoning):
            raise ValueError("only an assistant's message can have tool_calls or reasoning")
        return self

    @property
    def images(self) -> list[ImageUrl]:
        return [part for part in self.content if isinstance(part, ImageUrl)]


class Function(JsonObject):
    ignored: ClassVar = ("strict",)
    name: ToolName
    description: Text = ""
    parameters: dict[str, Any] = {}

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """A function takes only the arguments that it lists, unless its schema says or implies that it takes more."""
        own = self.parameters or {"properties": {}}
        listed, required = own.get("properties"), own.get("required", [])
        lists_all = (
            isinstance(listed, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) and name in listed for name in required)
            and own.keys() <= _PLAIN_KEYWORDS
        )
        return {"type": "object", **own, **({"additionalProperties": False} if lists_all else {})}


class Tool(JsonObject):
    remedies: ClassVar = {
        **dict.fromkeys(("name", "description", "parameters", "strict"), "It belongs inside the tool's 'function'."),
        "custom": "Only functions can be tools.",
    }
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        own = self.function
        parameters = own.parameters or {"type": "object", "properties": {}}
        return {
            "type": "function",
            "function": {"name": own.name, "description": own.description, "parameters": parameters},
        }


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"]
    name: str | None = None  # of the only tool that may be called

    @staticmethod
    def of(value: Any) -> ToolChoice:
        if value in ("none", "auto", "required"):
            return ToolChoice(value)
        function = value.get("function") if isinstance(value, dict) and value.get("type") == "function" else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError("must be 'none', 'auto', 'required' or {'type': 'function', 'function': {'name': ...}}")
        return ToolChoice("required", function["name"])


class JsonSchema(JsonObject):
    ignored: ClassVar = ("name", "description", "strict")
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(JsonObject):
    remedies: ClassVar = {"schema": "Send {'type': 'json_schema', 'json_schema': {'name': ..., 'schema': ...}}."}
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("a json_schema goes with the type 'json_schema', which needs one")
        return self

    @property
    def wanted_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None
