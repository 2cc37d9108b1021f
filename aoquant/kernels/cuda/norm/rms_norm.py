"""The residual stream, and the kernel that adds to it and applies an RMSNorm."""

from __future__ import annotations

from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.runtime import Constant, Gpu, Launch, Launcher, Source, Struct, bind, on_half_sm

# What add_rms_norm.cuh reads beside the residual's base, in any kernel that begins with it.
PENDING = Struct(
    "Pending",
    terms=("const uint4*", 2),
    row_weights="const float*",
    norm_weights=("const uint4*", 4),  # of the two terms, of their sum, and of the new residual
    scalar="const void*",
    new_residual="uint4*",
)
FIELDS: dict[str, Any] = {
    "residual": "const u16*",
    "residual_stride": "i64",
    "pending": (PENDING, 1),
    "y": "uint4*",
    "num_tokens": "i64",
}
RMS_NORM = Source(__file__, "rms_norm", Struct(**FIELDS, other_weights=("const uint4*", 2), other_ys=("uint4*", 2)))


class Norm(NamedTuple):
    """An RMSNorm."""

    weight: Tensor | None
    eps: float
    plus_one: bool = False  # it multiplies by 1 + weight, in float32


class Term(NamedTuple):
    """`norm(values)` or `values * row_weights`, to be added to the residual stream."""

    values: Tensor  # [tokens, hidden_size], or [tokens, parts, hidden_size] for the sum of the parts
    row_weights: Tensor | None = None  # float32, one a token; only the first term may have them
    norm: Norm | None = None


class Residual(NamedTuple):
    """The residual stream: `(base + scale * norm(the sum of up to two pending terms)) * scalar`.

    No kernel has added the terms yet. Without any, it is `base`. All tensors are contiguous, but the base of one
    that is only to be normalized may be a range of columns.
    """

    base: Tensor
    pending: tuple[Term, ...] = ()
    norm: Norm | None = None
    scale: float = 1.0
    scalar: Tensor | None = None  # one value, in the stream's dtype or float32

    @property
    def takes_sums(self) -> bool:
        """Whether a matmul may add a term to `base` itself, since only `scale` stands between them."""
        return self.norm is None and self.scalar is None

    def plus(self, values: Tensor, row_weights: Tensor | None = None, norm: Norm | None = None) -> Residual:
        term = Term(values, row_weights, norm)
        return self._replace(pending=(*self.pending, term) if row_weights is None else (term, *self.pending))

    def pack(self, norm: Norm | None) -> tuple[Residual, bytes]:
        """The residual as a kernel will leave it, and that kernel's `PENDING`."""
        total = self.base.new_empty(self.base.shape) if self.pending else self.base
        return Residual(total), PENDING.pack(
            terms=[*(term.values for term in self.pending), None, None],
            row_weights=self.pending[0].row_weights if self.pending else None,
            norm_weights=[each and each.weight for each in _norms(self, norm)],
            scalar=self.scalar,
            new_residual=total,
        )


def _norms(residual: Residual, last: Norm | None) -> list[Norm | None]:
    first, second, *_ = *(term.norm for term in residual.pending), None, None
    return [first, second, residual.norm, last]


class NormKind(Enum):
    NO_NORM = 0
    WEIGHTLESS = 1
    TIMES_WEIGHT = 2
    TIMES_ONE_PLUS_WEIGHT = 3

    @staticmethod
    def of(norm: Norm | None) -> tuple[NormKind, float]:
        """With its eps."""
        if norm is None:
            return NormKind.NO_NORM, 0.0
        weighted = NormKind.TIMES_ONE_PLUS_WEIGHT if norm.plus_one else NormKind.TIMES_WEIGHT
        return NormKind.WEIGHTLESS if norm.weight is None else weighted, float(norm.eps)


def value_bytes(values: Tensor | None) -> int:
    """How `value_at` in add_rms_norm.cuh is to read a small tensor, which has the stream's dtype or float32."""
    return 0 if values is None else values.itemsize


class NormForm(NamedTuple):
    """All that a kernel must know of a `Residual` and the norm after it, apart from their values."""

    hidden_size: int = 8
    norms: tuple[tuple[NormKind, float], ...] = (NormKind.of(None),) * 4  # in the order of `PENDING`'s weights
    parts: tuple[int, ...] = ()  # of each pending term
    weighted: bool = False
    scale: float = 1.0
    scalar_bytes: int = 0

    @staticmethod
    def of(residual: Residual, norm: Norm | None) -> NormForm:
        base, pending = residual.base, residual.pending
        assert len(pending) <= 2 and all(term.row_weights is None for term in pending[1:])
        norms = tuple(map(NormKind.of, _norms(residual, norm)))
        parts = tuple(term.values.shape[1] if term.values.ndim == 3 else 1 for term in pending)
        weighted = any(term.row_weights is not None for term in pending)
        return NormForm(base.shape[1], norms, parts, weighted, float(residual.scale), value_bytes(residual.scalar))

    @property
    def config(self) -> dict[str, Constant]:
        config: dict[str, Constant] = {"HIDDEN_SIZE": self.hidden_size, "FIRST_WEIGHTED": self.weighted}
        for prefix, (kind, eps) in zip(("FIRST_", "SECOND_", "SUM_", ""), self.norms, strict=True):
            config |= {f"{prefix}NORM": kind, f"{prefix}EPS": eps}
        config |= dict(zip(("FIRST_PARTS", "SECOND_PARTS"), (*self.parts, 0, 0), strict=False))
        return config | {"SUM_SCALE": self.scale, "SCALAR_BYTES": self.scalar_bytes}


class NormProblem(NamedTuple):
    device: int
    bf16: bool
    num_tokens: int
    form: NormForm

    @staticmethod
    def of(residual: Residual, norm: Norm | None) -> NormProblem:
        x = residual.base
        return NormProblem(x.get_device(), x.dtype == torch.bfloat16, len(x), NormForm.of(residual, norm))

    def launch(self, gpu: Gpu, source: Source, blocks_per_token: int, **config: Constant) -> Launch:
        """The launch of a kernel that begins with add_rms_norm.cuh."""
        # Many tokens are bound by memory, so no thread should hold registers for vectors that it does not have.
        pieces = -(-self.form.hidden_size // 256)
        warps = -(-pieces // -(-pieces // 16)) if self.num_tokens > gpu.num_sms and pieces > 8 else 8
        program = source.program(gpu, self.bf16, **config, **self.form.config, NUM_WARPS=warps)
        launch = Launch(program, (self.num_tokens * blocks_per_token, 1), 32 * warps, {"num_tokens": self.num_tokens})
        return on_half_sm(gpu, launch) if gpu.prefers_half_sm(self.form.hidden_size, self.num_tokens) else launch


def add_rms_norm(residual: Residual, norm: Norm | None) -> tuple[Residual, Tensor]:
    """The residual with its pending terms added, and its RMSNorm or, without one, its values."""
    if norm is None and not residual.pending:
        return residual, residual.base
    return add_rms_norms(residual, norm)[:2]


def add_rms_norms(
    residual: Residual, norm: Norm | None, *others: Norm | None
) -> tuple[Residual, Tensor, list[Tensor | None]]:
    """`add_rms_norm`, and beside that norm up to two others of the same residual."""
    assert norm or not any(others)
    base, (total, pending), both = residual.base, residual.pack(norm), (*others, None, None)[:2]
    if base.stride(0) % 8 or base.stride(1) != 1 or base.data_ptr() % 16:
        base = base.clone(memory_format=torch.contiguous_format)
    y, *ys = (base.new_empty(base.shape) if each else None for each in (norm, *both))
    _launcher(NormProblem.of(residual, norm), *map(NormKind.of, both))(
        residual=base,
        residual_stride=base.stride(0),
        pending=pending,
        y=y,
        other_weights=[each and each.weight for each in both],
        other_ys=ys,
    )
    return total, total.base if y is None else y, ys[: len(others)]


def launch(gpu: Gpu, problem: NormProblem, one: tuple[NormKind, float], two: tuple[NormKind, float]) -> Launch:
    return problem.launch(gpu, RMS_NORM, 1, ONE_NORM=one[0], ONE_EPS=one[1], TWO_NORM=two[0], TWO_EPS=two[1])


@lru_cache(1024)
def _launcher(problem: NormProblem, *others: tuple[NormKind, float]) -> Launcher:
    return bind(launch(Gpu.of(problem.device), problem, *others), problem.device)
