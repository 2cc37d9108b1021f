"""Completions: a request as sequences, and continuous batching of these through the engine.

The model's thread only runs steps. It hands each step's tokens to the event loop, which makes text of them.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from aoquant.engine import causal
from aoquant.engine.batch_invariance import why_not_batched
from aoquant.engine.drafters.session import speculating
from aoquant.engine.engine import Engine
from aoquant.engine.pages import PAGE_SIZE, pages_for
from aoquant.engine.request import Request, Sampling
from aoquant.engine.speculation import options as speculation
from aoquant.engine.speculation.speculator import Outcome
from aoquant.models.running import context_limit
from aoquant.serve import bodies
from aoquant.serve.answer import Answer, StepOutput, deliver, deliver_later
from aoquant.serve.errors import ApiError
from aoquant.serve.intake import Intake
from aoquant.serve.worker import MAX_PADDED_TOKENS, Job, Worker

_COALESCE_FROM = 8  # answers in a step; with fewer, each token is written at once
_CPU_CACHED_SEQUENCES = 2  # a CPU's memory is shared with other programs, so it keeps few prefixes


class Generation(Worker[Answer]):
    """The worker for a causal language model.

    `drafting` has the options of speculation, as `generate` takes them. `processor` is as for `Intake`.
    """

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
        processor: Any = "it has no processor",
        split_reasoning: bool = False,
    ) -> None:
        causal.check_model(model)
        max_length = min(max_length, context_limit(model.config) or max_length)
        self._model = model  # the engine does not keep it alive
        self._speculation = speculation.read({**vars(model.generation_config), **(drafting or {})}, model)
        self.engine = _engine_for(model, max_length, max_batch_size, compile, fp8_kv)
        super().__init__(max_length, self.engine.limits.max_num_seqs, max_requests)
        self._answers: dict[Request, Answer] = {}  # of the requests that are in the engine
        self._undelivered: deque[StepOutput] = deque()
        self._intake = Intake(model, tokenizer, max_length, processor, split_reasoning)

    def warm_up(self) -> Outcome | None:
        """Do now what the first requests would wait for, and raise if the model cannot run."""
        with self.engine.running():
            self._probe()  # first, since a runner that cannot run gives way to the next only in a step
            if self._model.device.type == "cuda":  # masks have a kernel, and so have biased logits, which are float32
                self._probe(Sampling(logit_bias=((0, 1.0),), grammar=_OnlyTokenZero(), logprobs=1))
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
        rows, tokens = self._intake.answers(job, body)
        if rows[0].pictures:
            self._check_path_reads_images()
        return rows, tokens

    def _check_path_reads_images(self) -> None:
        if not self.engine.runner.paged:
            path = f"this server's is {self.engine.runner.path}, since {self.engine.reason}"
            raise ApiError(400, f"only the fused and paged paths read images, and {path}.", "messages")

    def _step(self, batch: list[Answer]) -> None:
        engine, answers = self.engine, self._answers
        for request in [request for request, answer in answers.items() if not answer.live]:
            engine.cancel(request)
            self._remove(request)
        for answer in batch:
            if answer.request not in answers and answer.live:
                self._add(answer)
        self._hand_over(engine.step())

    def _add(self, answer: Answer) -> None:
        try:
            if answer.pictures:
                answer.request.media, answer.pictures = answer.pictures.read(self._model), None
            if answer.request.media:
                self._check_path_reads_images()
            self.engine.add(answer.request)
        except ApiError as error:
            return answer.job.fail(error)
        except ValueError as error:
            return answer.job.fail(ApiError(400, f"the model cannot read these images: {error}", "messages"))
        self._answers[answer.request] = answer

    def _hand_over(self, changed: list[Request]) -> None:
        if not changed:
            return
        answers, counts = [self._answers[request] for request in changed], self.token_counts
        for request in (each.request for each in answers if each.counts_prompt and not each.has_begun):
            counts.update(prompt=request.prompt_length, cached=request.cached_tokens or 0)
        flush = len(answers) < _COALESCE_FROM or any(
            each.request.finish_reason or not each.has_begun for each in answers
        )
        self._undelivered.append(output := [each for answer in answers for each in answer.take_new()])
        counts["generation"] += len(output)
        for request in changed:
            if request.finish_reason:
                self._remove(request).done = True
        if flush:
            answers[0].job.call_soon(deliver, self._undelivered)
        elif len(self._undelivered) == 1:  # with more, a delivery is already scheduled
            answers[0].job.call_soon(deliver_later, self._undelivered)

    def _remove(self, request: Request) -> Answer:
        self.token_counts.update(draft=request.drafted, accepted=request.accepted)
        return self._answers.pop(request)

    def _drop_batch(self) -> None:
        self._hand_over([request for request in self.engine.take_changed() if request in self._answers])
        for request, answer in self._answers.items():
            self.engine.cancel(request)
            answer.set_back()
            if not answer.live:
                self.token_counts.update(draft=request.drafted, accepted=request.accepted)
        self._answers = {}

    def _trim(self) -> None:
        self.engine.trim()

    def _probe(self, sampling: Sampling | None = None) -> None:
        self.engine.add(Request([0], min(2, self.max_length - 1), sampling or Sampling()))
        while self.engine.busy:
            self.engine.step()


class _OnlyTokenZero:
    """A grammar to warm up with, and its own matcher."""

    def start(self) -> _OnlyTokenZero:
        return self

    @staticmethod
    def advance_all(matchers: Sequence[Any], tokens: Sequence[list[int]]) -> list[bytes]:
        return [b"\1"] * len(matchers)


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
