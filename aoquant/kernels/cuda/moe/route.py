"""Top-k routing, with the residual add and the RMSNorm before it: one kernel for a few tokens, and three for more."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from aoquant.kernels.cuda.norm import rms_norm
from aoquant.kernels.cuda.norm.rms_norm import Norm, NormForm, NormProblem, Residual, add_rms_norms
from aoquant.kernels.cuda.router import ROUTING, Routed, Router, RouterForm
from aoquant.kernels.cuda.runtime import Gpu, Launch, Launcher, Source, Struct, bind

# In the one kernel each token reads the whole router. Past this many bytes in all, or tokens, a matmul is faster.
_MAX_ROUTER_READS, MAX_FUSED_TOKENS = 20 << 20, 128
_ROUTE_ARGS = Struct(
    **rms_norm.FIELDS,
    routing=(ROUTING, 1),
    products="float*",  # a workspace: the experts' and the shared gate's, for each token
    counters="u32*",  # of each token's finished blocks; zero between launches
)
_TOPK_ARGS = Struct(
    "Args", (rms_norm.PENDING,), routing=(ROUTING, 1), x="const uint4*", products="const float*", num_tokens="i64"
)
MOE_ROUTE, MOE_TOPK = Source(__file__, "moe_route", _ROUTE_ARGS), Source(__file__, "moe_topk", _TOPK_ARGS)


class MoeRoute:
    """The routing kernels with their workspace. One instance must not run on two CUDA streams at once."""

    def __init__(self, device: torch.device) -> None:
        self._counters = torch.zeros(MAX_FUSED_TOKENS, dtype=torch.int32, device=device)
        self._boards = torch.zeros(4, 2048, dtype=torch.int64, device=device)
        self._board_shapes: list[tuple[int, int]] = []

    def board(self, num_blocks: int, block_logits: int) -> Tensor | None:
        """Where the blocks of a GEMV that routes for itself meet, one for each shape; None if there is no room."""
        shapes, shape = self._board_shapes, (num_blocks, block_logits)
        if shape not in shapes:
            if len(shapes) == len(self._boards) or num_blocks * block_logits > self._boards.shape[1]:
                return None
            shapes.append(shape)
        return self._boards[shapes.index(shape)]

    @staticmethod
    def is_one_kernel(x: Tensor, router: Router) -> bool:
        tokens = x.shape[0]
        few = tokens <= MAX_FUSED_TOKENS and router.kernels_multiply(x.dtype)
        return few and tokens * router.weight.nbytes <= _MAX_ROUTER_READS and router.kernels_choose(x.dtype)

    def __call__(self, residual: Residual, norm: Norm, router: Router) -> tuple[Residual, Tensor, Routed]:
        """What `add_rms_norm` gives, and where each token goes. `shared_slots` needs `router.kernels_choose`."""
        base = residual.base
        if not self.is_one_kernel(base, router):
            residual, x, (for_router,) = add_rms_norms(residual, norm, router.norm)
            return residual, x, choose(x, x if for_router is None else for_router, router)
        (total, pending), (routed, routing), x = residual.pack(norm), router.pack(base), torch.empty_like(base)
        products = base.new_empty(len(base), router.form.num_logits, dtype=torch.float32)
        launcher = _launcher(NormProblem.of(residual, norm), router.form, True)
        inputs = {"residual": base, "residual_stride": base.stride(0), "pending": pending, "routing": routing}
        launcher(**inputs, y=x, products=products, counters=self._counters)
        return total, x, routed


def choose(x: Tensor, router_input: Tensor, router: Router) -> Routed:
    """The routing of tokens that have been normalized already. The shared expert's gate reads x."""
    products = router.products(router_input)
    if not router.kernels_choose(x.dtype):
        return router.choose_in_torch(x, products)
    (routed, routing), (tokens, hidden_size) = router.pack(x), x.shape
    problem = NormProblem(x.get_device(), x.dtype == torch.bfloat16, tokens, NormForm(hidden_size))
    _launcher(problem, router.form, False)(routing=routing, x=x, products=products)
    return routed


def route_launch(gpu: Gpu, problem: NormProblem, form: RouterForm) -> Launch:
    block_logits = (8 if problem.form.hidden_size <= 4096 else 2) // (1 + form.float32_weight)
    return problem.launch(gpu, MOE_ROUTE, -(-form.num_logits // block_logits), **form.config, BLOCK_LOGITS=block_logits)


def topk_launch(gpu: Gpu, problem: NormProblem, form: RouterForm) -> Launch:
    program = MOE_TOPK.program(gpu, problem.bf16, **form.config, **problem.form.config, NUM_WARPS=4)
    return Launch(program, (-(-problem.num_tokens // 4), 1), 128, {"num_tokens": problem.num_tokens})


@lru_cache(1024)
def _launcher(problem: NormProblem, form: RouterForm, fused: bool) -> Launcher:
    return bind((route_launch if fused else topk_launch)(Gpu.of(problem.device), problem, form), problem.device)
