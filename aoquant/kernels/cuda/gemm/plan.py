"""Which launch runs a problem: a pure function of its shape and the device, with no tuning at run time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from aoquant.kernels.cuda.gemm import gemm, gemv
from aoquant.kernels.cuda.gemm.gemm import Gemm
from aoquant.kernels.cuda.gemm.gemv import Gemv
from aoquant.kernels.cuda.gemm.packing import TILE_N, Layout
from aoquant.kernels.cuda.gemm.problem import Problem


@dataclass(frozen=True)
class Cublas:
    """Leave the problem to torch: fp8 by fp8 on the codes as they lie, or else on an unpacked copy."""

    quantized: bool


Tiling = Gemv | Gemm | Cublas

WEIGHT_ONLY_MAX_M = 16  # up to here, for each matrix, quantizing x costs more than it saves
SMALL_WORK = 10_000  # rows by records; up to here a problem is all latency, and the GEMV has the least

# Rows of x a block: the (consumer warps, tiles a warp, resident blocks) that its sums leave registers for.
_WGMMA_BLOCKS = {
    32: [(8, 1, 2), (4, 1, 3)],
    64: [(8, 1, 2), (4, 1, 2), (8, 2, 1), (12, 1, 1), (8, 1, 1)],
    **{rows: [(8, 1, 1), (8, 2, 1)] for rows in (80, 96, 112)},
    **{rows: [(8, 1, 1), (8, 2, 1), (12, 1, 1)] for rows in (128, 144)},
    160: [(8, 1, 1), (8, 2, 1)],
    **{rows: [(8, 1, 1)] for rows in (176, 208)},
}
_MMA_BLOCKS = {rows: [(8, 1, 1), (4, 2, 1), (4, 1, 1)] for rows in (16, 32, 64)}
# The share of the processors that clusters of each size can occupy: a cluster cannot straddle two groups of them.
_REACH = {1: 1.0, 2: 1.0, 3: 0.84, 4: 0.91, 6: 0.82, 8: 0.85}
_CROWDING = 0.75  # the share of its resident blocks that the busiest processor gets at least


def quantizable(layout: Layout) -> bool:
    """Whether x can be quantized for this weight. One block of quantize.cu holds a row of at most 65,536 columns."""
    return layout.takes_quantized_input and layout.k_tiles <= 512


def choose(problem: Problem) -> Tiling:
    if problem.num_experts:
        few = problem.m <= min(20, max(2, problem.num_experts // 2))
        return (few and _gemv(problem)) or _grouped(problem)
    gpu, rows, layout = problem.gpu, problem.m, problem.layout
    small = rows <= 8 and rows * layout.n_tiles * layout.k_tiles <= SMALL_WORK and not problem.prefers_half_sm
    if (rows == 1 or small) and (tiling := _gemv(problem)):
        return tiling
    quantized = _quantizes(problem, rows)
    if rows <= (64 if gpu.hopper and problem.hidden_size >= 2048 else 16) and not quantized:
        return min(spread_tilings(problem), key=lambda tiling: _spread_cost(problem, tiling))
    if rows > 256:
        fills_gpu = rows * problem.n >= 128**3 and problem.n % TILE_N == 0
        if quantized and layout.row_major and problem.bf16 and fills_gpu:
            return Cublas(quantized=True)
        if not quantized and not gpu.hopper:
            return Cublas(quantized=False)
    return best_gemm(problem, quantized)


def fuses(problem: Problem, tiling: Tiling) -> bool:
    """Whether this tiling does all that a dense problem asks for."""
    normed, layout = problem.norm_eps is not None, problem.layout
    if isinstance(tiling, Gemv):
        # A norm needs all of x in registers: 32 values a thread, or 16 and their places.
        return not normed or problem.m * layout.k_tiles <= (4 if layout.spec.reordered else 8) * tiling.num_warps
    if not isinstance(tiling, Gemm) or normed or (problem.gated and tiling.warp_tiles != 2):
        return False
    return tiling.spread or not (problem.gated or problem.weighted or problem.residual)


def best_gemm(problem: Problem, quantized: bool) -> Gemm:
    return min(dense_tilings(problem, quantized), key=lambda tiling: microseconds(problem, tiling))


def choose_pair(first: Problem, second: Problem, choose: Callable[[Problem], Tiling]) -> tuple[Tiling, Tiling]:
    """Tilings for the two products of an MoE block, which share one routing, and so must be of one kind."""
    tilings = choose(first), choose(second)
    return tilings if type(tilings[0]) is type(tilings[1]) else (_grouped(first), _grouped(second))


def _quantizes(problem: Problem, rows: float) -> bool:
    has_arithmetic = problem.layout.spec.scheme.element == "int8" or problem.gpu.capability >= (8, 9)
    return rows > WEIGHT_ONLY_MAX_M and has_arithmetic and quantizable(problem.layout)


def _gemv(problem: Problem) -> Gemv | None:
    """The deepest ring that fits beside x."""
    gpu, layout = problem.gpu, problem.layout
    if layout.spec.reordered and layout.k_tiles > 320:  # a column's place must fit in 16 bits
        return None
    overlap = gpu.hopper if problem.num_experts else problem.prefers_half_sm
    blocks = max(gemv.batch_size(problem), min(gemv.batch_size(problem) * problem.out_tiles, gpu.num_sms))
    # A shallow ring does better when the warps take turns along one tile.
    rings = [(16, 3), (1, 3), (16, 2), (1, 2)]
    rings = rings if problem.sum_top_k or layout.spec.scheme.bits == 8 else [(1, 4), *rings]
    halves = [Gemv(16, team, depth, max(blocks, gpu.num_sms), 2) for team, depth in rings]
    for tiling in halves * overlap + [Gemv(16, 1, depth, blocks, 1) for depth in (6, 5, 4, 3)]:
        if gemv.smem_bytes(problem, tiling) <= gpu.smem_per_block(tiling.blocks_per_sm):
            return tiling
    return None


def spread_tilings(problem: Problem) -> Iterator[Gemm]:
    gpu, layout, resident = problem.gpu, problem.layout, 2 if problem.prefers_half_sm else 1
    rows = 8 if problem.m <= 8 else -(-problem.m // 16) * 16
    mma = rows <= gemm.MMA_MAX_M
    # On half a processor, two tiles a warp of 8-bit records would leave the ring too few stages.
    each = (2,) if problem.gated else (1,) if resident == 2 and layout.spec.scheme.bits == 8 else (2, 1)
    splits = (1, 2) if gpu.hopper and layout.k_tiles > 1 else (1,)
    for warps, tiles, teams, split in itertools.product((8, 12, 16), each, (1, 2, 4, 8), splits):
        tiling = Gemm(rows, warps, tiles, split, resident, k_slices=teams, spread=True)
        has_registers = warps * tiles * rows <= 1536 if resident == 1 else warps <= (12 if mma else 8)
        if not has_registers or warps % (teams if mma else 4 * teams) or gemm.num_stages(problem, tiling) < 2:
            continue
        # Those that share a piece of work pass their sums through the ring's memory, so it must be their only one.
        if teams * split == 1 or gemm.max_work_tiles(problem, tiling) * split <= gpu.num_sms:
            yield tiling


def _spread_cost(problem: Problem, tiling: Gemm) -> float:
    """Microseconds, less those for reading the weights, which are the same for all."""
    passes = math.ceil(gemm.max_work_tiles(problem, tiling) * tiling.split_k / problem.gpu.num_sms)
    records = math.ceil(problem.layout.k_tiles / tiling.split_k)
    stage = (
        tiling.num_warps
        / 4
        * (0.11 * tiling.warp_tiles + 0.055)
        * (1.4 if tiling.num_warps * tiling.blocks_per_sm > 16 else 1)
    )
    stage *= 1 if gemm.num_stages(problem, tiling) > 2 or tiling.block_m <= gemm.MMA_MAX_M else 1.3
    reading_x, exchange = records * problem.m / 435, (tiling.split_k - 1) * (0.3 + tiling.block_m / 32)
    return passes * (math.ceil(records / tiling.k_slices) * stage + reading_x) + exchange


def _grouped(problem: Problem) -> Gemm:
    """A block high enough that most experts are read once, although the routing is not known on the host."""
    each = problem.m / problem.num_experts
    quantized = _quantizes(problem, each)
    if not problem.gpu.hopper:
        rows = 16 if each <= 7 else 32 if each <= 16 else 64
        return Gemm(rows, 4, 2, quantized=quantized, m_step=max(16, rows // 2))
    if each <= 7:
        return Gemm(8 if each <= 4 else 16, 4, 2, blocks_per_sm=2, m_step=8)
    if each <= 16:
        return Gemm(32, 4, 2, blocks_per_sm=2, m_step=16)
    rows, step = (64, 32) if each <= 40 else (96, 32) if each <= 85 else (160, 80) if each <= 145 else (144, 48)
    return Gemm(rows, 8, 2, quantized=quantized, m_step=step)


def dense_tilings(problem: Problem, quantized: bool) -> Iterator[Gemm]:
    gpu, layout = problem.gpu, problem.layout
    blocks = _WGMMA_BLOCKS if gpu.hopper else _MMA_BLOCKS
    fitting = next((rows for rows in blocks if rows >= problem.m), max(blocks))
    for rows in (rows for rows in blocks if min(32, fitting) <= rows <= fitting):
        for warps, tiles, resident in blocks[rows]:
            whole = Gemm(rows, warps, tiles, 1, resident, quantized)
            ring = gemm.num_stages(problem, whole) * gemm.stage_bytes(layout, whole)
            if gemm.num_stages(problem, whole) < 2:
                continue
            yield whole
            # The blocks of a cluster pass their sums through the ring's memory.
            if warps * tiles * TILE_N * rows * 4 < ring - 256:
                most = min(layout.k_tiles, gpu.num_sms * resident // gemm.max_work_tiles(problem, whole))
                yield from (replace(whole, split_k=split) for split in _REACH if 1 < split <= most)


def microseconds(problem: Problem, tiling: Gemm) -> float:
    """An estimate that only has to rank tilings. Its constants were fitted to timings on an H100."""
    gpu, layout = problem.gpu, problem.layout
    reach = round(gpu.num_sms * (_REACH[tiling.split_k] if gpu.hopper else 1))
    blocks: float = math.ceil(gemm.max_work_tiles(problem, tiling) * tiling.split_k / reach)  # on the busiest processor
    waves, stages = math.ceil(blocks / tiling.blocks_per_sm), math.ceil(layout.k_tiles / tiling.split_k)
    # Blocks that start while the launch before still runs crowd onto whichever processors are free first.
    blocks = max(blocks, _CROWDING * tiling.blocks_per_sm)
    tiles, rows = tiling.num_warps * tiling.warp_tiles, tiling.block_m / (2 if tiling.quantized else 1)
    limits = (
        blocks * stages * (tiles * math.hypot(0 if tiling.quantized else 0.045, 0.0005 * rows) + 0.0008 * rows),  # sums
        waves * stages * (0.16 + 0.0014 * tiling.warp_tiles * rows),  # one warp's latency
        layout.n_tiles * layout.k_tiles * layout.record_bytes / 2.6e6,  # memory
        blocks * stages * tiles * layout.record_bytes / 6.1e4,  # one processor's link to it
    )
    results = blocks * tiling.block_m * tiles / 1000
    exchange = 1.3 * waves + 1.4 * results if tiling.split_k > 1 else 0
    return 1.6 + sum(limit**4 for limit in limits) ** 0.25 + 0.093 * results / tiling.split_k + exchange
