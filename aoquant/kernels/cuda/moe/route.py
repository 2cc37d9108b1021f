"""Top-k routing, fused with the residual add and the RMSNorm before it."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.norm import rms_norm
from aoquant.kernels.cuda.norm.rms_norm import Norm, NormProblem, Residual
from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Source, Struct, bind

MAX_ROUTED_TOKENS = 256  # each token reads the whole router, so more are better served by a matmul
_ARGS = Struct(
    **rms_norm.ARGS.fields,
    router="const uint4*",
    shared_gate="const uint4*",
    logits="float*",  # a workspace: the experts' logits and the shared gate's, for each token
    counters="u32*",  # of each token's finished blocks; zero between launches
    topk_ids="i64*",
    topk_weights="float*",
    shared_weights="float*",
)
MOE_ROUTE = Source(__file__, "moe_route", _ARGS)


class Router(NamedTuple):
    """The top-k of a softmax over the experts, with the sigmoid gate of a shared expert if there is one."""

    weight: Tensor
    top_k: int
    renormalize: bool
    shared_gate: Tensor | None
    shared_slots: int = 0  # list the shared expert among the choices, as this many experts after the last


class Routed(NamedTuple):
    topk_ids: Tensor
    topk_weights: Tensor
    shared_weights: Tensor | None


class MoeRoute:
    """The routing kernel with its counters. One instance must not run on two CUDA streams at once."""

    def __init__(self, device: torch.device) -> None:
        self._counters = torch.zeros(MAX_ROUTED_TOKENS, dtype=torch.int32, device=device)

    def __call__(self, residual: Residual, norm: Norm, router: Router) -> tuple[Residual, Tensor, Routed]:
        """What `add_rms_norm` gives, and where each of up to `MAX_ROUTED_TOKENS` tokens goes."""
        x, num_experts, has_gate = residual.base, len(router.weight), router.shared_gate is not None
        logits = x.new_empty(len(x), num_experts + has_gate, dtype=torch.float32)
        shape = len(x), router.top_k + router.shared_slots
        shared_weights = logits.new_empty(len(x)) if has_gate else None
        routed = Routed(x.new_empty(shape, dtype=torch.int64), logits.new_empty(shape), shared_weights)
        settings = num_experts, router.top_k, router.renormalize, has_gate, router.shared_slots
        launcher = _launcher(NormProblem.of(residual, norm), *settings)
        more = {"router": router.weight, "shared_gate": router.shared_gate, "counters": self._counters}
        return *rms_norm.run_norm(launcher, residual, norm, **more, logits=logits, **routed._asdict()), routed


def launch(
    gpu: Gpu, problem: NormProblem, num_experts: int, top_k: int, renormalize: bool, has_gate: bool, shared_slots: int
) -> Launch:
    block_logits = 8 if problem.hidden_size <= 4096 else 2
    config = {"NUM_EXPERTS": num_experts, "TOP_K": top_k, "RENORMALIZE": renormalize, "BLOCK_LOGITS": block_logits}
    blocks = -(-(num_experts + has_gate) // block_logits)
    return problem.launch(gpu, MOE_ROUTE, blocks, **config, SHARED_GATE=has_gate, SHARED_SLOTS=shared_slots)


@lru_cache(1024)
def _launcher(problem: NormProblem, *settings: Any) -> Launcher:
    return bind(launch(Gpu.of(problem.device), problem, *settings), problem.device)
