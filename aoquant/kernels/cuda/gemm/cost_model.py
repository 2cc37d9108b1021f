"""Estimates of a GEMM's time, which only have to rank its tilings. The constants are fits to an H100 and an H200."""

import math

from aoquant.kernels.cuda.gemm.gemm import MMA_MAX_M, Gemm, max_work_tiles, num_stages
from aoquant.kernels.cuda.gemm.problem import Problem

# The fraction of the SMs that clusters of each size can occupy, since a cluster cannot straddle two GPCs.
CLUSTER_REACH = {1: 1.0, 2: 1.0, 3: 0.84, 4: 0.91, 6: 0.82, 8: 0.85}
_CROWDING = 0.75  # with PDL, blocks crowd onto the SMs that are free first: the busiest gets this much of blocks_per_sm
_HBM_BYTES_PER_US, _SM_BYTES_PER_US = 2.6e6, 6.1e4
_DEQUANTIZE_US_PER_RECORD, _MMA_US_PER_RECORD_ROW, _LOAD_X_US_PER_ROW = 0.045, 0.0005, 0.0008
_STAGE_LATENCY_US, _LATENCY_US_PER_RECORD_ROW = 0.16, 0.0014
_LAUNCH_US, _EPILOGUE_NS_PER_TILE_ROW = 1.6, 0.093
_REDUCE_US_PER_WAVE, _REDUCE_NS_PER_TILE_ROW = 1.3, 1.4
# The spread GEMM's. A stage's time is for each warpgroup.
_SPREAD_US_PER_WARP_TILE, _SPREAD_US_PER_STAGE, _SPREAD_X_ROWS_PER_US = 0.11, 0.055, 435
_SPREAD_REDUCE_US, _SPREAD_REDUCE_ROWS_PER_US = 0.3, 32
_OVER_16_WARPS_SLOWDOWN, _TWO_STAGE_WGMMA_SLOWDOWN = 1.4, 1.3


def gemm_us(problem: Problem, tiling: Gemm) -> float:
    """A soft maximum of four bounds on the mainloop, and then the epilogue, for the busiest SM."""
    gpu, layout, tiles = problem.gpu, problem.layout, tiling.num_warps * tiling.warp_tiles
    usable_sms = round(gpu.num_sms * (CLUSTER_REACH[tiling.split_k] if gpu.hopper else 1))
    blocks: float = math.ceil(max_work_tiles(problem, tiling) * tiling.split_k / usable_sms)
    waves, k_tiles = math.ceil(blocks / tiling.blocks_per_sm), math.ceil(layout.k_tiles / tiling.split_k)
    blocks, rows = max(blocks, _CROWDING * tiling.blocks_per_sm), tiling.block_m / (2 if tiling.quantized else 1)
    record_us = math.hypot(0 if tiling.quantized else _DEQUANTIZE_US_PER_RECORD, _MMA_US_PER_RECORD_ROW * rows)
    compute = blocks * k_tiles * (tiles * record_us + _LOAD_X_US_PER_ROW * rows)
    latency = waves * k_tiles * (_STAGE_LATENCY_US + _LATENCY_US_PER_RECORD_ROW * tiling.warp_tiles * rows)
    hbm = layout.n_tiles * layout.k_tiles * layout.record_bytes / _HBM_BYTES_PER_US
    sm_link = blocks * k_tiles * tiles * layout.record_bytes / _SM_BYTES_PER_US
    mainloop = sum(bound**4 for bound in (compute, latency, hbm, sm_link)) ** 0.25
    kilo_rows = blocks * tiling.block_m * tiles / 1000
    reduce = _REDUCE_US_PER_WAVE * waves + _REDUCE_NS_PER_TILE_ROW * kilo_rows if tiling.split_k > 1 else 0
    return _LAUNCH_US + mainloop + _EPILOGUE_NS_PER_TILE_ROW * kilo_rows / tiling.split_k + reduce


def activation_us(problem: Problem) -> float:
    """Of a kernel that reads a gated problem's two halves and writes its result."""
    return _LAUNCH_US + 6 * problem.m * problem.n / _HBM_BYTES_PER_US


def spread_gemm_us(problem: Problem, tiling: Gemm) -> float:
    """The time less that for reading the weights, which is the same for all tilings."""
    waves = math.ceil(max_work_tiles(problem, tiling) * tiling.split_k / problem.gpu.num_sms)
    k_tiles = math.ceil(problem.layout.k_tiles / tiling.split_k)
    stage = tiling.num_warps / 4 * (_SPREAD_US_PER_WARP_TILE * tiling.warp_tiles + _SPREAD_US_PER_STAGE)
    stage *= _OVER_16_WARPS_SLOWDOWN if tiling.num_warps * tiling.blocks_per_sm > 16 else 1
    stage *= _TWO_STAGE_WGMMA_SLOWDOWN if num_stages(problem, tiling) <= 2 and tiling.block_m > MMA_MAX_M else 1
    reduce = (tiling.split_k - 1) * (_SPREAD_REDUCE_US + tiling.block_m / _SPREAD_REDUCE_ROWS_PER_US)
    return waves * (math.ceil(k_tiles / tiling.k_slices) * stage + k_tiles * problem.m / _SPREAD_X_ROWS_PER_US) + reduce
