"""The launches between a block's products: adding to the residual stream, its norm, routing, and the gate."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.marlin import programs
from aoquant.kernels.marlin.launch import Gpu, Launch, Launcher
from aoquant.kernels.marlin.multiply import address_of

ROUTED_ROWS = 256  # each row reads the whole router, so more rows are better served by a matmul


class Stream(NamedTuple):
    """The residual stream: `base` plus up to two terms that no launch has added yet, all contiguous `[rows, width]`."""

    base: Tensor
    terms: tuple[Tensor, ...] = ()
    shares: Tensor | None = None  # float32 `[rows]`, which multiply the first term

    def plus(self, term: Tensor, shares: Tensor | None = None) -> Stream:
        if shares is None:
            return self._replace(terms=(*self.terms, term))
        assert self.shares is None
        return Stream(self.base, (term, *self.terms), shares)


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class Router(NamedTuple):
    """A softmax over the experts and its largest values, with the sigmoid gate of a shared expert if there is one."""

    weight: Tensor
    top_k: int
    normalize: bool
    gate: Tensor | None
    cuts: int = 0  # list the shared expert among the choices, as this many experts after the last


class Routed(NamedTuple):
    ids: Tensor
    shares: Tensor
    gate_shares: Tensor | None


def norm_launch(
    gpu: Gpu,
    bf16: bool,
    shape: tuple[int, ...],
    epsilon: float,
    terms: int,
    weighted: bool,
    routing: tuple[int, int, bool, bool, int] = (0, 0, False, False, 0),
) -> Launch:
    """`routing` is the number of experts, then the fields of a `Router`, with only whether there is a gate."""
    (rows, width), (experts, top_k, normalize, shared, cuts) = shape, routing
    own = 0 if not experts else 8 if width <= 4096 else 2
    code = programs.program(
        "norm",
        gpu,
        bf16,
        WIDTH=width,
        EPSILON=programs.literal(epsilon),
        TERMS=terms,
        WEIGHTED=weighted,
        EXPERTS=experts,
        TOP_K=top_k,
        NORMALIZE=normalize,
        SHARED=shared,
        CUTS=cuts,
        OWN=own,
    )
    launch = Launch(code, (rows * (-(-(experts + shared) // own) if experts else 1), 1), 256)
    return programs.half(gpu, launch) if programs.overlaps(gpu, width, rows) else launch


def gate_launch(gpu: Gpu, bf16: bool, shape: tuple[int, ...]) -> Launch:
    return Launch(programs.program("gate", gpu, bf16), (shape[0], -(-shape[1] // 2048)), 256)


class StreamKernels:
    """For one device and dtype. Its launches must not run on two CUDA streams at once."""

    def __init__(self, gpu: Gpu, like: Tensor) -> None:
        bf16, device = like.dtype == torch.bfloat16, like.get_device()
        self._norm = lru_cache(256)(lambda *key: Launcher(norm_launch(gpu, bf16, *key), device))
        self._gate = lru_cache(256)(lambda shape: Launcher(gate_launch(gpu, bf16, shape), device))
        self._finished = torch.zeros(ROUTED_ROWS, dtype=torch.int32, device=like.device)

    def norm(self, stream: Stream, norm: Norm) -> tuple[Stream, Tensor]:
        """The stream with its terms added, and its norm."""
        return self._launch(stream, norm, (), ())

    def route(self, stream: Stream, norm: Norm, router: Router) -> tuple[Stream, Tensor, Routed]:
        """The same, and where each of up to `ROUTED_ROWS` rows goes."""
        x, experts, shared = stream.base, len(router.weight), router.gate is not None
        logits = x.new_empty(len(x), experts + shared, dtype=torch.float32)
        routed = Routed(
            x.new_empty(len(x), router.top_k + router.cuts, dtype=torch.int64),
            logits.new_empty(len(x), router.top_k + router.cuts),
            logits.new_empty(len(x)) if shared else None,
        )
        routing = experts, router.top_k, router.normalize, shared, router.cuts
        tensors = router.weight, router.gate, logits, self._finished, *routed
        return *self._launch(stream, norm, (routing,), tensors), routed

    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        """`silu(gate) * up`, which may be column ranges of one matrix."""
        if (gate.shape[1] | gate.stride(0) | up.stride(0)) % 8:
            return torch.nn.functional.silu(gate) * up
        y = gate.new_empty(gate.shape)
        strides = gate.stride(0), up.stride(0)
        self._gate(gate.shape).with_words(gate.data_ptr(), up.data_ptr(), *strides, y.data_ptr(), gate.shape[1] // 8)
        return y

    def _launch(
        self, stream: Stream, norm: Norm, routing: tuple[object, ...], more: tuple[Tensor | None, ...]
    ) -> tuple[Stream, Tensor]:
        x, terms, shares = stream
        total, y = torch.empty_like(x) if terms else x, torch.empty_like(x)
        tensors = x, *terms, *[None] * (2 - len(terms)), shares, norm.weight, total, y, *more
        self._norm(x.shape, norm.epsilon, len(terms), shares is not None, *routing).with_words(
            len(x), *map(address_of, tensors)
        )
        return Stream(total), y
