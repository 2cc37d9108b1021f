"""GPTQ: codes packed along the input, zero points along the output, and `g_idx` for act-order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits, fused_modules, groups, known_keys
from aoquant.formats.base import Format
from aoquant.formats.fp16_scales import HalfScaleWriter
from aoquant.formats.module_tensors import FLOATS, ModuleTensors
from aoquant.formats.quant_config import Settings

_WORDS = (torch.int32,)
# v1 subtracts this from each word of zero points. A 0 borrows from its neighbour, so it is added back by the word.
_ONES = {4: 0x11111111, 8: 0x01010101}


class Gptq(Format):
    method = "gptq"
    suffixes = frozenset({"qweight", "qzeros", "scales", "g_idx"})
    harmless = known_keys.GPTQ
    has_dynamic = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        version = settings.word("checkpoint_format", "format", default="gptq")
        if settings.flag("is_marlin_format"):
            version = "marlin"
        if version not in ("gptq", "gptq_v2"):
            raise settings.error(f"GPTQ's {version!r} layout is not read. The layouts are gptq and gptq_v2.")
        settings.require_int32_words()
        self.v1 = version == "gptq"
        self.static_groups = settings.flag("static_groups")
        self.packed_by_gptqmodel = "gptqmodel" in str(settings.raw("meta")).lower()
        self.bits = settings.integer("bits", "w_bit", "wbits", default=4)
        if self.bits not in _ONES:
            raise settings.error(f"GPTQ is read at 4 and 8 bits, not {self.bits}")
        self.group_size = settings.group_size(default=128)
        self.symmetric = settings.flag("sym") if "sym" in settings else None  # None where the config does not say
        self.act_order = settings.flag("desc_act") if "desc_act" in settings else None

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        words, n = stored.peek("qweight", 2).shape[-2:]
        return n, words * 32 // self.bits

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        layout = f"GPTQ's layout of {groups.describe(shape, self.bits, self.group_size)}"
        if len(shape) != 2:
            raise stored.error("qweight", f"cannot be {layout}: GPTQ stores each expert as a module of its own")
        n, k = shape
        count = groups.count(k, self.group_size)
        words = stored.take("qweight", (bits.words_for(k, self.bits), n), _WORDS, layout)
        scales = stored.take("scales", (count, n), FLOATS, layout).T.contiguous()
        zeros = self._zeros(stored, stored.take("qzeros", (count, bits.words_for(n, self.bits)), _WORDS, layout), n)
        scheme = Scheme("int4" if self.bits == 4 else "int8", self.group_size, symmetric=zeros is None)
        weight = Weight(scheme, bits.unpack(words.T, self.bits, k), scales, zeros)
        if "g_idx" in stored or (self.act_order and count > 1 and not self.static_groups):
            weight = groups.apply_g_idx(stored, "g_idx", weight)
        if weight.order is not None and self.act_order is False:
            raise stored.error("g_idx", "is in act-order, but the config says that desc_act is false. Set it to true.")
        return weight

    def _zeros(self, stored: ModuleTensors, words: Tensor, n: int) -> Tensor | None:
        """`[N, G]` zero points, or None if the weight is symmetric."""
        zeros = bits.unpack(words + _ONES[self.bits] if self.v1 else words, self.bits, n).T.contiguous()
        midpoint = 1 << self.bits - 1
        if self.symmetric is not False:
            if (zeros == midpoint).all():
                return None
            if (zeros == (midpoint + 1 if self.v1 else midpoint - 1)).all():
                said, found = ("gptq", "gptq_v2") if self.v1 else ("gptq_v2", "gptq")
                raise stored.error(
                    "qzeros", f"is stored as {found}, but the config means {said}. Set checkpoint_format to {found!r}."
                )
            if self.symmetric:
                raise stored.error(
                    "qzeros", "holds zero points, but the config says that sym is true. Set it to false."
                )
        if self.v1 and not self.packed_by_gptqmodel and (words >> 32 - 2 * self.bits == -1).any():
            self._note(
                "some GPTQ v1 zero points are 0. If AutoGPTQ packed them, it overwrote their neighbours, "
                "and those few groups are wrong in the file itself"
            )
        return zeros


class GptqWriter(HalfScaleWriter):
    """The GPTQ v1 writer. An engine that knows only v1 would read a v2 file with every zero point off by one."""

    name = "gptq"
    elements = ("int4", "int8")

    def _config(self) -> dict[str, object]:
        default = Counter(spec.scheme.bits for spec in self.specs.values()).most_common(1)[0][0]
        head = any(module.rpartition(".")[2] == "lm_head" for module in self.specs)
        dynamic = self._dynamic(default)
        return {
            "quant_method": "gptq",
            "checkpoint_format": self.name,
            "bits": default,
            "group_size": self.group_size or -1,
            "sym": all(spec.scheme.symmetric for spec in self.specs.values()),
            "desc_act": any(spec.reordered for spec in self.specs.values()),
            "lm_head": head,
            **({"dynamic": dynamic} if dynamic else {}),
        }

    def _dynamic(self, default: int) -> dict[str, object]:
        """GPTQModel's `dynamic` rules for the modules, and vLLM's fusions of them, that are float or differ in bits."""
        bits_of = {module: self._stored_as(module) for module in (*self.floats, *self.specs)}
        rules = {}
        for layer, modules in fused_modules.expert_layers(bits_of).items():
            if len(distinct := {bits_of[module] for module in modules}) == 1:
                rules[rf"{re.escape(layer)}(\.|$)"] = distinct.pop()
                for module in modules:
                    del bits_of[module]
        for layer, modules in fused_modules.fused_layers(bits_of).items():
            if len(distinct := {bits_of[module] for module in modules}) == 1:
                bits_of.setdefault(layer, distinct.pop())
        rules |= {f"{re.escape(name)}$": width for name, width in bits_of.items() if width or name != "lm_head"}
        skipped: dict[str, object] = {f"-:{pattern}": {} for pattern, width in rules.items() if width is None}
        return skipped | {
            f"+:{pattern}": {"bits": width} for pattern, width in rules.items() if width not in (None, default)
        }

    def _rejections(self) -> Iterator[str]:
        yield from super()._rejections()
        asymmetric = not all(spec.scheme.symmetric for spec in self.specs.values())
        if any(spec.reordered for spec in self.specs.values()):
            yield "vLLM refuses GPTQ with act-order, and no other format holds it."
        elif asymmetric:
            yield "vLLM refuses asymmetric GPTQ, with zero points: for it, use the format compressed-tensors or awq."
        if asymmetric and self.name == "gptq":
            yield "GPTQModel refuses asymmetric GPTQ v1 that it did not write itself: for it, use the format gptq_v2."

    def _write(self, module: str, weight: Weight) -> dict[str, Tensor]:
        weight = self._prepare(module, weight)
        width = weight.scheme.bits
        if self.name == "gptq":
            weight = self._mirror_zero_points(weight)
        zeros = weight.zero_points() - (1 if self.name == "gptq" else 0)
        codes, g_idx = groups.split_g_idx(weight)
        return {
            "qweight": bits.pack(codes, width).T,
            "qzeros": bits.pack(zeros.T, width),
            "scales": weight.scales.T,
            "g_idx": g_idx,
        }

    def _mirror_zero_points(self, weight: Weight) -> Weight:
        """The weight with no zero point of 0, on which v1 readers disagree: q * s becomes ((max - q) - max) * -s."""
        if weight.zeros is None or weight.zeros.all():
            return weight
        self._note("groups whose zero point is 0 are stored mirrored, with a negative scale and the same values")
        mirrored = weight.zeros == 0
        flips = mirrored.to(torch.uint8) * weight.scheme.element_type.max_code
        codes = weight.codes ^ flips.repeat_interleave(weight.group_size, -1)
        scales = torch.where(mirrored, -weight.scales, weight.scales)
        return replace(weight, codes=codes, scales=scales, zeros=weight.zeros ^ flips)


class GptqV2Writer(GptqWriter):
    name = "gptq_v2"
