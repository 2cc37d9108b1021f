"""From a product and a tiling to launches: each kernel's macros, grid and shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from aoquant.kernels.marlin.compiler import Program
from aoquant.kernels.marlin.launch import Boxes, Gpu, Launch, Sizes
from aoquant.kernels.marlin.packing import COLUMNS, Layout

MMA_ROWS = 16  # up to here mma.sync is faster than wgmma
UNMAPPED_ROWS = 48  # up to here x arrives sooner through cp.async than through a tensor map


@dataclass(frozen=True)
class Product:
    """One multiplication by a packed weight. With experts, a row is a slot: one choice of one token."""

    layout: Layout
    gpu: Gpu
    bf16: bool
    rows: int
    experts: int = 0  # 0 for a dense weight
    fan: int = 1  # slots that read one row of x
    gated: bool = False  # give silu(gate) * up
    summed: int = 0  # give the weighted sum of each token's slots, of which there are this many
    float_shares: bool = False
    merged: bool = False  # the tiles belong to several dense matrices
    # `plan.fuses` says which launches do these:
    epsilon: float | None = None  # put x through an RMS norm first
    weighted: bool = False  # multiply each row of a dense result by its share
    residual: bool = False  # add a residual last
    shared: int = 0  # each token's last slots are this many equal cuts of a shared expert

    @property
    def out_features(self) -> int:
        return self.layout.spec.out_features // (2 if self.gated else 1)

    @property
    def out_tiles(self) -> int:
        return self.layout.tiles // (2 if self.gated else 1)

    @property
    def lines(self) -> int:
        """The results that the GEMV finds apart: with experts, one a slot or, if those are summed, one a token."""
        return self.rows // (self.summed or 1) if self.experts else 1

    @property
    def width(self) -> int:
        """The matrix's shorter side, which is the model's width."""
        return min(self.layout.spec.out_features, self.layout.spec.in_features)

    @property
    def widens(self) -> bool:
        """Whether it is the first product of an attention or an MLP. Two of those seldom follow each other."""
        return self.gated or (not self.experts and self.out_features > self.width)

    @property
    def sizes(self) -> Sizes:
        layout = self.layout
        k = -(-layout.spec.in_features // 8) * 8
        return Sizes(self.rows, self.out_features, k, layout.tiles, layout.depth, max(1, self.experts), self.fan)


@dataclass(frozen=True)
class Gemv:
    """A tiling for cuda/gemv.cu."""

    warps: int
    team: int
    depth: int
    blocks: int
    resident: int = 2


@dataclass(frozen=True)
class Gemm:
    """A tiling for cuda/gemm.cu."""

    rows: int
    warps: int
    tiles: int
    split: int = 1
    resident: int = 1
    quantized: bool = False
    teams: int = 1
    spread: bool = False  # deal the tiles out evenly, to one block a processor
    step: int = 0  # with experts, the main loop comes in every multiple of this many rows


def program(source: str, gpu: Gpu, bf16: bool, **defines: int | str) -> Program:
    return Program(source, gpu.arch, tuple(sorted({"BF16": bf16, "HOPPER": gpu.hopper, **defines}.items())))


def literal(value: float) -> str:
    return f"{value:.9e}f"


def overlaps(gpu: Gpu, width: int, rows: int) -> bool:
    """Whether launches take `half` of each processor, so that each reads its weights while the one before finishes.

    That pays only in a chain of their like, so it goes by what all of a model's launches share.
    """
    return gpu.hopper and 2048 <= width <= 4096 and rows <= 32


def half(gpu: Gpu, launch: Launch, larger: bool = False) -> Launch:
    """The launch, made to take exactly one of two places on each processor. Its spare blocks call `keep_place`.

    Blocks go wherever there is room first, which in a chain of such launches is always one a processor. Any other
    launch lets two blocks of the next land together, at half the speed, and so on down the chain. That lasts until one
    asks for the `larger` half, of which a processor has only one.
    """
    if launch.grid[0] > gpu.processors:
        return launch
    code = replace(launch.program, defines=(*launch.program.defines, ("KEEPS_PLACE", 1)))
    least = gpu.shared_for(2) + 512 if larger else gpu.shared_bytes // 3
    return replace(launch, program=code, grid=(gpu.processors, 1), shared_bytes=max(launch.shared_bytes, least))


def _takes_integers(product: Product) -> bool:
    one_row = bool(product.experts) or product.rows == 1
    return one_row and product.layout.spec.scheme.element == "int4" and product.layout.group == COLUMNS


def gemv_bytes(product: Product, tiling: Gemv) -> int:
    """Of shared memory: the rings, x, and the sums."""
    layout, inputs, rows = product.layout, product.summed or 1, 1 if product.experts else product.rows
    segments = -(-product.out_tiles // (tiling.blocks // product.lines)) * (2 if product.gated else inputs)
    ring = tiling.warps * tiling.depth * layout.record_bytes
    staged = rows * inputs * ((400 if _takes_integers(product) else 256) * layout.depth + 64)
    squares = 0 if product.epsilon is None else 32 * tiling.warps
    return ring + staged + squares + (segments * tiling.team + tiling.warps) * rows * 64


def gemv(product: Product, tiling: Gemv) -> Launch:
    layout, rows = product.layout, 1 if product.experts else product.rows
    code = program(
        "gemv",
        product.gpu,
        product.bf16,
        **layout.defines,
        WARPS=tiling.warps,
        TEAM=tiling.team,
        DEPTH=tiling.depth,
        RESIDENT=tiling.resident,
        INTEGER=_takes_integers(product),
        ROWS=1 if rows == 1 else 8,
        ORDER=layout.spec.reordered,
        INDEXED=product.experts > 0,
        GATED=product.gated,
        SUMMED=product.summed,
        FLOAT_SHARES=product.float_shares,
        MERGED=product.merged,
        NORMED=product.epsilon is not None,
        EPSILON=literal(product.epsilon or 0),
        WEIGHTED=product.weighted,
        RESIDUAL=product.residual,
        SHARED=product.shared,
    )
    sizes = product.sizes._replace(rows=rows * product.lines)
    launch = Launch(code, (tiling.blocks, 1), 32 * tiling.warps, sizes, gemv_bytes(product, tiling))
    return half(product.gpu, launch, product.widens) if tiling.resident == 2 else launch


def batches(product: Product, height: int) -> int:
    """How many blocks of rows there can be."""
    if not product.experts:
        return -(-product.rows // height)
    return min(product.rows, product.rows // height + product.experts + 1)


def work(product: Product, tiling: Gemm) -> int:
    """How many pieces of y there can be."""
    across = -(-product.out_tiles // (tiling.warps // tiling.teams * (1 if product.gated else tiling.tiles)))
    return across * batches(product, tiling.rows)


def stage_bytes(layout: Layout, tiling: Gemm) -> int:
    x_bytes = tiling.teams * tiling.rows * COLUMNS * (1 if tiling.quantized else 2)
    return x_bytes + tiling.warps * tiling.tiles * layout.record_bytes + 16


def stages(product: Product, tiling: Gemm) -> int:
    return min(12, product.gpu.shared_for(tiling.resident) // stage_bytes(product.layout, tiling))


def gemm(product: Product, tiling: Gemm) -> Launch:
    layout, gpu = product.layout, product.gpu
    threads = 32 * tiling.warps + 128
    blocks = work(product, tiling) * tiling.split
    if tiling.spread:
        blocks = gpu.processors // tiling.split * tiling.split
    elif tiling.split == 1:
        blocks = min(blocks, gpu.processors * tiling.resident)
    # On sm_90 the producers hand their spare registers to the consumers.
    at_launch = min(248, 65536 // (threads * tiling.resident) // 8 * 8)
    for_producers = 56 if tiling.resident == 1 and tiling.rows * tiling.tiles <= 256 else 40
    for_consumers = min(248, (at_launch * threads - 128 * for_producers) // (32 * tiling.warps) // 8 * 8)
    for_producers = min(at_launch, (at_launch * threads - 32 * tiling.warps * for_consumers) // 128 // 8 * 8)
    steps = 4 if tiling.quantized else 8
    eight_bits = layout.spec.scheme.bits == 8
    # Beside this many sums there are registers to decode only one step ahead.
    crowded = tiling.rows * tiling.tiles > (128 if product.experts and layout.group and eight_bits else 256)
    mapped = gpu.hopper and not product.experts and product.rows > UNMAPPED_ROWS
    code = program(
        "gemm",
        gpu,
        product.bf16,
        **layout.defines,
        WARPS=tiling.warps,
        TILES=tiling.tiles,
        ROWS=tiling.rows,
        ROW_STEP=tiling.step or tiling.rows,
        STAGES=stages(product, tiling),
        SPLIT=tiling.split,
        TEAMS=tiling.teams,
        WGMMA=gpu.hopper and tiling.rows > MMA_ROWS,
        MAPPED=mapped,
        SPREAD=tiling.spread,
        RESIDUAL=product.residual and not product.experts,
        RESIDENT=tiling.resident,
        RUN=1 if crowded else steps // (2 * tiling.tiles),
        REGISTERS=for_consumers if gpu.hopper and for_consumers > at_launch else 0,
        PRODUCER_REGISTERS=for_producers,
        EVICT=product.rows <= tiling.rows * max(1, product.experts // 2),
        QUANTIZED=tiling.quantized,
        GROUPED=product.experts > 0,
        GATED=product.gated,
        WEIGHTED=product.summed > 0 or product.weighted,
        FLOAT_SHARES=product.float_shares,
        ODD_WIDTH=product.out_features % 2,
        MERGED=product.merged,
    )
    sizes = product.sizes._replace(
        batches=batches(product, tiling.rows), fan=1 if layout.spec.reordered else product.fan
    )
    cluster = tiling.split if gpu.hopper else 1
    shared_bytes = stages(product, tiling) * stage_bytes(layout, tiling)
    row_bytes = layout.depth * COLUMNS if tiling.quantized else 2 * sizes.k
    boxes = Boxes(row_bytes, product.rows, tiling.rows) if mapped else None
    launch = Launch(code, (blocks, 1), threads, sizes, shared_bytes, cluster, boxes)
    return half(gpu, launch, product.widens) if tiling.spread and tiling.resident == 2 else launch


def route(product: Product, height: int) -> Launch:
    sizes = product.sizes._replace(batches=batches(product, height))
    threads = min(1024, -(-product.rows // 32) * 32)
    return Launch(program("route", product.gpu, True, ROWS=height), (1, 1), threads, sizes, 4 * product.experts + 4)


def combine(product: Product, rows: int, parts: int, float_input: bool) -> Launch:
    n = product.out_features
    width = 1 if n % 8 else 4 if float_input else 8
    code = program("combine", product.gpu, product.bf16, FLOAT_INPUT=float_input, WIDTH=width)
    return Launch(code, (rows, -(-n // (256 * width))), 256, Sizes(n=n, fan=parts))


def quantize(product: Product, for_cublas: bool) -> Launch:
    scheme, steps = product.layout.spec.scheme, product.layout.depth * 8
    hold = 1 if steps <= 256 else 2 if steps <= 2048 else 4
    code = program(
        "quantize",
        product.gpu,
        product.bf16,
        TO_FP8=scheme.activation == "fp8",
        FOR_CUBLAS=for_cublas,
        PER_TENSOR=scheme.per_tensor,
        HOLD=hold,
    )
    return Launch(code, (product.rows // product.fan, 1), -(-steps // (32 * hold)) * 32, product.sizes)


def reorder(product: Product) -> Launch:
    gpu, row_bytes, rounds = product.gpu, 2 * product.sizes.k, -(-product.layout.depth // 32)
    staged = row_bytes <= gpu.shared_for(1)
    paired = not product.experts and product.rows > gpu.processors and 2 * row_bytes <= gpu.shared_for(1)
    code = program("reorder", gpu, True, STAGED=staged, ROWS=1 + paired)
    parts = max(1, min(rounds, gpu.processors // product.rows))
    grid, sizes = (-(-product.rows // (1 + paired)) * parts, 1), product.sizes._replace(n=parts)
    launch = Launch(code, grid, 512, sizes, row_bytes * (1 + paired) * staged)
    return half(gpu, launch) if not product.experts and overlaps(gpu, product.width, product.rows) else launch


def unpack(product: Product) -> Launch:
    layout = product.layout
    code = program("unpack", product.gpu, product.bf16, **layout.defines, MERGED=False)
    return Launch(code, (layout.tiles, -(-layout.depth // 4)), 128, product.sizes)


def probe(gpu: Gpu) -> Launch:
    return Launch(program("reorder", gpu, True, STAGED=True, ROWS=1), (1, 1), 256, Sizes())
