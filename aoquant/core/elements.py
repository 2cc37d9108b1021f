"""The element table: each quantized dtype's bits, range, scale format, and conversion to and from codes.

A weight is `(decode(code) - zero point) * scale`, and every code is held in one uint8. A new dtype is a row of
`ELEMENTS`. The command line parses config strings before it loads torch, so torch is imported only where it is used.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ElementName = Literal["int4", "int8", "fp8", "fp4", "nvfp4", "nf4", "bnbfp4", "iq4"]


class ScaleFormat(Enum):
    """The values that a scale may take when aoquant chooses it. A checkpoint's scales are kept as they are."""

    FLOAT32 = "any float32"
    HALF = "a bfloat16 that float16 also holds exactly"
    E8M0 = "a power of two"
    E4M3 = "an e4m3 number that is not negative, times the tensor's float32 scale"  # a checkpoint's too


@dataclass(frozen=True)
class ElementType(ABC):
    """One row of the table."""

    bits: int
    qmax: float  # the largest value at a scale of 1, onto which a symmetric scheme maps the absmax
    scale_format: ScaleFormat
    is_integer: ClassVar[bool] = False  # only integers have zero points
    asymmetric: bool = False  # whether its config strings mean groups with zero points
    signed_scales: bool = False  # whether a symmetric group's scale takes the sign that maps its peak onto `qmin`
    block: tuple[str, int] | None = None  # the name of the block format that it is part of, and that one's group size

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def midpoint(self) -> int:
        """The zero point that a symmetric scheme implies."""
        return 1 << self.bits - 1 if self.is_integer else 0

    @property
    def qmin(self) -> float:
        """The smallest value at a scale of 1 that a symmetric scheme uses."""
        return -self.midpoint if self.signed_scales else -self.qmax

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

    @property
    def qmin(self) -> float:
        return min(self.values)

    def encode(self, values: Tensor) -> Tensor:
        return _constant(_sorted(self.values)[0], "uint8", values)[self._rank(values)]

    def decode(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return _constant(self.values, "float32", codes).to(dtype)[codes.int()]

    def round_(self, values: Tensor) -> Tensor:
        return values.copy_(_constant(_sorted(self.values)[1], "float32", values)[self._rank(values)])

    def _rank(self, values: Tensor) -> Tensor:
        """The place of each one's nearest among the sorted values."""
        import torch

        bounds = _constant(_sorted(self.values)[2], "float32", values)
        return torch.bucketize(values.float().contiguous(), bounds, out_int32=True)


@cache
def _sorted(values: tuple[float, ...]) -> tuple[tuple[float, ...], ...]:
    """The codes in rising order of value, those values, and the largest float32 that rounds to each but the last."""
    import numpy as np

    # Of equal values, such as 0 and -0, the first code is used.
    codes = np.array(sorted({values.index(value) for value in values}, key=values.__getitem__))
    levels = np.array(values, np.float32).astype(np.float64)[codes]
    middles = (levels[1:] + levels[:-1]) / 2
    bounds = middles.astype(np.float32)
    goes_up = (bounds > middles) | ((bounds == middles) & (codes[:-1] % 2 == 1))  # ties go to the even code
    bounds = np.where(goes_up, np.nextafter(bounds, np.float32(-np.inf)), bounds)
    return tuple(tuple(each.tolist()) for each in (codes, levels, bounds))


_CONSTANTS: dict[object, Tensor] = {}


def _constant(values: tuple[float, ...], dtype: str, beside: Tensor) -> Tensor:
    """A small table on a tensor's device. A GPU keeps it, since a copy waits for the device and cannot be captured."""
    import torch

    if not beside.is_cuda or type(beside) is not torch.Tensor:
        return beside.new_tensor(values, dtype=getattr(torch, dtype))
    if (key := (values, dtype, beside.device)) not in _CONSTANTS:
        _CONSTANTS[key] = beside.new_tensor(values, dtype=getattr(torch, dtype))
    return _CONSTANTS[key]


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


def _with_signs(*sizes: float) -> tuple[float, ...]:
    return *sizes, *(-size for size in sizes)


_E2M1 = _with_signs(0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BNB_FP4 = _with_signs(*(size / 12 for size in (0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0)))
# Quantiles of the normal distribution, from QLoRA (arXiv 2305.14314). Like all tables' values, they count as float32.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

ELEMENTS: dict[ElementName, ElementType] = {
    "int4": Integer(4, 7.0, ScaleFormat.HALF, asymmetric=True, signed_scales=True),
    "int8": Integer(8, 127.0, ScaleFormat.FLOAT32),
    "fp8": Float8(8, 448.0, ScaleFormat.FLOAT32),
    "fp4": Codebook(4, 6.0, ScaleFormat.E8M0, block=("mxfp4", 32), values=_E2M1),
    "nvfp4": Codebook(4, 6.0, ScaleFormat.E4M3, block=("nvfp4", 16), values=_E2M1),
    "nf4": Codebook(4, 1.0, ScaleFormat.HALF, values=_NF4),
    "bnbfp4": Codebook(4, 1.0, ScaleFormat.HALF, values=_BNB_FP4),  # bitsandbytes' FP4, which is not e2m1
    "iq4": Codebook(4, 113.0, ScaleFormat.HALF, signed_scales=True, values=_IQ4_NL),  # llama.cpp's IQ4_NL
}
