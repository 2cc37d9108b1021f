"""The driver: one call's batch of prompts through an engine, for `Decoder` and `model.generate` alike.

It has two loops. In `sample` the engine chooses the tokens on the device, and each row ends on its own. In `lockstep`
the host chooses each column with transformers' processors and criteria, just as transformers' own loop does.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from aoquant.engine.engine import Engine, not_finite, raise_if_failed
from aoquant.engine.request import NOT_FINITE, Media, Request
from aoquant.engine.settings import Settings
from aoquant.engine.speculation.speculator import Outcome

_UNLIMITED = 2**62


class Streamer(Protocol):
    def put(self, tokens: Tensor, /) -> None: ...

    def end(self) -> None: ...


@dataclass(frozen=True)
class HostRules:
    """What the host does with each step's logits, and what it keeps of them."""

    processors: Any  # a LogitsProcessorList
    criteria: StoppingCriteriaList
    do_sample: bool
    keep_scores: bool
    keep_logits: bool
    generator: torch.Generator | None = None
    max_new_tokens: int = _UNLIMITED  # whatever the criteria say


class Driver:
    """It must be made before `engine.running()`, in which its loops run.

    Args:
        ids: `[batch, length]` prompts on the CPU, padded on the left.
        starts: How much padding each row has.
        pad: What follows a row's end.
        streamer: It is given each new column, and neither the prompts nor the end.
    """

    def __init__(self, ids: Tensor, starts: list[int], pad: int, streamer: Streamer | None) -> None:
        self.ids, self.starts, self._pad, self._streamer = ids, starts, pad, streamer
        self.media: list[Media | None] = [None] * len(ids)  # of each row, which the caller sets before a loop
        self.columns: list[Tensor] = []  # the new tokens so far, on the CPU
        self.mid_column = False  # after a failure: the caller's objects may have seen part of a column
        self._ended = torch.zeros(len(ids), dtype=torch.bool, device="cpu")
        self._scores: tuple[Tensor, ...] = ()
        self._logits: tuple[Tensor, ...] = ()
        # The engine leaves inference mode, but the caller's objects may hold tensors that can change only in it.
        self._callers_mode: Callable[[], AbstractContextManager[object]] = (
            torch.inference_mode if torch.is_inference_mode_enabled() else nullcontext
        )

    def prompts(self) -> Iterator[list[int]]:
        return (row[start:].tolist() for row, start in zip(self.ids, self.starts, strict=True))

    def after(self, prompts: Tensor) -> Tensor:
        """`prompts` followed by the new tokens."""
        return torch.cat([prompts, torch.stack(self.columns, 1).to(prompts.device)], 1) if self.columns else prompts

    def output(self, sequences: Tensor, **cache: Any) -> GenerateDecoderOnlyOutput:
        fields: dict[str, Any] = {
            "sequences": sequences,
            "scores": self._scores or None,
            "logits": self._logits or None,
        }
        return GenerateDecoderOnlyOutput(**fields, **cache)

    def sample(self, engine: Engine, wanted: Settings, outcome: Outcome | None = None) -> None:
        """Feed the engine a few rows more than it can run at once, until all have ended."""
        rows, requests = len(self.ids), self._requests(wanted)
        answers: list[Sequence[int]] = []  # of the rows that have been added; empty until a row ends
        live: dict[int, Request] = {}
        while live or len(answers) < rows:
            while len(answers) < rows and len(live) < 2 * engine.limits.max_num_seqs:
                request = live[len(answers)] = next(requests)
                engine.add(request)
                answers.append(())
            for request in engine.step():
                if request.finish_reason and live.pop(request.row, None):
                    raise_if_failed(request)
                    answers[request.row] = array("i", request.new_tokens)
                    if outcome:
                        outcome.count(request)
            if self._streamer is not None and live and len(answers) == rows:
                self._add_columns(answers, live, min(len(each.tokens) - each.prompt_length for each in live.values()))
        self._add_columns(answers, live, max(map(len, answers)))

    def lockstep(self, next_logits: Callable[[list[Tensor]], Tensor], rules: HostRules, device: torch.device) -> None:
        """Go on from the columns that there are. `next_logits` is given them all, and may reuse its result's memory."""
        ids, ended = self.after(self.ids).to(device), self._ended.to(device)
        pads_ended_rows = any(hasattr(criterion, "eos_token_id") for criterion in rules.criteria)
        while len(self.columns) < rules.max_new_tokens and not ended.all():
            raw = next_logits(self.columns)
            self.mid_column = True
            with self._callers_mode():
                tokens, broken = self._choose(ids, raw.to(device, torch.float32, copy=True), rules)
                tokens = tokens.masked_fill(ended, self._pad) if pads_ended_rows else tokens
                column = tokens.masked_fill(broken & ~ended, NOT_FINITE).cpu()
                if (column == NOT_FINITE).any() and (broken & ~ended).any():  # a pad token may be negative too
                    raise not_finite()
                ids = torch.cat([ids, tokens[:, None]], 1)
                ended = self._ended = ended | rules.criteria(ids, self._scores or None)
                self._add_column(column)

    def _choose(self, ids: Tensor, logits: Tensor, rules: HostRules) -> tuple[Tensor, Tensor]:
        """Each row's token, and whether it means nothing since NaN or infinite logits got past the processors."""
        finite = logits.amax(1).isfinite()
        scores = rules.processors(ids, logits)
        broken = ~(finite | scores.amax(1).isfinite())
        self._scores += (scores,) * rules.keep_scores
        self._logits += (logits,) * rules.keep_logits
        if not rules.do_sample:
            return scores.argmax(1), broken
        # On a GPU a NaN here would not raise, but end the process's use of CUDA.
        probabilities = scores.masked_fill(broken[:, None], 0).softmax(1)
        return torch.multinomial(probabilities, 1, generator=rules.generator).squeeze(1), broken

    def _requests(self, wanted: Settings) -> Iterator[Request]:
        sampling, seeds = wanted.sampling, None
        if sampling.temperature:
            generator = None if sampling.seed is None else torch.Generator("cpu").manual_seed(sampling.seed)
            seeds = torch.randint(2**63 - 1, (len(self.ids),), generator=generator, device="cpu").tolist()
        for row, prompt in enumerate(self.prompts()):
            own = replace(sampling, seed=seeds[row]) if seeds else sampling
            ends = wanted.eos_token_ids
            yield Request(prompt, wanted.max_new_tokens, own, ends, wanted.min_new_tokens, row, self.media[row])

    def _add_columns(self, answers: list[Sequence[int]], live: dict[int, Request], count: int) -> None:
        """Bring the columns up to `count`, which every live row has reached."""
        if (done := len(self.columns)) >= count:
            return
        block, ended = array("q"), []
        for row, answer in enumerate(answers):
            if request := live.get(row):
                tokens: Sequence[int] = request.tokens[request.prompt_length + done : request.prompt_length + count]
            else:
                tokens = answer[done:count]
            block.fromlist([*tokens, *[self._pad] * (count - done - len(tokens))])
            ended.append(0 < len(answer) <= count)
        self._ended = torch.tensor(ended, device="cpu")
        with self._callers_mode():
            for column in torch.frombuffer(block, dtype=torch.long).view(len(answers), -1).T.clone().unbind():
                self._add_column(column)

    def _add_column(self, column: Tensor) -> None:
        self.columns.append(column)
        if self._streamer is not None:
            self.mid_column = True
            self._streamer.put(column.clone(memory_format=torch.contiguous_format))
        self.mid_column = False


class EngineLogits:
    """The `next_logits` of `Driver.lockstep`, from an engine. A pad token outside `vocabulary` is read as 0."""

    def __init__(self, engine: Engine, driver: Driver, vocabulary: int) -> None:
        self._engine, self._vocabulary = engine, vocabulary
        rows = enumerate(zip(driver.prompts(), driver.media, strict=True))
        self.requests = [Request(prompt, _UNLIMITED, None, row=row, media=media) for row, (prompt, media) in rows]
        for request in self.requests:
            engine.add(request)

    def __call__(self, columns: list[Tensor]) -> Tensor:
        if columns:
            for request, token in zip(self.requests, columns[-1].tolist(), strict=True):
                request.tokens.append(token if 0 <= token < self._vocabulary else 0)
        return self._engine.next_logits(self.requests)
