"""The config of tables.cuh: a table's values, and how much of the lookup goes through shared memory."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import torch

from aoquant.core.elements import ELEMENTS, ElementName
from aoquant.kernels.cuda.gemm.packing import Element, Layout
from aoquant.kernels.cuda.runtime import Gpu, Launch

_SHARED_BYTES = 256 * 32 * 4
_LEAST_SMEM = 160 * 1024  # of an SM; with less, the pipeline needs it all


def shared_steps(layout: Layout, gpu: Gpu, block_m: int) -> int:
    """How many of a record's eight k-steps a kernel with this many rows in a block looks up in shared memory."""
    if layout.element is not Element.TABLE or gpu.smem_bytes < _LEAST_SMEM:
        return 0
    return 8 if block_m <= 64 else 6  # in taller blocks, reading x leaves less of shared memory's bandwidth


def smem_bytes(layout: Layout, gpu: Gpu, block_m: int) -> int:
    return _SHARED_BYTES if shared_steps(layout, gpu, block_m) else 0


def without_table(launch: Launch) -> Launch:
    """A launch whose `smem_bytes` counted the table, which is static, with only the dynamic part."""
    has_table = dict(launch.program.config)["SHARED_STEPS"]
    return replace(launch, smem_bytes=launch.smem_bytes - _SHARED_BYTES) if has_table else launch


def config(layout: Layout, bf16: bool) -> dict[str, int]:
    words = _words(layout.spec.scheme.element, bf16) if layout.element is Element.TABLE else (0,) * 8
    return {f"TABLE_{index}": word for index, word in enumerate(words)}


@cache
def _words(element: ElementName, bf16: bool) -> tuple[int, ...]:
    """The low bytes of the values as 16-bit floats, and then their high bytes, four to a word."""
    values = ELEMENTS[element].decode(torch.arange(16, device="cpu"), torch.bfloat16 if bf16 else torch.float16)
    return tuple(values.view(torch.uint8).view(16, 2).T.flatten().view(torch.uint32).tolist())
