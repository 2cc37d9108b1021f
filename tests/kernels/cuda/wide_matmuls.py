"""A pytest plugin that runs torch's own 16-bit matmuls in float64.

CUDA 13.0's racecheck ends with an internal error on sm_90 in cuBLAS's 16-bit products, even with no other kernel run.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# Under inference_mode the first two arrive whole.
MATMULS = aten.linear.default, aten.matmul.default, aten.mm.default, aten.addmm.default, aten.bmm.default
MATMULS += aten.mm.dtype, aten.bmm.out


class WideMatmuls(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function not in MATMULS or types or args[0].dtype not in (torch.float16, torch.bfloat16):
            return function(*args, **(kwargs or {}))
        kwargs = dict(kwargs or {})
        out, dtype = kwargs.pop("out", None), args[2] if function is aten.mm.dtype else args[0].dtype
        operands = (None if arg is None else arg.double() for arg in args if not isinstance(arg, torch.dtype))
        result = function.overloadpacket.default(*operands, **kwargs).to(dtype)
        return result if out is None else out.copy_(result)


@pytest.fixture(autouse=True)
def wide_matmuls():
    with WideMatmuls():
        yield
