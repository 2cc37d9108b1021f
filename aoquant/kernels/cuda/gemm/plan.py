"""The choice of a kernel and its tiling: a pure function of the problem and the GPU, with no autotuning."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from aoquant.kernels.aten.scaled_mm import FIRST_CAPABILITY
from aoquant.kernels.cuda.gemm import cost_model, gemm, gemv
from aoquant.kernels.cuda.gemm.gemm import Gemm
from aoquant.kernels.cuda.gemm.gemv import Gemv
from aoquant.kernels.cuda.gemm.packing import TILE_N, Layout
from aoquant.kernels.cuda.gemm.problem import Problem


@dataclass(frozen=True)
class Cublas:
    """torch's own matmul: fp8 by fp8 on the codes as they lie, or else on a dequantized copy."""

    quantized: bool


Tiling = Gemv | Gemm | Cublas

WEIGHT_ONLY_MAX_M = 16  # up to here, for each matrix, quantizing x costs more than it saves
_LATENCY_BOUND = 10_000  # rows by records; up to here a matmul is all latency, and the GEMV has the least

# For each block_m, the (num_warps, warp_tiles, blocks_per_sm) that its accumulators leave registers for.
_WGMMA_BLOCKS = {
    32: [(8, 1, 2), (4, 1, 3)],
    64: [(8, 1, 2), (4, 1, 2), (8, 2, 1), (12, 1, 1), (8, 1, 1)],
    **{block_m: [(8, 1, 1), (8, 2, 1)] for block_m in (80, 96, 112)},
    **{block_m: [(8, 1, 1), (8, 2, 1), (12, 1, 1)] for block_m in (128, 144)},
    160: [(8, 1, 1), (8, 2, 1)],
    **{block_m: [(8, 1, 1)] for block_m in (176, 208)},
}
_MMA_BLOCKS = {block_m: [(8, 1, 1), (4, 2, 1), (4, 1, 1)] for block_m in (16, 32, 64)}
# On sm_90, for up to this many rows an expert on average, the (block_m, m_step).
_GROUPED_BLOCKS = {4: (8, 8), 7: (16, 8), 16: (32, 16), 40: (64, 32), 85: (96, 32), 145: (160, 80), math.inf: (144, 48)}


def quantizable(layout: Layout) -> bool:
    """Whether x can be quantized for this weight. The kernel that does it holds a row of at most 65,536 columns."""
    return layout.takes_quantized_input and layout.k_tiles <= 512


def choose(problem: Problem) -> Tiling:
    gpu, m, layout = problem.gpu, problem.m, problem.layout
    if problem.num_experts:
        return (m <= min(20, max(2, problem.num_experts // 2)) and _gemv(problem)) or _grouped(problem)
    small = m <= 8 and m * layout.n_tiles * layout.k_tiles <= _LATENCY_BOUND and not problem.prefers_half_sm
    if (m == 1 or small) and (tiling := _gemv(problem)):
        return tiling
    quantized = _quantizes(problem, m)
    if m <= (64 if gpu.hopper and problem.hidden_size >= 2048 else 16) and not quantized:
        return min(spread_tilings(problem), key=lambda tiling: cost_model.spread_gemm_us(problem, tiling))
    if m > 256:
        fills_gpu = m * problem.n >= 128**3 and problem.n % TILE_N == 0
        if quantized and layout.row_major and problem.bf16 and fills_gpu:
            return Cublas(quantized=True)
        if not quantized and not gpu.hopper:
            return Cublas(quantized=False)
    return best_gemm(problem, quantized)


def fuses(problem: Problem, tiling: Tiling) -> bool:
    """Whether this tiling has the prologue and the epilogue that a dense problem, or one that routes, asks for."""
    if isinstance(tiling, Gemv):
        return _gemv_normalizes(problem, tiling)
    if not isinstance(tiling, Gemm) or problem.norm or (problem.gated and tiling.warp_tiles != 2):
        return False
    return tiling.spread or not (
        problem.weighted or problem.residual or (problem.gated and not _gates(problem, tiling))
    )


def _gemv_normalizes(problem: Problem, tiling: Gemv) -> bool:
    """An RMSNorm needs all of x in registers: 32 values a thread or, with act-order, 16 and their places."""
    norm, router, reordered = problem.norm, problem.router, problem.layout.spec.reordered
    if norm is None:
        return True
    if not norm.parts and not router:
        return gemv.held_steps(problem, tiling) <= (1 if reordered else 2)
    vectors = -(-norm.hidden_size // (256 * tiling.num_warps))  # of a row, for each thread
    rows = 2 + len(norm.parts) + (gemv.block_logits(problem, tiling) * (1 + router.float32_weight) if router else 0)
    fits = vectors * rows <= (8 if tiling.blocks_per_sm == 2 else 16)
    return fits and problem.m == problem.top_k and not reordered and all(parts == 1 for parts in norm.parts)


def _gates(problem: Problem, tiling: Gemm) -> bool:
    """Whether a warp ends with the whole sums of a gate's tile and an up projection's."""
    return tiling.warp_tiles == 2 and (tiling.split_k == 1 or problem.gpu.hopper)


def best_gemm(problem: Problem, quantized: bool) -> Gemm:
    """For a gated problem, a tiling that cannot gate must also make up for the activation's own kernel."""
    plain, apart = replace(problem, gated=False), cost_model.activation_us(problem) if problem.gated else 0

    def time(tiling: Gemm) -> float:
        return cost_model.gemm_us(plain, tiling) + (0 if _gates(problem, tiling) else apart)

    return min(dense_tilings(plain, quantized), key=time)


def choose_pair(first: Problem, second: Problem, choose: Callable[[Problem], Tiling]) -> tuple[Tiling, Tiling]:
    """Tilings for the two matmuls of an MoE block, which share one sort by expert, and so must be of one kind."""
    tilings = choose(first), choose(second)
    return tilings if type(tilings[0]) is type(tilings[1]) else (_grouped(first), _grouped(second))


def _quantizes(problem: Problem, m: float) -> bool:
    layout, element = problem.layout, problem.layout.spec.scheme.element
    return m > WEIGHT_ONLY_MAX_M and quantizable(layout) and problem.gpu.capability >= FIRST_CAPABILITY[element]


def _gemv(problem: Problem) -> Gemv | None:
    """The tiling with the most stages that fit in shared memory beside x."""
    gpu, layout, batch_size = problem.gpu, problem.layout, gemv.batch_size(problem)
    if layout.spec.reordered and layout.k_tiles > 320:  # a column's place must fit in 16 bits
        return None
    half_sm = gpu.hopper if problem.num_experts else problem.prefers_half_sm
    blocks = max(batch_size, min(batch_size * problem.out_tiles, gpu.num_sms))
    # With few stages it is better that the warps take turns along one tile.
    pipelines = [(16, 3), (1, 3), (16, 2), (1, 2)]
    pipelines = pipelines if problem.sum_top_k or layout.spec.scheme.bits == 8 else [(1, 4), *pipelines]
    halves = [Gemv(16, team_warps, stages, max(blocks, gpu.num_sms), 2) for team_warps, stages in pipelines]
    tilings = halves * half_sm + [Gemv(16, 1, stages, blocks, 1) for stages in (6, 5, 4, 3)]
    return next((t for t in tilings if gemv.smem_bytes(problem, t) <= gpu.smem_per_block(t.blocks_per_sm)), None)


def spread_tilings(problem: Problem) -> Iterator[Gemm]:
    gpu, layout, blocks_per_sm = problem.gpu, problem.layout, 2 if problem.prefers_half_sm else 1
    block_m = 8 if problem.m <= 8 else -(-problem.m // 16) * 16
    mma = block_m <= gemm.MMA_MAX_M
    # On half an SM, two tiles a warp of 8-bit records would leave the pipeline too few stages.
    warp_tiles = (2,) if problem.gated else (1,) if blocks_per_sm == 2 and layout.spec.scheme.bits == 8 else (2, 1)
    splits = (1, 2) if gpu.hopper and layout.k_tiles > 1 else (1,)
    for warps, tiles, k_slices, split_k in itertools.product((8, 12, 16), warp_tiles, (1, 2, 4, 8), splits):
        tiling = Gemm(block_m, warps, tiles, split_k, blocks_per_sm, k_slices=k_slices, spread=True)
        has_registers = warps * tiles * block_m <= 1536 if blocks_per_sm == 1 else warps <= (12 if mma else 8)
        if not has_registers or warps % (k_slices if mma else 4 * k_slices) or gemm.num_stages(problem, tiling) < 2:
            continue
        # The split-K reduction overwrites the pipeline's memory, so a block that does one can have no second work tile.
        if k_slices * split_k == 1 or gemm.max_work_tiles(problem, tiling) * split_k <= gpu.num_sms:
            yield tiling


def _grouped(problem: Problem) -> Gemm:
    """A block_m at which most experts are read once, although the routing is not known on the host."""
    mean_m = problem.m / problem.num_experts
    quantized = _quantizes(problem, mean_m)
    if not problem.gpu.hopper:
        block_m = 16 if mean_m <= 7 else 32 if mean_m <= 16 else 64
        return Gemm(block_m, 4, 2, quantized=quantized, m_step=max(16, block_m // 2))
    block_m, m_step = next(tiling for most, tiling in _GROUPED_BLOCKS.items() if mean_m <= most)
    if mean_m <= 16:
        return Gemm(block_m, 4, 2, blocks_per_sm=2, m_step=m_step)
    return Gemm(block_m, 8, 2, quantized=quantized, m_step=m_step)


def dense_tilings(problem: Problem, quantized: bool) -> Iterator[Gemm]:
    gpu, layout = problem.gpu, problem.layout
    blocks = _WGMMA_BLOCKS if gpu.hopper else _MMA_BLOCKS
    fitting = next((block_m for block_m in blocks if block_m >= problem.m), max(blocks))
    for block_m in (block_m for block_m in blocks if min(32, fitting) <= block_m <= fitting):
        for warps, tiles, blocks_per_sm in blocks[block_m]:
            whole = Gemm(block_m, warps, tiles, 1, blocks_per_sm, quantized)
            if (stages := gemm.num_stages(problem, whole)) < 2:
                continue
            yield whole
            # Split-K passes the accumulators through the pipeline's memory.
            if warps * tiles * TILE_N * block_m * 4 < stages * gemm.stage_bytes(layout, whole) - 256:
                most = min(layout.k_tiles, gpu.num_sms * blocks_per_sm // gemm.max_work_tiles(problem, whole))
                yield from (replace(whole, split_k=split) for split in cost_model.CLUSTER_REACH if 1 < split <= most)
