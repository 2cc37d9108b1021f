"""What a client may send to the routes for completions and embeddings."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from aoquant.serve.errors import ApiError
from aoquant.serve.fields import Body, JsonObject, whole
from aoquant.serve.messages import Function, Message, ResponseFormat, Tool, ToolChoice

MAX_CHOICES = 128  # prompts times `n`, in one request
MAX_INPUTS = 2048
MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 128


def _texts_or_ids(value: Any) -> list[str | list[int]]:
    def is_ids(item: Any) -> bool:
        return isinstance(item, list) and bool(item) and all(type(token) is int for token in item)

    items = [value] if isinstance(value, str) or is_ids(value) else value
    if not (isinstance(items, list) and items and all(isinstance(item, str) or is_ids(item) for item in items)):
        raise ValueError("must be a string, a list of token ids, or a list of one or more of these")
    return [whole(item) if isinstance(item, str) else item for item in items]


def _stops(value: Any) -> Any:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _by_token_id(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if wrong := [key for key in value if not key.isdecimal()]:
        raise ValueError(f"its keys must be token ids, not {wrong[0]!a:.60}")
    return {int(key): bias for key, bias in value.items()}


_Biases = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)]


class StreamOptions(JsonObject):
    off: ClassVar = {"continuous_usage_stats": [False]}
    include_usage: bool = False


class Generating(Body):
    """The fields that both kinds of completion have. None leaves a choice to the model's generation config."""

    ignored: ClassVar = ("parallel_tool_calls",)
    remedies: ClassVar = dict.fromkeys(("guided_json", "structured_outputs"), "Give a schema as response_format.")
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: Annotated[_Biases, BeforeValidator(_by_token_id)] = {}
    response_format: ResponseFormat = ResponseFormat()
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=32), BeforeValidator(_stops)] = []
    stop_token_ids: list[int] = Field([], max_length=32, fail_fast=True)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def is_constrained(self) -> bool:
        return self.response_format.wanted_schema is not None

    @property
    def is_slow_to_read(self) -> bool:
        return self.is_constrained

    @model_validator(mode="after")
    def _lets_json_end(self) -> Self:
        for name in ("min_tokens", "stop_token_ids", "ignore_eos") if self.is_constrained else ():
            if getattr(self, name):
                raise ApiError(400, f"{name} cannot move the end of JSON or of a forced call. Leave it out.", name)
        return self


class Chat(Generating):
    off: ClassVar = {"best_of": [1], "echo": [False], "modalities": [["text"]], "function_call": ["none", "auto"]}
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = Field(None, max_length=16)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[ToolChoice, PlainValidator(ToolChoice.of)] = ToolChoice("auto")
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def offered(self) -> list[Tool]:
        """The tools that the model is told of."""
        return [] if self.tool_choice.mode == "none" else self.tools

    @property
    def forced(self) -> list[Function]:
        """The functions of which the answer must call one."""
        mode, name = self.tool_choice
        return [tool.function for tool in self.tools if mode == "required" and name in (None, tool.function.name)]

    @property
    def is_constrained(self) -> bool:
        return super().is_constrained or bool(self.forced)

    @property
    def is_slow_to_read(self) -> bool:
        return self.is_constrained or any(message.images for message in self.messages)

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise ApiError(400, "tools: two of them have the same name.", "tools")
        if self.tool_choice.mode == "required" and not self.forced:
            missing = "is empty" if self.tool_choice.name is None else f"has no {self.tool_choice.name!a:.60}"
            raise ApiError(400, f"tool_choice forces a call, and tools {missing}.", "tool_choice")
        for function in self.forced:
            if function.arguments_schema["type"] not in ("object", ["object"]):
                raise ApiError(400, f"tools: the parameters of {function.name} must be of the type 'object'.", "tools")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true.", "top_logprobs")
        return self


class Completion(Generating):
    off: ClassVar = {"best_of": [1]}
    prompt: Annotated[list[Any], BeforeValidator(_texts_or_ids)]
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    @model_validator(mode="after")
    def _has_something_to_give(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "max_tokens must be greater than or equal to 1, unless echo is set.", "max_tokens")
        return self


class Embeddings(Body):
    input: Annotated[list[Any], Field(max_length=MAX_INPUTS), BeforeValidator(_texts_or_ids)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
