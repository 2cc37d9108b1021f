"""The launch of gemv.cu: its config, grid and shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from aoquant.kernels.cuda.gemm import tables
from aoquant.kernels.cuda.gemm.packing import TILE_K, Element
from aoquant.kernels.cuda.gemm.problem import ARGS, Problem
from aoquant.kernels.cuda.norm.rms_norm import NormForm
from aoquant.kernels.cuda.router import RouterForm
from aoquant.kernels.cuda.runtime import Launch, Source, Struct, on_half_sm

GEMV = Source(__file__, "gemv", ARGS)
_SIZES = "m", "n", "k", "n_tiles", "k_tiles", "num_experts", "top_k", "num_blocks"


def _without_sizes() -> Struct:
    """`ARGS` with constants of `Config` in place of its sizes, under the same names."""
    args = Struct(**{name: kind for name, kind in ARGS.fields.items() if name not in _SIZES})
    constants = "".join(f"  static constexpr int {name} = Config::SIZE_{name.upper()};\n" for name in _SIZES)
    args.declaration = args.declaration.replace("struct Args {\n", "struct Args {\n" + constants)
    return args


SPECIALIZED_GEMV = Source(__file__, "gemv", _without_sizes())


@dataclass(frozen=True)
class Gemv:
    """A tiling of the GEMV."""

    num_warps: int
    team_warps: int  # warps that take turns along one run of records
    num_stages: int
    num_blocks: int
    blocks_per_sm: int = 2


def batch_size(problem: Problem) -> int:
    """How many GEMVs one launch runs: with experts, one a slot or, if those are summed, one a token."""
    return problem.m // (problem.sum_top_k or 1) if problem.num_experts else 1


def _has_integer_x(problem: Problem) -> bool:
    one_row = bool(problem.num_experts) or problem.m == 1
    return one_row and problem.layout.element is Element.INT4 and problem.layout.group_size == TILE_K


def block_logits(problem: Problem, tiling: Gemv) -> int:
    """How many of the router's rows each block takes."""
    return -(-problem.router.num_logits // tiling.num_blocks) if problem.router else 1


def held_steps(problem: Problem, tiling: Gemv) -> int:
    """How many k-steps of x, of 16 values each, a thread holds in registers for an RMSNorm."""
    return max(1, -(-problem.m * problem.layout.k_tiles // (4 * tiling.num_warps))) if problem.norm else 1


def _scratch_bytes(problem: Problem, tiling: Gemv) -> int:
    """For a `Scratch`, or for a norm's squares."""
    dots = (4 + block_logits(problem, tiling)) * 4 * tiling.num_warps + 16
    return max(dots, 16 * tiling.num_warps * held_steps(problem, tiling)) if problem.norm else 0


def smem_bytes(problem: Problem, tiling: Gemv) -> int:
    """The warps' pipelines, x, the prologue's scratch and the partial sums, as gemv.cu lays them out."""
    layout, inputs, rows = problem.layout, problem.sum_top_k or 1, 1 if problem.num_experts else problem.m
    segments = -(-problem.out_tiles // (tiling.num_blocks // batch_size(problem))) * (2 if problem.gated else inputs)
    pipelines = tiling.num_warps * tiling.num_stages * layout.record_bytes
    pipelines += tables.smem_bytes(layout, problem.gpu, 1)
    x = rows * inputs * ((400 if _has_integer_x(problem) else 256) * layout.k_tiles + 64)
    partials = (segments * tiling.team_warps + tiling.num_warps) * rows * 64 + segments * 16
    return pipelines + x + _scratch_bytes(problem, tiling) + partials


def launch(problem: Problem, tiling: Gemv) -> Launch:
    layout, rows = problem.layout, 1 if problem.num_experts else problem.m
    num_blocks = max(tiling.num_blocks, problem.gpu.num_sms if tiling.blocks_per_sm == 2 else 0)
    sizes, constants = problem.sizes | {"m": rows * batch_size(problem), "num_blocks": num_blocks}, {}
    if problem.specialized and problem.gpu.hopper:  # elsewhere, without PDL, launches cost far more than this saves
        sizes, constants = {}, {f"SIZE_{name.upper()}": size for name, size in sizes.items()}
    program = (SPECIALIZED_GEMV if constants else GEMV).program(
        problem.gpu,
        problem.bf16,
        **problem.config,
        **constants,
        CONSTANT_BIAS=problem.specialized,
        NUM_WARPS=tiling.num_warps,
        TEAM_WARPS=tiling.team_warps,
        NUM_STAGES=tiling.num_stages,
        BLOCKS_PER_SM=tiling.blocks_per_sm,
        SHARED_STEPS=tables.shared_steps(layout, problem.gpu, 1),
        INTEGER_X=_has_integer_x(problem),
        MAX_M=1 if rows == 1 else 8,
        ACT_ORDER=layout.spec.reordered,
        SUM_TOP_K=problem.sum_top_k,
        **(problem.norm or NormForm()).config,
        **(problem.router or RouterForm(shared_slots=problem.shared_slots)).config,
        ROUTES=problem.router is not None,
        BLOCK_LOGITS=block_logits(problem, tiling),
        HELD_STEPS=1 if problem.router else held_steps(problem, tiling),
        SCRATCH_BYTES=_scratch_bytes(problem, tiling),
        WEIGHTED=problem.weighted,
        RESIDUAL=problem.residual,
    )
    whole = Launch(program, (num_blocks, 1), 32 * tiling.num_warps, sizes, smem_bytes(problem, tiling))
    return tables.without_table(on_half_sm(problem.gpu, whole, problem.widens) if tiling.blocks_per_sm == 2 else whole)
