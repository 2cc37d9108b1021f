"""What a client may send. A field that would change the answer and is not followed is refused by its name."""

from __future__ import annotations

import difflib
import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from aoquant.serve.errors import ApiError

MAX_CHOICES = 128  # prompts times `n`, in one request
MAX_INPUTS = 2048
# They serve OpenAI's own bookkeeping, or matter only beside a field that is refused.
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "include_obfuscation", "cache_control"),
)
# What is not supported, with the values at which it asks for nothing. Many clients always send those.
_SAMPLING_OFF: dict[str, list[Any]] = {"frequency_penalty": [0], "presence_penalty": [0], "min_p": [0], "best_of": [1]}


class _Object(BaseModel):
    """A JSON object, in which null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    off: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _nothing_unheeded(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"must be a JSON object, not {json.dumps(given):.60}")
        for name, value in given.items():
            if name not in (*cls.model_fields, *_IGNORED) and value not in (None, "", [], {}, *cls.off.get(name, ())):
                near = [] if name in cls.off else difflib.get_close_matches(name[:60], cls.model_fields, 1, 0.8)
                remedy = f"Did you mean {near[0]}?" if near else "Leave it out."
                message = f"{name:.60}={json.dumps(value):.60} is not supported. {remedy}"
                raise ApiError(400, message, name[:60], "unsupported_parameter")
        return {name: value for name, value in given.items() if value is not None}


def _whole(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds {text[error.start]!a}, which is half of a character") from None
    return text


def _texts_or_ids(value: Any) -> list[str | list[int]]:
    def is_ids(item: Any) -> bool:
        return isinstance(item, list) and bool(item) and all(type(token) is int for token in item)

    items = [value] if isinstance(value, str) or is_ids(value) else value
    if not (isinstance(items, list) and items and all(isinstance(item, str) or is_ids(item) for item in items)):
        raise ValueError("must be a string, a list of token ids, or a list of one or more of these")
    return [_whole(item) if isinstance(item, str) else item for item in items]


def _content(value: Any) -> str:
    parts = [{"type": "text", "text": value}] if isinstance(value, str) else value
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise ValueError("must be a string, or a list of parts such as {'type': 'text', 'text': 'Hello'}")
    for part in parts:
        if part.get("type") != "text":
            raise ValueError(f"a part of type {part.get('type')!r:.60} is not supported, only 'text'")
        if not isinstance(part.get("text"), str):
            raise ValueError("a part of type 'text' needs a string as its 'text'")
    return _whole("\n".join(part["text"] for part in parts))


def _stops(value: Any) -> Any:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


class Body(_Object):
    model: str = ""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Whatever the Content-Type says, since `curl -d` says that it sends a form."""
        try:
            return cls.model_validate(json.loads(data))
        except ValidationError as invalid:
            first = invalid.errors()[0]
            param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in first["loc"])[1:]
            problem = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the request'}: {problem}.", param or None) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the request is not valid JSON ({error}).") from None


class StreamOptions(_Object):
    off: ClassVar = {"continuous_usage_stats": [False]}
    include_usage: bool = False


class Generating(Body):
    """The fields that both kinds of completion have. None leaves a choice to the model's generation config."""

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=32), BeforeValidator(_stops)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_content)]
    name: str | None = None


class Chat(Generating):
    off: ClassVar = _SAMPLING_OFF | {
        **{"logprobs": [False], "top_logprobs": [0], "modalities": [["text"]], "response_format": [{"type": "text"}]},
        **{"tool_choice": ["none", "auto"], "function_call": ["none", "auto"]},
    }
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[str, Any] = {}


class Completion(Generating):
    off: ClassVar = _SAMPLING_OFF | {"echo": [False], "logprobs": []}
    prompt: Annotated[list[Any], BeforeValidator(_texts_or_ids)]


class Embeddings(Body):
    input: Annotated[list[Any], Field(max_length=MAX_INPUTS), BeforeValidator(_texts_or_ids)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
