"""The residual stream, and the kernel that adds to it and applies an RMSNorm."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Source, Struct, bind, on_half_sm

_RESIDUAL = Struct(residual="const uint4*", pending=("const uint4*", 2), pending_weights="const float*")
ARGS = Struct(**_RESIDUAL.fields, weight="const uint4*", new_residual="uint4*", y="uint4*", num_tokens="i64")
RMS_NORM = Source(__file__, "rms_norm", ARGS)


class Residual(NamedTuple):
    """The residual stream: `base` plus up to two terms that no kernel has added yet. All are contiguous matrices."""

    base: Tensor
    pending: tuple[Tensor, ...] = ()
    pending_weights: Tensor | None = None  # float32, one a token, which multiply the first term

    def plus(self, term: Tensor, weights: Tensor | None = None) -> Residual:
        if weights is None:
            return self._replace(pending=(*self.pending, term))
        assert self.pending_weights is None
        return Residual(self.base, (term, *self.pending), weights)


class Norm(NamedTuple):
    """An RMSNorm."""

    weight: Tensor | None
    eps: float
    plus_one: bool = False  # it multiplies by 1 + weight, in float32


class NormProblem(NamedTuple):
    device: int
    bf16: bool
    num_tokens: int
    hidden_size: int
    eps: float
    num_pending: int
    weighted: bool

    @staticmethod
    def of(residual: Residual, norm: Norm) -> NormProblem:
        x, pending, weights = residual
        bf16, (num_tokens, hidden_size) = x.dtype == torch.bfloat16, x.shape
        return NormProblem(x.get_device(), bf16, num_tokens, hidden_size, norm.eps, len(pending), weights is not None)

    def launch(self, gpu: Gpu, source: Source = RMS_NORM, blocks_per_token: int = 1, **config: int) -> Launch:
        """The launch of a kernel that begins with add_rms_norm.cuh."""
        config |= {"HIDDEN_SIZE": self.hidden_size, "NUM_PENDING": self.num_pending, "WEIGHTED": self.weighted}
        program = source.program(gpu, self.bf16, **config, EPS=float(self.eps))
        launch = Launch(program, (self.num_tokens * blocks_per_token, 1), 256, {"num_tokens": self.num_tokens})
        return on_half_sm(gpu, launch) if gpu.prefers_half_sm(self.hidden_size, self.num_tokens) else launch


def add_rms_norm(residual: Residual, norm: Norm) -> tuple[Residual, Tensor]:
    """The residual with its pending terms added, and its RMSNorm."""
    return run_norm(_launcher(NormProblem.of(residual, norm)), residual, norm)


def run_norm(launcher: Launcher, residual: Residual, norm: Norm, **more: Tensor | None) -> tuple[Residual, Tensor]:
    x, pending, weights = residual
    total, y, terms = torch.empty_like(x) if pending else x, torch.empty_like(x), (*pending, None, None)
    launcher(residual=x, pending=terms, pending_weights=weights, weight=norm.weight, new_residual=total, y=y, **more)
    return Residual(total), y


@lru_cache(1024)
def _launcher(problem: NormProblem) -> Launcher:
    return bind(problem.launch(Gpu.of(problem.device)), problem.device)
