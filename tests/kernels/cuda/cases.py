"""Every kind of weight that the CUDA kernels decode, and the GPUs that they are compiled for."""

from typing import NamedTuple

import torch

from aoquant.core.rounding import scale_dtype
from aoquant.core.scheme import STRINGS, Scheme
from aoquant.core.spec import Spec
from aoquant.kernels.cuda.gemm import matmul
from aoquant.kernels.cuda.gemm.gemm import Gemm
from aoquant.kernels.cuda.gemm.packing import Layout
from aoquant.kernels.cuda.gemm.problem import Problem
from aoquant.kernels.cuda.moe.experts import sort_launch
from aoquant.kernels.cuda.runtime import Gpu
from tests.weights import DISTINCT, random_weight


class Kind(NamedTuple):
    scheme: Scheme
    scale_dtype: torch.dtype
    reordered: bool = False

    def __str__(self):
        return f"{self.scheme}-{str(self.scale_dtype)[6:]}{'-reordered' * self.reordered}"

    def weight(self, n, k, **more):
        return random_weight(self.scheme, n, k, scale_dtype=self.scale_dtype, reordered=self.reordered, **more)


def own(string):
    return Kind(STRINGS[string], scale_dtype(STRINGS[string]))


# To the kernels, these two are like others in the list below.
OWN = list(dict.fromkeys(own(string) for string in DISTINCT if string not in ("int4wo-32-sym", "iq4wo-32")))
ACT_ORDER = Kind(Scheme("int4", 128, symmetric=False), torch.float16, reordered=True)
FROM_CHECKPOINTS = [
    ACT_ORDER,
    Kind(Scheme("int4", 128, symmetric=False), torch.float16),
    Kind(Scheme("int4", 32), torch.float16, reordered=True),
    Kind(Scheme("int4", 48), torch.float32),
    Kind(Scheme("int8", 128, symmetric=False), torch.float16, reordered=True),
    Kind(Scheme("int8", 64), torch.bfloat16),
    Kind(Scheme("int8"), torch.float16),
    Kind(Scheme("fp8", 128), torch.float32),
    Kind(Scheme("bnbfp4", 64), torch.float32),
]
KINDS = OWN + FROM_CHECKPOINTS

GPUS = {
    "sm_80": Gpu((8, 0), 108, 164 * 1024, hopper=False),
    "sm_89": Gpu((8, 9), 128, 100 * 1024, hopper=False),
    "sm_90": Gpu((9, 0), 132, 228 * 1024, hopper=True),
    "sm_120": Gpu((12, 0), 170, 100 * 1024, hopper=False),
}


def launches(problem, tiling):
    """All that a matmul launches, the sort by expert included."""
    found = matmul.launches(problem, tiling)
    if problem.num_experts and isinstance(tiling, Gemm):
        found["sort"] = sort_launch(problem, tiling.block_m)
    return found


def problem(kind, gpu, rows, shape=(4096, 4096), bf16=True, **more):
    return Problem(
        Layout.of(Spec(kind.scheme, *shape, kind.scale_dtype, kind.reordered)), GPUS[gpu], bf16, rows, **more
    )
