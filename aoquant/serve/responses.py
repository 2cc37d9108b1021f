"""A job's pieces as a reply of `/v1/responses`: a list of items, which a stream builds up event by event."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from aoquant.serve.answer import Piece
from aoquant.serve.errors import ApiError
from aoquant.serve.parsing import Call
from aoquant.serve.responses_body import Responses
from aoquant.serve.worker import Job

_REPEATED = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p", "top_logprobs"}
_REPEATED |= {"tools", "tool_choice", "text", "reasoning"}
_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}


class Response:
    """The reply to one request. Events are written only if it is streamed."""

    def __init__(self, job: Job, model: str, body: Responses, prompt_tokens: int) -> None:
        self._job, self._streamed, self._prompt_tokens = job, body.stream, prompt_tokens
        self._output: list[dict[str, Any]] = []
        self._response: dict[str, Any] = body.model_dump(include=_REPEATED) | {
            **{"id": _new_id("resp"), "object": "response", "created_at": int(time.time()), "model": model},
            **{"status": "in_progress", "error": None, "incomplete_details": None, "usage": None, "store": False},
            "output": self._output,
        }
        self._open: dict[str, Any] | None = None  # the item whose text may go on
        self._texts: list[str] = []  # its pieces
        self._logprobs: list[dict[str, Any]] = []  # of the tokens whose text has not come yet
        self._events: list[str] = []
        self._sequence_number = 0

    async def whole(self) -> dict[str, Any]:
        while self._response["status"] == "in_progress":
            for piece in await self._job.receive():
                self._add(piece)
        return self._response

    async def events(self) -> AsyncIterator[str]:
        self._emit("created", response=self._response)
        self._emit("in_progress", response=self._response)
        try:
            while self._response["status"] == "in_progress":
                yield self._written()
                for piece in await self._job.receive():
                    self._add(piece)
        except ApiError as error:  # too late for a status
            self._close("incomplete")
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        self._emit(self._response["status"], response=self._response)
        yield self._written()

    def _add(self, piece: Piece) -> None:
        self._logprobs += [each.entry for each in piece.scored]
        if piece.reasoning:
            self._add_text("reasoning", piece.reasoning)
        if piece.text or (piece.finish_reason and not (self._output or piece.calls)):
            self._add_text("message", piece.text)
        for call in piece.calls:
            self._add_call(call)
        if piece.finish_reason:
            self._finish(piece)

    def _add_text(self, kind: str, text: str) -> None:
        if self._open is None or self._open["type"] != kind:
            own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._open = self._begin(
                {"id": _new_id("msg" if kind == "message" else "rs"), "type": kind, "content": []} | own
            )
            part: dict[str, Any] = {"type": _PART_TYPES[kind], "text": ""}
            part |= {"annotations": [], "logprobs": []} if kind == "message" else {}
            self._open["content"].append(part)
            self._emit("content_part.added", **self._place(), content_index=0, part=part)
        (part,), logprobs, self._logprobs = self._open["content"], self._logprobs, []
        self._texts.append(text)
        part.get("logprobs", []).extend(logprobs)
        more = {"logprobs": logprobs} if kind == "message" else {}
        self._emit(f"{part['type']}.delta", **self._place(), content_index=0, delta=text, **more)

    def _add_call(self, call: Call) -> None:
        own = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        item, self._logprobs = self._begin(own), []
        item |= {"arguments": call.arguments, "status": "completed"}
        self._emit("function_call_arguments.delta", **self._place(), delta=call.arguments)
        self._emit("function_call_arguments.done", **self._place(), name=call.name, arguments=call.arguments)
        self._emit("output_item.done", output_index=len(self._output) - 1, item=item)

    def _begin(self, item: dict[str, Any]) -> dict[str, Any]:
        self._close("completed")
        item["status"] = "in_progress"
        self._output.append(item)
        self._emit("output_item.added", output_index=len(self._output) - 1, item=item)
        return item

    def _close(self, status: str) -> None:
        if (item := self._open) is None:
            return
        (part,), item["status"] = item["content"], status
        part["text"], self._texts, self._open = "".join(self._texts), [], None
        more = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        self._emit(f"{part['type']}.done", **self._place(), content_index=0, text=part["text"], **more)
        self._emit("content_part.done", **self._place(), content_index=0, part=part)
        self._emit("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, piece: Piece) -> None:
        is_cut, usage = piece.finish_reason == "length", piece.usage
        if self._open:
            self._open["content"][0].get("logprobs", []).extend(self._logprobs)
        self._close(status := "incomplete" if is_cut else "completed")
        self._response |= {"status": status, "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None}
        self._response["usage"] = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": self._prompt_tokens + usage.completion,
        }

    def _place(self) -> dict[str, Any]:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._streamed:
            event = {"type": f"response.{name}", "sequence_number": self._sequence_number, **fields}
            self._events.append(f"event: response.{name}\ndata: {json.dumps(event)}\n\n")
            self._sequence_number += 1

    def _written(self) -> str:
        events, self._events = self._events, []
        return "".join(events)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
