"""Running the best step that works, and moving to the next best when it fails."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from aoquant.engine import causal, graphs
from aoquant.engine.fused.model import why_not as why_not_fused
from aoquant.engine.fused.step import FusedStep
from aoquant.engine.prompts import Prompts
from aoquant.engine.sampler import NOT_FINITE, Sampler
from aoquant.engine.settings import Settings
from aoquant.engine.steps import PlainStep, StaticStep, Step

Result = TypeVar("Result")


class Engine:
    """One model's steps and samplers. A batch is `with running():`, one `start` and any number of `advance`."""

    def __init__(self, model: Any, max_length: int, compile: bool | None, *, fuse: bool = True) -> None:
        self.model, self.max_length, self._compile = model, max_length, compile
        self._fuse = fuse and not compile
        self._footprint: object = None
        self._plan()

    @property
    def step(self) -> Step:
        return self._steps[0]

    @contextmanager
    def running(self) -> Iterator[None]:
        # The buffers outlive the call, and one made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            self._plan()
            try:
                yield
            finally:
                self.step.finish()

    def start(self, prompts: Prompts, settings: Settings) -> Sampler:
        """Read the prompts, and pick each one's first token."""
        logits = self._prefill(prompts)
        if len(logits) not in self._samplers:
            self._samplers[len(logits)] = Sampler(len(logits), logits.shape[1], self.max_length, logits.device)
        sampler = self._samplers[len(logits)]
        sampler.start(prompts, settings)
        sampler.draw()
        sampler.pick(logits)
        sampler.length += 1
        return sampler

    def advance(self, sampler: Sampler) -> None:
        """Queue one more token for each row."""
        sampler.draw()
        if not self._worked(self.step.advance, sampler):
            sampler.pick(self._prefill(sampler.so_far()))
        sampler.length += 1

    def _prefill(self, prompts: Prompts) -> Tensor:
        while not (found := self._worked(self.step.prefill, prompts)):
            pass
        return found[0]

    def _worked(self, method: Callable[[Any], Result], argument: Any) -> list[Result]:
        """The result in a list, or an empty list after the step that failed was dropped for the next."""
        try:
            return [method(argument)]
        except torch.OutOfMemoryError as error:
            # This batch is at fault, and later ones should not lose the step for it.
            error.add_note(f"Pass fewer or shorter prompts, or lower max_length from {self.max_length}.")
            raise
        except Exception as error:
            if len(self._steps) == 1:
                raise
            cause = str(error).strip().partition("\n")[0][:300]
            failure = f"the {self.step.path} step failed ({type(error).__name__}: {cause})"
        del self._steps[0]
        self._failures.append(failure)
        self.reason = "; ".join(self._failures)
        warnings.warn(f"{failure}, so decoding goes on with the {self.step.path} step.", stacklevel=2)
        return []

    def _plan(self) -> None:
        """List the steps, best first. A graph holds addresses, so this starts afresh once the model has changed."""
        model = self.model
        capture = graphs.can_capture(model.device)
        compile = capture if self._compile is None else self._compile
        obstacle = causal.why_not_static(model) if compile or capture else None
        fuse = self._fuse and capture and not obstacle
        unfused = why_not_fused(model) if fuse else None
        footprint = obstacle, unfused, model.device, _addresses(model) if compile or capture else None
        if footprint == self._footprint:
            return
        self._footprint = footprint
        self._samplers: dict[int, Sampler] = {}
        self._failures: list[str] = []
        ways = [] if obstacle else [way for way in dict.fromkeys([(compile, capture), (False, capture)]) if any(way)]
        self._steps: list[Step] = [StaticStep(model, self.max_length, compile=a, capture=b) for a, b in ways]
        self._steps.append(PlainStep(model))
        compiling = "asked for" if self._compile else "not asked for" if not compile else "the default there"
        self.reason = obstacle or f"the model is on {model.device}, and compiling is {compiling}"
        if unfused:
            self.reason = f"the fused step cannot run ({unfused}); {self.reason}"
        elif fuse:
            self._steps.insert(0, FusedStep(model, self.max_length))
            self.reason = f"the model is a {model.config.model_type} on {model.device}"


def check_finite(tokens: Tensor) -> None:
    """Raise if any of these tokens came from broken logits. It waits for the device."""
    if (tokens == NOT_FINITE).any():
        raise RuntimeError(
            "the model gave NaN or infinite logits. If it is in float16, which overflows easily, load it in bfloat16."
        )


def _addresses(model: torch.nn.Module) -> list[object]:
    found: list[object] = [(id(module), type(module)) for module in model.modules()]
    pending: list[Any] = list(itertools.chain(model.parameters(), model.buffers()))
    while pending:
        tensor = pending.pop()
        if hasattr(tensor, "__tensor_flatten__"):
            names, layout = tensor.__tensor_flatten__()
            found.append(str(layout))
            pending.extend(getattr(tensor, name) for name in names)
        else:
            found.append((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
    return found
