"""The element table: each quantized dtype's bits, range, scale format, and conversion to and from codes.

A weight is `(decode(code) - zero point) * scale`, and every code is held in one uint8. A new dtype is a row of
`ELEMENTS`. The command line parses config strings before it loads torch, so torch is imported only where it is used.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ElementName = Literal["int4", "int8", "fp8", "fp4"]


class ScaleFormat(Enum):
    """The values that a scale may take when aoquant chooses it. A checkpoint's scales are kept as they are."""

    FLOAT32 = "any float32"
    HALF = "a bfloat16 that float16 also holds exactly"
    E8M0 = "a power of two"


@dataclass(frozen=True)
class ElementType(ABC):
    """One row of the table."""

    bits: int
    qmax: float  # the largest value at a scale of 1, onto which a symmetric scheme maps the absmax
    scale_format: ScaleFormat
    is_integer: ClassVar[bool] = False  # only integers have zero points
    asymmetric: bool = False  # whether its config strings mean groups with zero points

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def midpoint(self) -> int:
        """The zero point that a symmetric scheme implies."""
        return 1 << self.bits - 1 if self.is_integer else 0

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """The uint8 codes whose `decode(code) - midpoint` is nearest to `values`, which must be in range."""

    @abstractmethod
    def decode(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        """The codes' values, before the zero point and the scale."""

    def round_(self, values: Tensor) -> Tensor:
        """Round values that are in range to the nearest representable ones, in place."""
        return values.copy_(self.decode(self.encode(values), values.dtype))


class Integer(ElementType):
    """Unsigned integers, from which a zero point is subtracted."""

    is_integer = True

    def encode(self, values: Tensor) -> Tensor:
        return values.round().add_(self.midpoint).byte()

    def decode(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return codes.to(dtype)

    def round_(self, values: Tensor) -> Tensor:
        return values.round_()


@dataclass(frozen=True)
class Codebook(ElementType):
    """Codes that index a lookup table of values, in any order."""

    values: tuple[float, ...] = ()

    def encode(self, values: Tensor) -> Tensor:
        import torch

        # Of equal values, such as 0 and -0, the first code is used.
        codes = sorted({self.values.index(value) for value in self.values}, key=self.values.__getitem__)
        table = values.new_tensor([self.values[code] for code in codes], dtype=torch.float32)
        middles, order = (table[1:] + table[:-1]) / 2, values.new_tensor(codes, dtype=torch.uint8)
        below, above = (order[torch.bucketize(values.contiguous(), middles, right=right)] for right in (False, True))
        return below.where(below % 2 == 0, above)  # ties go to the even code, as in IEEE 754

    def decode(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return codes.new_tensor(self.values, dtype=dtype)[codes.int()]


class Float8(ElementType):
    """The bytes of `torch.float8_e4m3fn`."""

    def encode(self, values: Tensor) -> Tensor:
        import torch

        source = values if has_fp8(values.device) else values.cpu()
        return source.to(torch.float8_e4m3fn).view(torch.uint8).to(values.device)

    def decode(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        import torch

        if has_fp8(codes.device):
            return codes.view(torch.float8_e4m3fn).to(dtype)
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).to(dtype)
        return table.to(codes.device)[codes.int()]


def has_fp8(device: torch.device) -> bool:
    """Whether a device has the float8 dtypes. MPS holds such codes only as bytes."""
    return device.type != "mps"


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

ELEMENTS: dict[ElementName, ElementType] = {
    "int4": Integer(4, 7.0, ScaleFormat.HALF, asymmetric=True),
    "int8": Integer(8, 127.0, ScaleFormat.FLOAT32),
    "fp8": Float8(8, 448.0, ScaleFormat.FLOAT32),
    "fp4": Codebook(4, 6.0, ScaleFormat.E8M0, values=(*_E2M1, *(-value for value in _E2M1))),  # MXFP4
}
