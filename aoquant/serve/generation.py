"""Completions: a request as rows, and batches of rows through the decoder.

A decoder's batch is fixed. So that nobody waits for a long answer to end, a batch is given up when other rows could
join it or half of it is idle, and its live rows are read again, with their answers so far, as prompts of the next.
"""

from __future__ import annotations

import inspect
import time
import warnings
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from aoquant.engine import causal, settings
from aoquant.engine.batch_invariance import why_not_batched
from aoquant.engine.chat import chat_text, end_tokens
from aoquant.engine.decoder import RowDecoder
from aoquant.engine.sampler import NOT_FINITE
from aoquant.engine.settings import Sampling, Settings
from aoquant.serve import bodies
from aoquant.serve.errors import ApiError, not_finite, too_long
from aoquant.serve.text import TextStream
from aoquant.serve.worker import Job, Row, Worker, check_ids, live

_PATIENCE = 3  # a batch is kept for this many times as long as its prompts took to read, which bounds the waste
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_LONG_TOKEN = 16  # characters; few texts average more


class Piece(NamedTuple):
    """More text of one choice. Its last piece has the reason for its end, and its length in tokens."""

    choice: int
    text: str
    finish_reason: str | None = None
    tokens: int = 0


@dataclass(eq=False)
class Answer(Row):
    """`tokens` is the prompt, and grows."""

    most: int
    ends: frozenset[int]
    sampling: Sampling
    text: TextStream
    made: int = 0

    def add(self, token: int) -> None:
        if token == NOT_FINITE:
            return self.job.fail(not_finite())
        self.tokens.append(token)
        self.made += 1
        text = "" if token in self.ends else self.text.add(token)
        stopped = token in self.ends or self.text.stopped
        if stopped or self.made == self.most:
            self.done = True
            self.job.send(Piece(self.index, text + self.text.rest(), "stop" if stopped else "length", self.made))
        elif text:
            self.job.send(Piece(self.index, text))


class Generation(Worker[Answer]):
    def __init__(
        self, model: Any, tokenizer: Any, *, max_length: int, max_batch_size: int, max_requests: int, compile: bool
    ) -> None:
        self.decoder = RowDecoder(model, max_length, compile=compile)
        if max_batch_size > 1 and (obstacle := why_not_batched(model, self.decoder.max_length)):
            warnings.warn(f"{obstacle}, so the server runs one sequence at a time.", stacklevel=2)
            max_batch_size = 1
        super().__init__(self.decoder.max_length, max_batch_size, max_requests)
        self._tokenizer, self._vocabulary = tokenizer, causal.vocabulary(model)
        self._ends = frozenset(end_tokens(model, tokenizer))
        self._special = {str(token): id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        config = vars(model.generation_config)
        lacking = [*settings.unsupported(config), *["min_new_tokens"] * bool(config.get("min_new_tokens"))]
        if lacking:
            warnings.warn(
                f"the model's generation config sets {', '.join(lacking)}, which the server lacks.", stacklevel=2
            )
        # OpenAI's API has no top-k, so transformers' default of 50 would be a surprise.
        self._defaults = config | dict.fromkeys(lacking) | {"top_k": config.get("top_k") or 0}
        # A generation config with a bad value fails here, and not in each request.
        settings.resolve(settings.merge(self._defaults, {}), 1, self.max_length)
        tokenizer("")  # the first call resets what the tokenizer's file says, which must not happen beside a decode

    def warm_up(self) -> None:
        # A static cache is made for the largest batch so far, and each growth would throw every graph away.
        size = 1 if self.decoder.path == "plain" else self.max_batch_size
        list(self.decoder.columns([[0]] * size, Settings(min(2, self.max_length - 1))))

    def rows(self, job: Job, body: bodies.Chat | bodies.Completion) -> tuple[list[Answer], int]:
        """A row for each choice, and how many tokens the prompts have."""
        chat = isinstance(body, bodies.Chat)
        param, given = ("messages", [self._chat(body)]) if isinstance(body, bodies.Chat) else ("prompt", body.prompt)
        if len(given) * body.n > bodies.MOST_CHOICES:
            message = (
                f"{len(given)} prompts with n={body.n} make over {bodies.MOST_CHOICES} choices. Send fewer at once."
            )
            raise ApiError(400, message, param)
        prompts = [self._encode(prompt, param, add_special_tokens=not chat) for prompt in given]
        # A special token leaves no text for its stop string to match.
        stop_tokens = {self._special[stop] for stop in body.stop if stop in self._special}
        ends = frozenset(stop_tokens if body.ignore_eos else stop_tokens | self._ends)
        rows: list[Answer] = []
        for prompt in prompts:
            most, sampling = self._settings(body, len(prompt), param)
            for choice in range(body.n):
                own = replace(sampling, seed=None if body.seed is None else hash((body.seed % 2**64, choice)))
                text = TextStream(self._tokenizer, body.stop, [] if chat else prompt)
                rows.append(Answer(job, len(rows), list(prompt), most, ends, own, text))
        return rows, sum(map(len, prompts))

    def _chat(self, body: bodies.Chat) -> str:
        if not self._tokenizer.chat_template:
            raise ApiError(400, "this model has no chat template. Use /v1/completions.", "messages")
        # Only the template's own variables: these others would replace the template, or change what is returned.
        reserved = {
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
            "messages",
            "tokenizer",
            "turns",
        }
        for name in reserved & body.chat_template_kwargs.keys():
            raise ApiError(400, f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        turns = [message.model_dump(exclude_none=True) for message in body.messages]
        turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        try:
            text = chat_text(self._tokenizer, turns, **body.chat_template_kwargs)
            return text.encode().decode()  # a name or a variable may have brought half of a character
        except ValueError as error:
            raise ApiError(400, str(error), "messages") from None

    def _encode(self, prompt: str | list[int], param: str, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            # Megabytes take seconds to tokenize, and their start is enough to tell that they are too long.
            for text in dict.fromkeys([prompt[: _LONG_TOKEN * self.max_length], prompt]):
                ids = self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
                if text != prompt and len(ids) > self.max_length + _LONG_TOKEN:
                    raise too_long(f"the prompt has far more than this server's {self.max_length} tokens.", param)
            prompt = ids
        if not prompt:
            raise ApiError(400, "the prompt is empty.", param)
        check_ids(prompt, self._vocabulary, param)
        return prompt

    def _settings(self, body: bodies.Chat | bodies.Completion, length: int, param: str) -> tuple[int, Sampling]:
        most = getattr(body, "max_completion_tokens", None) or body.max_tokens
        if length + (most or 1) > self.max_length:
            raise too_long(
                f"the prompt's {length} tokens and {most or 1!s:.30} new exceed this server's {self.max_length}. "
                f"Shorten the prompt{', or lower max_tokens' * bool(most)}.",
                param,
            )
        if most is None and isinstance(body, bodies.Completion):
            most = min(_COMPLETION_TOKENS, self.max_length - length)
        asked = body.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty"}, exclude_none=True)
        asked |= {"max_new_tokens": most} if most else {}
        asked |= {"do_sample": True} if body.n > 1 else {}
        wanted = settings.resolve(settings.merge(self._defaults, asked), length, self.max_length)
        assert isinstance(wanted.sampling, Sampling)
        return wanted.max_new_tokens, wanted.sampling

    def _work(self, batch: list[Answer], may_grow: bool) -> None:
        size = self._padded(len(batch))
        spare = size - len(batch)
        room = self.max_length - max(len(row.tokens) for row in batch)
        sampling = (*(row.sampling for row in batch), *[Sampling()] * spare)
        wanted = Settings(min(room, max(row.most - row.made for row in batch)), sampling=sampling)
        began, reading = time.monotonic(), None
        with closing(self.decoder.columns([row.tokens for row in batch] + [[0]] * spare, wanted)) as columns:
            for column in columns:
                elapsed = time.monotonic() - began
                reading = reading or elapsed
                for row, token in zip(batch, column, strict=False):
                    if row.live:
                        row.add(token)
                if not (left := live(batch)):
                    return
                regroup = 2 * self._padded(len(left)) <= size or (may_grow and self._can_grow(left))
                if regroup and elapsed >= _PATIENCE * reading:
                    return

    def _padded(self, count: int) -> int:
        """Each batch size has graphs of its own, so there are few sizes wherever there are graphs."""
        return count if self.decoder.path == "plain" else min(1 << (count - 1).bit_length(), self.max_batch_size)
