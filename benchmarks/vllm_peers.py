"""vLLM's own Marlin and Machete as contenders of kernels.py, called as vLLM 0.26 calls them.

Only its compiled library is loaded, so vLLM's dependencies are not needed. The peers get aoquant's codes and scales.
At int4 those are symmetric, which is their quickest case.
"""

import importlib.util
from functools import cache
from pathlib import Path

import torch

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import parse
from aoquant.formats import bits

BF16 = torch.bfloat16
UINT4B8, FLOAT4_E2M1 = 1125899907892224, 562949953487106  # the ids of vLLM's scalar types


def library():
    """The path of vLLM's kernels, or None."""
    spec = importlib.util.find_spec("vllm")
    paths = (Path(folder, "_C_stable_libtorch.abi3.so") for folder in (spec.submodule_search_locations if spec else ()))
    return next((path for path in paths if path.is_file()), None)


@cache
def ops():
    torch.ops.load_library(library())
    return torch.ops._C


def marlin_scales(weight):
    """The group scales in Marlin's order, and the tensor scale if there is one."""
    scales = weight.scales.T.reshape(-1, 8, 8).mT.reshape(-1, weight.out_features)
    if weight.row_scales is None:
        return scales, None
    assert scales.min() >= 2**-6, "Marlin has no subnormal scales"
    # It keeps five exponent bits and no sign, and leaves e2m1's exponent bias to the tensor scale.
    scales = (scales.view(-1, 2, 2).mT.reshape(scales.shape) * 128).view(torch.int16) >> 7
    return scales.byte().view(torch.float8_e4m3fn), weight.row_scales[0] * 2.0**119


def marlin(string, kind):
    def make(matrix):
        weight, (n, k), gemm = round_to_nearest(matrix, parse(string)), matrix.shape, ops().marlin_gemm
        locks = matrix.new_zeros(1024, dtype=torch.int)
        codes = ops().gptq_marlin_repack(bits.pack(weight.codes, 4).T.contiguous(), locks[:0].clone(), k, n, 4, False)
        scales, whole = marlin_scales(weight)
        operands = (None, codes, None, scales, None, whole, None, None, None, locks, kind)
        return lambda x: gemm(x, *operands, len(x), n, k, True, False, True, False)  # it reduces in float32

    return make


def machete(matrix):
    weight, gemm = round_to_nearest(matrix, parse("int4wo-128-sym")), ops().machete_mm
    codes = ops().machete_prepack_B(bits.pack(weight.codes, 4).T, BF16, UINT4B8, BF16)
    scales = weight.scales.T.contiguous()
    return lambda x: gemm(x, codes, UINT4B8, None, scales, None, 128, None, None, None)


DENSE = {
    "vllm-marlin-int4": (4, marlin("int4wo-128-sym", UINT4B8)),
    "vllm-marlin-nvfp4": (4, marlin("nvfp4wo", FLOAT4_E2M1)),
    "vllm-machete-int4": (4, machete),
}
