"""Refusals and failures, in OpenAI's shape."""

from __future__ import annotations

from typing import Any


class ApiError(Exception):
    """What a client is told. `param` is the field of its request that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def too_long(message: str, param: str) -> ApiError:
    return ApiError(400, message, param, "context_length_exceeded")


def not_finite() -> ApiError:
    return ApiError(500, "the model gave NaN or infinite values. If it is in float16, serve it with --dtype bfloat16.")
