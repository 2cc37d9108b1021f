"""Which launch runs a product: a pure function of its shape and the device, with no tuning at run time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from aoquant.kernels.marlin import programs
from aoquant.kernels.marlin.packing import TILE, Layout
from aoquant.kernels.marlin.programs import Gemm, Gemv, Product


@dataclass(frozen=True)
class Cublas:
    """Leave the product to torch: fp8 by fp8 on the codes as they lie, or else on an unpacked copy."""

    quantized: bool


Tiling = Gemv | Gemm | Cublas

WEIGHT_ONLY_ROWS = 16  # up to here, for each matrix, quantizing x costs more than it saves
SMALL_WORK = 10_000  # rows by records; up to here a product is all latency, and the GEMV has the least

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
    return layout.takes_quantized_input and layout.depth <= 512


def choose(product: Product) -> Tiling:
    if product.experts:
        few = product.rows <= min(20, max(2, product.experts // 2))
        return (few and _gemv(product)) or _grouped(product)
    gpu, rows, layout = product.gpu, product.rows, product.layout
    small = rows <= 8 and rows * layout.tiles * layout.depth <= SMALL_WORK and not _overlaps(product)
    if (rows == 1 or small) and (tiling := _gemv(product)):
        return tiling
    quantized = _quantizes(product, rows)
    if rows <= (64 if gpu.hopper and product.width >= 2048 else 16) and not quantized:
        return min(spread_tilings(product), key=lambda tiling: _spread_cost(product, tiling))
    if rows > 256:
        fills_gpu = rows * product.out_features >= 128**3 and product.out_features % TILE == 0
        if quantized and layout.row_major and product.bf16 and fills_gpu:
            return Cublas(quantized=True)
        if not quantized and not gpu.hopper:
            return Cublas(quantized=False)
    return best_gemm(product, quantized)


def fuses(product: Product, tiling: Tiling) -> bool:
    """Whether this tiling does all that a dense product asks for."""
    normed, layout = product.epsilon is not None, product.layout
    if isinstance(tiling, Gemv):
        # A norm needs all of x in registers: 32 values a thread, or 16 and their places.
        return not normed or product.rows * layout.depth <= (4 if layout.spec.reordered else 8) * tiling.warps
    if not isinstance(tiling, Gemm) or normed or (product.gated and tiling.tiles != 2):
        return False
    return tiling.spread or not (product.gated or product.weighted or product.residual)


def best_gemm(product: Product, quantized: bool) -> Gemm:
    return min(dense_tilings(product, quantized), key=lambda tiling: microseconds(product, tiling))


def choose_pair(first: Product, second: Product, choose: Callable[[Product], Tiling]) -> tuple[Tiling, Tiling]:
    """Tilings for the two products of an MoE block, which share one routing, and so must be of one kind."""
    tilings = choose(first), choose(second)
    return tilings if type(tilings[0]) is type(tilings[1]) else (_grouped(first), _grouped(second))


def _quantizes(product: Product, rows: float) -> bool:
    has_arithmetic = product.layout.spec.scheme.element == "int8" or product.gpu.capability >= (8, 9)
    return rows > WEIGHT_ONLY_ROWS and has_arithmetic and quantizable(product.layout)


def _gemv(product: Product) -> Gemv | None:
    """The deepest ring that fits beside x."""
    gpu, layout = product.gpu, product.layout
    if layout.spec.reordered and layout.depth > 320:  # a column's place must fit in 16 bits
        return None
    overlap = gpu.hopper if product.experts else _overlaps(product)
    blocks = max(product.lines, min(product.lines * product.out_tiles, gpu.processors))
    # A shallow ring does better when the warps take turns along one tile.
    rings = [(16, 3), (1, 3), (16, 2), (1, 2)]
    rings = rings if product.summed or layout.spec.scheme.bits == 8 else [(1, 4), *rings]
    halves = [Gemv(16, team, depth, max(blocks, gpu.processors), 2) for team, depth in rings]
    for tiling in halves * overlap + [Gemv(16, 1, depth, blocks, 1) for depth in (6, 5, 4, 3)]:
        if programs.gemv_bytes(product, tiling) <= gpu.shared_for(tiling.resident):
            return tiling
    return None


def _overlaps(product: Product) -> bool:
    return programs.overlaps(product.gpu, product.width, product.rows)


def spread_tilings(product: Product) -> Iterator[Gemm]:
    gpu, layout, resident = product.gpu, product.layout, 2 if _overlaps(product) else 1
    rows = 8 if product.rows <= 8 else -(-product.rows // 16) * 16
    mma = rows <= programs.MMA_ROWS
    # On half a processor, two tiles a warp of 8-bit records would leave the ring too few stages.
    each = (2,) if product.gated else (1,) if resident == 2 and layout.spec.scheme.bits == 8 else (2, 1)
    splits = (1, 2) if gpu.hopper and layout.depth > 1 else (1,)
    for warps, tiles, teams, split in itertools.product((8, 12, 16), each, (1, 2, 4, 8), splits):
        tiling = Gemm(rows, warps, tiles, split, resident, teams=teams, spread=True)
        has_registers = warps * tiles * rows <= 1536 if resident == 1 else warps <= (12 if mma else 8)
        if not has_registers or warps % (teams if mma else 4 * teams) or programs.stages(product, tiling) < 2:
            continue
        # Those that share a piece of work pass their sums through the ring's memory, so it must be their only one.
        if teams * split == 1 or programs.work(product, tiling) * split <= gpu.processors:
            yield tiling


def _spread_cost(product: Product, tiling: Gemm) -> float:
    """Microseconds, less those for reading the weights, which are the same for all."""
    passes = math.ceil(programs.work(product, tiling) * tiling.split / product.gpu.processors)
    records = math.ceil(product.layout.depth / tiling.split)
    stage = tiling.warps / 4 * (0.11 * tiling.tiles + 0.055) * (1.4 if tiling.warps * tiling.resident > 16 else 1)
    stage *= 1 if programs.stages(product, tiling) > 2 or tiling.rows <= programs.MMA_ROWS else 1.3
    reading_x, exchange = records * product.rows / 435, (tiling.split - 1) * (0.3 + tiling.rows / 32)
    return passes * (math.ceil(records / tiling.teams) * stage + reading_x) + exchange


def _grouped(product: Product) -> Gemm:
    """A block high enough that most experts are read once, although the routing is not known on the host."""
    each = product.rows / product.experts
    quantized = _quantizes(product, each)
    if not product.gpu.hopper:
        rows = 16 if each <= 7 else 32 if each <= 16 else 64
        return Gemm(rows, 4, 2, quantized=quantized, step=max(16, rows // 2))
    if each <= 7:
        return Gemm(8 if each <= 4 else 16, 4, 2, resident=2, step=8)
    if each <= 16:
        return Gemm(32, 4, 2, resident=2, step=16)
    rows, step = (64, 32) if each <= 40 else (96, 32) if each <= 85 else (160, 80) if each <= 145 else (144, 48)
    return Gemm(rows, 8, 2, quantized=quantized, step=step)


def dense_tilings(product: Product, quantized: bool) -> Iterator[Gemm]:
    gpu, layout = product.gpu, product.layout
    blocks = _WGMMA_BLOCKS if gpu.hopper else _MMA_BLOCKS
    fitting = next((rows for rows in blocks if rows >= product.rows), max(blocks))
    for rows in (rows for rows in blocks if min(32, fitting) <= rows <= fitting):
        for warps, tiles, resident in blocks[rows]:
            whole = Gemm(rows, warps, tiles, 1, resident, quantized)
            ring = programs.stages(product, whole) * programs.stage_bytes(layout, whole)
            if programs.stages(product, whole) < 2:
                continue
            yield whole
            # The blocks of a cluster pass their sums through the ring's memory.
            if warps * tiles * TILE * rows * 4 < ring - 256:
                most = min(layout.depth, gpu.processors * resident // programs.work(product, whole))
                yield from (replace(whole, split=split) for split in _REACH if 1 < split <= most)


def microseconds(product: Product, tiling: Gemm) -> float:
    """An estimate that only has to rank tilings. Its constants were fitted to timings on an H100."""
    gpu, layout = product.gpu, product.layout
    reach = round(gpu.processors * (_REACH[tiling.split] if gpu.hopper else 1))
    blocks: float = math.ceil(programs.work(product, tiling) * tiling.split / reach)  # on the busiest processor
    waves, stages = math.ceil(blocks / tiling.resident), math.ceil(layout.depth / tiling.split)
    # Blocks that start while the launch before still runs crowd onto whichever processors are free first.
    blocks = max(blocks, _CROWDING * tiling.resident)
    tiles, rows = tiling.warps * tiling.tiles, tiling.rows / (2 if tiling.quantized else 1)
    limits = (
        blocks * stages * (tiles * math.hypot(0 if tiling.quantized else 0.045, 0.0005 * rows) + 0.0008 * rows),  # sums
        waves * stages * (0.16 + 0.0014 * tiling.tiles * rows),  # one warp's latency
        layout.tiles * layout.depth * layout.record_bytes / 2.6e6,  # memory
        blocks * stages * tiles * layout.record_bytes / 6.1e4,  # one processor's link to it
    )
    results = blocks * tiling.rows * tiles / 1000
    exchange = 1.3 * waves + 1.4 * results if tiling.split > 1 else 0
    return 1.6 + sum(limit**4 for limit in limits) ** 0.25 + 0.093 * results / tiling.split + exchange
