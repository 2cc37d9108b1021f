"""The rule for every JSON object of a request: a field that would change the answer is followed, or refused by name."""

from __future__ import annotations

import difflib
import json
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from aoquant.serve.errors import ApiError

# They serve OpenAI's own bookkeeping.
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "include_obfuscation", "cache_control"),
)


class JsonObject(BaseModel):
    """A JSON object, in which null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # What is not supported, with the values at which it asks for nothing. Many clients always send those.
    off: ClassVar[dict[str, list[Any]]] = {}
    ignored: ClassVar[tuple[str, ...]] = ()  # what changes no answer, such as parts of a reply that clients send back
    remedies: ClassVar[dict[str, str]] = {}  # for fields that belong elsewhere, and are not to be left out

    @model_validator(mode="before")
    @classmethod
    def _nothing_unheeded(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"must be a JSON object, not {json.dumps(given):.60}")
        fields, known = _names(cls)
        for name, value in given.items():
            if name not in known and value not in (None, "", [], {}, *cls.off.get(name, ())):
                near = [] if name in cls.off else difflib.get_close_matches(name[:60], fields, 1, 0.8)
                remedy = f"Did you mean {near[0]}?" if near else "Leave it out."
                remedy = cls.remedies.get(name, remedy)
                message = f"{name:.60}={json.dumps(value):.60} is not supported. {remedy}"
                raise ApiError(400, message, name[:60], "unsupported_parameter")
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def of(cls, given: Any, place: str = "") -> Self:
        """The object, or an error that names the field at fault. `place` is where the object lies in the request."""
        try:
            return cls.model_validate(given)
        except ValidationError as invalid:
            first = invalid.errors()[0]
            path = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in first["loc"])
            param, problem = (place + path).lstrip("."), first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the request'}: {problem}.", param or None) from None


@cache
def _names(kind: type[JsonObject]) -> tuple[list[str], set[str]]:
    """An object's fields as a client writes them, and those with the ones that are ignored."""
    fields = [field.alias or name for name, field in kind.model_fields.items()]
    return fields, {*fields, *_IGNORED, *kind.ignored}


class Body(JsonObject):
    model: str = ""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Whatever the Content-Type says, since `curl -d` says that it sends a form."""
        try:
            return cls.of(json.loads(data))
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the request is not valid JSON ({error}).") from None

    @property
    def is_slow_to_read(self) -> bool:
        """Whether it has a schema to compile or an image to decode."""
        return False


def whole(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds {text[error.start]!a}, which is half of a character") from None
    return text


Text = Annotated[str, AfterValidator(whole)]
