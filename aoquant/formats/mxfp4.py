"""The reader of gpt-oss's MXFP4: stacked experts of e2m1 codes, with an E8M0 scale for each block of 32."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits, groups, module_names
from aoquant.formats.base import Format
from aoquant.formats.module_tensors import ModuleTensors

MXFP4 = Scheme("fp4", 32)


class Mxfp4(Format):
    method = "mxfp4"
    suffixes = frozenset({"blocks", "scales"})

    def split(self, key: str) -> tuple[str, str]:
        return module_names.split_stacked(key) or super().split(key)

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        *rows, count, _ = stored.peek("blocks", 3).shape
        return *rows, count * 32

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        layout = f"MXFP4's layout of {groups.describe(shape, 4, 32)}"
        scales_shape = (*shape[:-1], groups.count(shape[-1], 32))
        blocks = stored.take("blocks", (*scales_shape, 16), (torch.uint8,), layout)
        stored.take("scales", scales_shape, groups.EXPONENTS, layout)
        scales = groups.read_scales(stored, "scales", scales_shape, layout)
        return Weight(MXFP4, bits.unpack(blocks.flatten(-2), 4, shape[-1]), scales)
