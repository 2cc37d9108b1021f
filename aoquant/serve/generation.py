"""Completions: a request as sequences, and continuous batching of these through the engine.

The model's thread only runs steps. It hands each step's tokens to the event loop at once, which makes text of them.
"""

from __future__ import annotations

import inspect
import warnings
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from aoquant.engine import causal, settings
from aoquant.engine.batch_invariance import why_not_batched
from aoquant.engine.chat import chat_text, end_tokens
from aoquant.engine.drafters.session import speculating
from aoquant.engine.engine import Engine
from aoquant.engine.pages import PAGE_SIZE, pages_for
from aoquant.engine.request import Request, Sampling
from aoquant.engine.speculation import options as speculation
from aoquant.engine.speculation.speculator import Outcome
from aoquant.models.running import context_limit
from aoquant.serve import bodies
from aoquant.serve.answer import Answer, StepOutput, deliver
from aoquant.serve.errors import ApiError, too_long
from aoquant.serve.text import TextStream
from aoquant.serve.worker import MAX_PADDED_TOKENS, Job, Worker, check_ids

_CPU_CACHED_SEQUENCES = 2  # a CPU's memory is shared with other programs, so it keeps few prefixes
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_LONG_TOKEN = 16  # characters; few texts average more


class Generation(Worker[Answer]):
    """The worker for a causal language model. `drafting` has the options of speculation, as `generate` takes them."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        max_length: int,
        max_batch_size: int,
        max_requests: int,
        compile: bool,
        fp8_kv: bool = False,
        drafting: Mapping[str, Any] | None = None,
    ) -> None:
        causal.check_model(model)
        max_length = min(max_length, context_limit(model.config) or max_length)
        self._model = model  # the engine does not keep it alive
        self._speculation = speculation.read({**vars(model.generation_config), **(drafting or {})}, model)
        self.engine = _engine_for(model, max_length, max_batch_size, compile, fp8_kv)
        super().__init__(max_length, self.engine.limits.max_num_seqs, max_requests)
        self._answers: dict[Request, Answer] = {}  # of the requests that are in the engine
        self._undelivered: deque[StepOutput] = deque()
        self._tokenizer, self._vocab_size = tokenizer, causal.vocabulary(model)
        self._eos_token_ids = frozenset(end_tokens(model, tokenizer))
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

    def warm_up(self) -> Outcome | None:
        """Do now what the first requests would wait for, and raise if the model cannot run."""
        with self.engine.running():
            self._probe()  # first, since a runner that cannot run gives way to the next only in a step
            with speculating(self.engine, self._speculation) as outcome:
                self.engine.warm_up()
        if outcome and outcome.reason:
            self._speculation = None
        return outcome

    def run(self) -> None:
        with self.engine.running(), speculating(self.engine, self._speculation):
            if self.engine.runner.paged:
                self.engine.warm_up()  # reserved pages last only as long as `running`
            super().run()

    def rows(self, job: Job, body: bodies.Chat | bodies.Completion) -> tuple[list[Answer], int]:
        """A row for each choice, and how many tokens the prompts have."""
        chat = isinstance(body, bodies.Chat)
        param, given = ("messages", [self._chat(body)]) if isinstance(body, bodies.Chat) else ("prompt", body.prompt)
        if len(given) * body.n > bodies.MAX_CHOICES:
            message = (
                f"{len(given)} prompts with n={body.n} make over {bodies.MAX_CHOICES} choices. Send fewer at once."
            )
            raise ApiError(400, message, param)
        prompts = [self._encode(prompt, param, add_special_tokens=not chat) for prompt in given]
        # A special token leaves no text for its stop string to match.
        stop_tokens = {self._special[stop] for stop in body.stop if stop in self._special}
        eos_token_ids = frozenset(stop_tokens if body.ignore_eos else stop_tokens | self._eos_token_ids)
        rows: list[Answer] = []
        for prompt in prompts:
            max_tokens, sampling = self._settings(body, len(prompt), param)
            for choice in range(body.n):
                own = replace(sampling, seed=None if body.seed is None else hash((body.seed % 2**64, choice)))
                request = Request(list(prompt), max_tokens, own, eos_token_ids)
                text = TextStream(self._tokenizer, body.stop, [] if chat else prompt)
                rows.append(Answer(job, len(rows), request.tokens, request, text, counts_prompt=not choice))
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
        check_ids(prompt, self._vocab_size, param)
        return prompt

    def _settings(self, body: bodies.Chat | bodies.Completion, length: int, param: str) -> tuple[int, Sampling]:
        max_tokens = getattr(body, "max_completion_tokens", None) or body.max_tokens
        if length + (max_tokens or 1) > self.max_length:
            raise too_long(
                f"the prompt's {length} tokens and {max_tokens or 1!s:.30} new exceed this server's {self.max_length}. "
                f"Shorten the prompt{', or lower max_tokens' * bool(max_tokens)}.",
                param,
            )
        if max_tokens is None and isinstance(body, bodies.Completion):
            max_tokens = min(_COMPLETION_TOKENS, self.max_length - length)
        asked = body.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty"}, exclude_none=True)
        asked |= {"max_new_tokens": max_tokens} if max_tokens else {}
        asked |= {"do_sample": True} if body.n > 1 else {}
        wanted = settings.resolve(settings.merge(self._defaults, asked), length, self.max_length)
        return wanted.max_new_tokens, wanted.sampling

    def _step(self, batch: list[Answer]) -> None:
        engine, answers = self.engine, self._answers
        for request in [request for request, answer in answers.items() if not answer.live]:
            engine.cancel(request)
            del answers[request]
        for answer in batch:
            if answer.request not in answers and answer.live:
                answers[answer.request] = answer
                engine.add(answer.request)
        self._hand_over(engine.step())

    def _hand_over(self, changed: list[Request]) -> None:
        if not changed:
            return
        answers = [self._answers[request] for request in changed]
        self._undelivered.append([each for answer in answers for each in answer.take_new()])
        for request in changed:
            if request.finish_reason:
                self._answers.pop(request).done = True
        answers[0].job.call_soon(deliver, self._undelivered)

    def _drop_batch(self) -> None:
        self._hand_over([request for request in self.engine.take_changed() if request in self._answers])
        for request, answer in self._answers.items():
            self.engine.cancel(request)
            answer.set_back()
        self._answers = {}

    def _trim(self) -> None:
        self.engine.trim()

    def _probe(self) -> None:
        self.engine.add(Request([0], min(2, self.max_length - 1)))
        while self.engine.busy:
            self.engine.step()


def _engine_for(model: Any, max_length: int, max_batch_size: int, compile: bool, fp8_kv: bool) -> Engine:
    on_gpu = model.device.type == "cuda"

    def build(size: int) -> Engine:
        cached_tokens = (size if on_gpu else _CPU_CACHED_SEQUENCES) * pages_for(max_length) * PAGE_SIZE
        limits: dict[str, Any] = {"max_padded_tokens": MAX_PADDED_TOKENS, "cached_tokens": cached_tokens}
        return Engine(model, max_length, compile, max_num_seqs=size, fp8_kv=fp8_kv, **limits)

    engine = build(max_batch_size)
    with engine.running():  # a paged runner may yet fail its trial
        if engine.runner.paged:
            return engine
    if max_batch_size > 1 and (reason := why_not_batched(model, max_length)):
        warnings.warn(f"{reason}, so the server runs one sequence at a time.", stacklevel=3)
        return build(1)
    return engine
