"""The launch of gemm.cu: its config, grid, registers and shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from aoquant.kernels.cuda.gemm import tables
from aoquant.kernels.cuda.gemm.packing import TILE_K, Element, Layout
from aoquant.kernels.cuda.gemm.problem import ARGS, Problem
from aoquant.kernels.cuda.runtime import Launch, Source, Struct, TmaBox, on_half_sm

GEMM = Source(__file__, "gemm", ARGS)
TMA_GEMM = Source(__file__, "gemm", Struct(**ARGS.fields, x_map="TensorMap"))
MMA_MAX_M = 16  # up to here mma.sync is faster than wgmma
_CP_ASYNC_MAX_M = 48  # up to here x arrives sooner through cp.async than through TMA
_PRODUCER_THREADS = 128
_SM_REGISTERS = 65536


@dataclass(frozen=True)
class Gemm:
    """A tiling of the GEMM."""

    block_m: int
    num_warps: int  # consumer warps
    warp_tiles: int  # tiles of the weight for each of them
    split_k: int = 1  # blocks that share a work tile
    blocks_per_sm: int = 1
    quantized: bool = False  # x has eight bits
    k_slices: int = 1  # groups of warps that share a work tile: split-K inside a block, which CUTLASS calls sliced-K
    spread: bool = False  # deal the weight's tiles out evenly, to one block an SM
    m_step: int = 0  # with experts, the mainloop is compiled for every multiple of this many rows


def max_m_blocks(problem: Problem, block_m: int) -> int:
    if not problem.num_experts:
        return -(-problem.m // block_m)
    return min(problem.m, problem.m // block_m + problem.num_experts + 1)


def max_work_tiles(problem: Problem, tiling: Gemm) -> int:
    block_tiles = tiling.num_warps // tiling.k_slices * (1 if problem.gated else tiling.warp_tiles)
    return -(-problem.out_tiles // block_tiles) * max_m_blocks(problem, tiling.block_m)


def stage_bytes(layout: Layout, tiling: Gemm) -> int:
    x_bytes = tiling.k_slices * tiling.block_m * TILE_K * (1 if tiling.quantized else 2)
    return x_bytes + tiling.num_warps * tiling.warp_tiles * layout.record_bytes + 16


def num_stages(problem: Problem, tiling: Gemm) -> int:
    table = tables.smem_bytes(problem.layout, problem.gpu, tiling.block_m)
    return min(12, (problem.gpu.smem_per_block(tiling.blocks_per_sm) - table) // stage_bytes(problem.layout, tiling))


def launch(problem: Problem, tiling: Gemm) -> Launch:
    layout, gpu = problem.layout, problem.gpu
    threads = 32 * tiling.num_warps + _PRODUCER_THREADS
    blocks = max_work_tiles(problem, tiling) * tiling.split_k
    if tiling.spread:
        blocks = gpu.num_sms // tiling.split_k * tiling.split_k
    elif tiling.split_k == 1:
        blocks = min(blocks, gpu.num_sms * tiling.blocks_per_sm)
    consumer_registers, producer_registers = _registers(tiling, threads)
    # Beside this many accumulators there are registers to dequantize only one k-step ahead.
    grouped_bytes = problem.num_experts and layout.group_size and layout.spec.scheme.bits == 8
    crowded = tiling.block_m * tiling.warp_tiles > (128 if grouped_bytes else 256)
    use_tma = gpu.hopper and not problem.num_experts and problem.m > _CP_ASYNC_MAX_M
    use_wgmma, m_step = gpu.hopper and tiling.block_m > MMA_MAX_M, tiling.m_step or tiling.block_m
    program = (TMA_GEMM if use_tma else GEMM).program(
        gpu,
        problem.bf16,
        **problem.config,
        **{name.upper(): value for name, value in vars(replace(tiling, m_step=m_step)).items()},
        NUM_STAGES=num_stages(problem, tiling),
        SHARED_STEPS=tables.shared_steps(layout, gpu, tiling.block_m),
        USE_WGMMA=use_wgmma,
        USE_TMA=use_tma,
        RESIDUAL=problem.residual and not problem.num_experts,
        WGMMA_BATCH=1 if crowded else (4 if tiling.quantized else 8) // (2 * tiling.warp_tiles),
        CONSUMER_REGISTERS=consumer_registers if gpu.hopper else 0,
        PRODUCER_REGISTERS=producer_registers,
        EVICT_FIRST=problem.m <= tiling.block_m * max(1, problem.num_experts // 2),
        WEIGHTED=problem.sum_top_k > 0 or problem.weighted,
        ODD_N=problem.n % 2 == 1,
    )
    heights = range(m_step, tiling.block_m + 1, m_step) if use_wgmma else ()
    header = "".join(_wgmma(height, layout.element if tiling.quantized else None) for height in heights)
    top_k = 1 if layout.spec.reordered else problem.top_k  # permute_columns gives each slot a row of its own
    row_bytes = layout.k_tiles * TILE_K if tiling.quantized else 2 * layout.k
    program = replace(program, headers=(("wgmma.cuh", header),))
    sizes = problem.sizes | {"max_m_blocks": max_m_blocks(problem, tiling.block_m), "top_k": top_k}
    smem_bytes, cluster = num_stages(problem, tiling) * stage_bytes(layout, tiling), tiling.split_k if gpu.hopper else 1
    smem_bytes += tables.smem_bytes(layout, gpu, tiling.block_m)
    tma_box = TmaBox(row_bytes, problem.m, tiling.block_m) if use_tma else None
    whole = Launch(program, (blocks, 1), threads, sizes, smem_bytes, cluster, tma_box)
    halved = tiling.spread and tiling.blocks_per_sm == 2
    return tables.without_table(on_half_sm(gpu, whole, problem.widens) if halved else whole)


def _registers(tiling: Gemm, threads: int) -> tuple[int, int]:
    """The registers of a consumer thread and of a producer thread after `setmaxnreg`. The first is 0 if none move."""
    consumers = 32 * tiling.num_warps
    at_launch = min(248, _SM_REGISTERS // (threads * tiling.blocks_per_sm) // 8 * 8)
    producer = 56 if tiling.blocks_per_sm == 1 and tiling.block_m * tiling.warp_tiles <= 256 else 40
    consumer = min(248, (at_launch * threads - _PRODUCER_THREADS * producer) // consumers // 8 * 8)
    producer = min(at_launch, (at_launch * threads - consumers * consumer) // _PRODUCER_THREADS // 8 * 8)
    return consumer if consumer > at_launch else 0, producer


@cache
def _wgmma(height: int, x_element: Element | None) -> str:
    """The source of `wgmma<height>`, which is generated because the instruction names each accumulator register."""
    types, constraint, scales = {
        None: ('k16.f32." HALF "." HALF "', "f", ", 1, 1, 0"),
        Element.FP8: ("k32.f32.e4m3.e4m3", "f", ", 1, 1"),
        Element.INT8: ("k32.s32.s8.s8", "r", ""),
    }[x_element]
    count = height // 2
    names = [f"%{i}" for i in range(count + 5)]
    operands = f"{{{', '.join(names[:count])}}}, {{{', '.join(names[count:-1])}}}, {names[-1]}"
    outputs = ", ".join(f'"+{constraint}"(acc[{i}])' for i in range(count))
    return (
        f"template <> INLINE void wgmma<{height}>(Acc (&acc)[{count}], const u32 (&a)[4], u64 descriptor) {{\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{height}{types} {operands}, 1{scales};" : {outputs}\n'
        '               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor));\n}\n'
    )
