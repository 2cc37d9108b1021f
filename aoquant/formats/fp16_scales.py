"""The base of the AWQ and GPTQ writers: integer codes, float16 scales, and one group size for the model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import ClassVar

import torch

from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.formats import compressed_tensors_writer, groups
from aoquant.formats.base import Writer
from aoquant.formats.module_tensors import FormatError


class HalfScaleWriter(Writer):
    elements: ClassVar[tuple[str, ...]]

    def __init__(self, specs: Mapping[str, Spec], dtype: torch.dtype, floats: Collection[str]) -> None:
        super().__init__(specs, dtype, floats)
        grouped = any(spec.scheme.group_size for spec in specs.values())
        for module, spec in specs.items():
            if spec.scheme.element not in self.elements or spec.scheme.activation:
                raise self._refuse(module, f"it holds only weight-only {' and '.join(self.elements)}")
            if spec.out_features % 8 or spec.in_features % (groups.SMALLEST_GROUP if grouped else 8):
                raise self._refuse(
                    module,
                    f"its {spec.out_features} outputs and {spec.in_features} inputs do not fill whole words and groups",
                )
        sizes = [(spec.in_features, spec.scheme.group_size) for spec in specs.values()]
        self.group_size = None
        if grouped:
            self.group_size = groups.common_size([*sizes, *((size, None) for _, size in sizes if size)])
            if any(size != self.group_size for _, size in sizes):
                self._note_smaller_groups(self.group_size)

    def _refuse(self, module: str, reason: str) -> FormatError:
        spec = self.specs[module]
        remedy = compressed_tensors_writer.remedy(spec)
        if spec.reordered and self.name.startswith("gptq"):
            remedy = "Only format='native' holds it."
        return FormatError(f"{self.name} cannot hold {module} ({spec.scheme}): {reason}. {remedy}")

    def _prepare(self, module: str, weight: Weight) -> Weight:
        """The same values in the model's one group size, with float16 scales."""
        if self.group_size:
            weight = weight.regroup(self.group_size)
        scales = weight.scales.half()
        if not torch.equal(scales.float(), weight.scales.float()):
            raise self._refuse(module, "it stores scales as float16, which would change these")
        return Weight(weight.scheme, weight.codes, scales, weight.zeros, weight.order)
