"""Config strings, and the `Scheme` that each one names."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass
from typing import Literal

from aoquant.core.elements import ELEMENTS, ElementName, ElementType, ScaleFormat


@dataclass(frozen=True)
class Scheme:
    """How a weight is stored, and whether activations are quantized on the way in.

    Checkpoints bring schemes that no config string asks for, such as asymmetric int8 or fp8 with block scales.
    """

    element: ElementName  # fp8 is e4m3; fp4 is e2m1, and so is nvfp4, whose scales are e4m3
    group_size: int | None = None  # input columns that share a scale; None is per output channel
    symmetric: bool = True  # False where each group has its own zero point
    activation: Literal["int8", "fp8"] | None = None
    per_tensor: bool = False  # one weight scale and one activation scale, not per channel and per token

    @property
    def element_type(self) -> ElementType:
        return ELEMENTS[self.element]

    @property
    def bits(self) -> int:
        return self.element_type.bits

    @property
    def is_integer(self) -> bool:
        return self.element_type.is_integer

    @property
    def has_tensor_scale(self) -> bool:
        """Whether the groups' scales are e4m3 numbers, under a second scale for the whole matrix."""
        return self.element_type.scale_format is ScaleFormat.E4M3

    def __str__(self) -> str:
        if (block := self.element_type.block) and self == Scheme(self.element, block[1]):
            return f"{block[0]}wo"
        parts = [self.element + ("dq" if self.activation else "wo")]
        if self.group_size:
            parts.append(str(self.group_size))
        elif self.per_tensor:
            parts.append("per_tensor")
        elif self.element_type.asymmetric or self.activation == "fp8":
            parts.append("per_row")
        if self.symmetric == self.element_type.asymmetric:
            parts.append("sym" if self.symmetric else "asym")
        if self.activation not in (None, self.element):  # W4A8
            parts.append(f"act_{self.activation}")
        return "-".join(parts)


_SCHEMES = [
    *(Scheme("int4", group_size, symmetric=False) for group_size in (32, 64, 128, 256, None)),
    *(Scheme("int4", group_size) for group_size in (32, 64, 128, 256)),
    Scheme("nvfp4", 16),
    Scheme("fp4", 32),
    *(Scheme("nf4", group_size) for group_size in (32, 64, 128, 256)),
    Scheme("iq4", 32),
    Scheme("int8"),
    Scheme("int8", activation="int8"),
    Scheme("fp8"),
    Scheme("fp8", activation="fp8"),
    Scheme("fp8", activation="fp8", per_tensor=True),
]
STRINGS: dict[str, Scheme] = {str(scheme): scheme for scheme in _SCHEMES}
STRINGS["int4wo"] = STRINGS["int4wo-128"]
STRINGS["fp8dq"] = STRINGS["fp8dq-per_row"]
# What other tools call the same weights. They are not taken as they are, since some also quantize activations there.
_OTHER_NAMES = {
    "nvfp4": "nvfp4wo",
    "mxfp4": "mxfp4wo",
    "nf4": "nf4wo-64",
    "iq4": "iq4wo-32",
    "fp4": "mxfp4wo",
    "mxfp8": "fp8wo",
    "q4_0": "int4wo-32-sym",
    "q4": "iq4wo-32",
    "q8": "int8wo",
    "w4a16": "int4wo-128-sym",
    "w8a16": "int8wo",
}


def parse(text: str | None) -> Scheme | None:
    """The scheme that a config string names, or None for `None`, `""` and `"none"`."""
    if text is None:
        return None
    if not isinstance(text, str):
        raise TypeError(f"a config string such as 'int4wo-128' is needed, not {type(text).__name__} {text!r:.60}")
    name = text.strip().lower()
    if name in ("", "none"):
        return None
    if name in STRINGS:
        return STRINGS[name]
    raise ValueError(f"unknown config string {text!r:.60}. {_advice(name[:60])}The strings are: {', '.join(STRINGS)}.")


def _advice(name: str) -> str:
    if name.startswith("auto"):
        return "A budget such as 'auto-4.5bit' is for a whole model: give it alone, to apply_quant or load. "
    if gemlite := re.fullmatch(r"gemlite(?:-\d+)?-(\d+)-(\d+|none)", name):
        bits, group = gemlite.groups()
        int4 = "int4wo-per_row" if group == "none" else f"int4wo-{group}"
        replacement = "int8wo" if int(bits) > 4 else int4 if int4 in STRINGS else "int4wo-128"
        return f"aoquant has its own kernels in place of gemlite's: use {replacement!r}. "
    for stem, string in _OTHER_NAMES.items():
        if name.startswith(stem):
            same = [each for each in STRINGS if each.startswith(stem) and each.endswith(name[-3:])]
            return f"Did you mean {next(iter(same), string)!r}? "
    # The nearest spelling would often be of the other kind.
    if name.startswith("int4") and "sym" in name:
        group = next((size for size in re.findall(r"\d+", name) if f"int4wo-{size}" in STRINGS), 128)
        return f"Did you mean 'int4wo-{group}{'' if 'asym' in name else '-sym'}'? "
    # SGLang matched these by substring and dropped the rest without a word.
    for stem in ("int8wo", "int8dq", "fp8wo"):
        if stem in name:
            return f"{stem} has one scale per output channel and takes no argument: use {stem!r}. "
    nearest = difflib.get_close_matches(name, STRINGS, n=1, cutoff=0.4)
    return f"Did you mean {nearest[0]!r}? " if nearest else ""
