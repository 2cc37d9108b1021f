"""The launches of the small kernels that run before or after a GEMM."""

from __future__ import annotations

from aoquant.kernels.cuda.gemm.problem import ARGS, Problem
from aoquant.kernels.cuda.runtime import Gpu, Launch, Source, Struct, on_half_sm

_ROWS = {"x": "const u8*", "x_stride": "i64", "y": "uint4*", "k": "int", "k_tiles": "int"}  # as in `ARGS`
_SLOTS = {"topk_ids": "const i64*", "m": "int", "num_experts": "int", "top_k": "int"}
PERMUTE_COLUMNS = Source(__file__, "permute_columns", Struct(**_ROWS, **_SLOTS, order="const int4*", parts="int"))
QUANTIZE = Source(__file__, "quantize_activations", Struct(**_ROWS, x_scales="float*", amax="const u16*"))
DEQUANTIZE = Source(__file__, "dequantize", ARGS)
SUM_PARTIALS = Source(__file__, "sum_partials", Struct(x="const void*", y="u16*", n="int", parts="int"))


def permute_columns(problem: Problem) -> Launch:
    gpu, layout, row_bytes = problem.gpu, problem.layout, 2 * problem.layout.k
    staged = row_bytes <= gpu.smem_per_block(1)
    paired = not problem.num_experts and problem.m > gpu.num_sms and 2 * row_bytes <= gpu.smem_per_block(1)
    block_m, parts = 1 + paired, max(1, min(-(-layout.k_tiles // 32), gpu.num_sms // problem.m))
    program = PERMUTE_COLUMNS.program(gpu, True, STAGED=staged, BLOCK_M=block_m)
    sizes = {name: size for name, size in problem.sizes.items() if name in PERMUTE_COLUMNS.args.fields}
    grid = -(-problem.m // block_m) * parts, 1
    launch = Launch(program, grid, 512, sizes | {"parts": parts}, row_bytes * block_m * staged)
    return on_half_sm(gpu, launch) if not problem.num_experts and problem.prefers_half_sm else launch


def quantize_activations(problem: Problem, for_cublas: bool) -> Launch:
    layout, scheme, k_steps = problem.layout, problem.layout.spec.scheme, problem.layout.k_tiles * 8
    steps = 1 if k_steps <= 256 else 2 if k_steps <= 2048 else 4
    config = {"TO_FP8": scheme.activation == "fp8", "FOR_CUBLAS": for_cublas, "PER_TENSOR": scheme.per_tensor}
    program = QUANTIZE.program(problem.gpu, problem.bf16, **config, THREAD_STEPS=steps)
    threads = -(-k_steps // (32 * steps)) * 32
    return Launch(program, (problem.m // problem.top_k, 1), threads, {"k": layout.k, "k_tiles": layout.k_tiles})


def dequantize(problem: Problem) -> Launch:
    layout = problem.layout
    program = DEQUANTIZE.program(problem.gpu, problem.bf16, **problem.config, SHARED_STEPS=0)
    return Launch(program, (layout.n_tiles, -(-layout.k_tiles // 4)), 128, problem.sizes)


def sum_partials(problem: Problem, rows: int, parts: int, fp32_input: bool) -> Launch:
    vector = 1 if problem.n % 8 else 4 if fp32_input else 8
    program = SUM_PARTIALS.program(problem.gpu, problem.bf16, FP32_INPUT=fp32_input, VECTOR_SIZE=vector)
    return Launch(program, (rows, -(-problem.n // (256 * vector))), 256, {"n": problem.n, "parts": parts})


def probe(gpu: Gpu) -> Launch:
    """A small kernel, which shows whether any can be compiled and loaded."""
    return Launch(PERMUTE_COLUMNS.program(gpu, True, STAGED=True, BLOCK_M=1), (1, 1), 256)
