"""GPTQ: codes packed along the input, zero points along the output, and `g_idx` for act-order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from aoquant.formats import bits, groups, names
from aoquant.formats.base import Format
from aoquant.formats.half import HalfScaleWriter
from aoquant.formats.settings import Settings
from aoquant.formats.stored import FLOATS, Stored
from aoquant.scheme import Scheme
from aoquant.weight import Weight

_WORDS = (torch.int32,)
# v1 subtracts this from each word of zero points. A 0 borrows from its neighbour, so it is added back by the word.
_ONES = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class _Options:
    bits: int = 4
    group_size: int | None = 128
    symmetric: bool | None = None  # None where the config does not say
    act_order: bool | None = None

    def updated(self, settings: Settings) -> _Options:
        width = settings.integer("bits", "w_bit", "wbits", default=self.bits)
        if width not in _ONES:
            raise settings.error(f"GPTQ is read at 4 and 8 bits, not {width}")
        symmetric = settings.flag("sym") if "sym" in settings else self.symmetric
        act_order = settings.flag("desc_act") if "desc_act" in settings else self.act_order
        return _Options(width, settings.group_size(default=self.group_size), symmetric, act_order)


class Gptq(Format):
    method = "gptq"
    suffixes = frozenset({"qweight", "qzeros", "scales", "g_idx"})

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        version = settings.word("checkpoint_format", "format", default="gptq")
        if settings.flag("is_marlin_format"):
            version = "marlin"
        if version not in ("gptq", "gptq_v2"):
            raise settings.error(f"GPTQ's {version!r} layout is not read. The layouts are gptq and gptq_v2.")
        if (word := settings.word("pack_dtype", default="int32").removeprefix("torch.")) != "int32":
            raise settings.error(f"GPTQ is read from int32 words, but pack_dtype is {word}")
        for key in ("rotation", "adapter"):
            if settings.raw(key):
                raise settings.error(f"a GPTQ checkpoint with {key} is not read: it changes what the layers compute")
        self.v1 = version == "gptq"
        self.static_groups = settings.flag("static_groups")
        self.borrows = "gptqmodel" in str(settings.raw("meta")).lower()
        self.options = _Options().updated(settings)
        self.overrides: list[tuple[re.Pattern[str], _Options]] = []
        for key, values in settings.mapping("dynamic").items():
            own = self.options
            if not key.startswith("-:"):
                own = own.updated(Settings({f"{settings.where}, dynamic {key!r}": values or {}}))
            self.overrides.append((names.compile_pattern(re.sub("^[+-]:", "", key), settings), own))

    def _options(self, module: str) -> _Options:
        return next((options for pattern, options in self.overrides if pattern.match(module)), self.options)

    def _shape(self, stored: Stored) -> Sequence[int]:
        words, n = stored.peek("qweight", 2).shape[-2:]
        return n, words * 32 // self._options(stored.module).bits

    def _read(self, stored: Stored, shape: tuple[int, ...]) -> Weight:
        options = self._options(stored.module)
        layout = f"GPTQ's layout of {groups.describe(shape, options.bits, options.group_size)}"
        if len(shape) != 2:
            raise stored.error("qweight", f"cannot be {layout}: GPTQ stores each expert as a module of its own")
        n, k = shape
        count = groups.count(k, options.group_size)
        words = stored.take("qweight", (bits.words_for(k, options.bits), n), _WORDS, layout)
        scales = stored.take("scales", (count, n), FLOATS, layout).T.contiguous()
        zeros = self._zeros(stored, stored.take("qzeros", (count, bits.words_for(n, options.bits)), _WORDS, layout), n)
        scheme = Scheme("int4" if options.bits == 4 else "int8", options.group_size, symmetric=zeros is None)
        weight = Weight(scheme, bits.unpack(words.T, options.bits, k), scales, zeros)
        if "g_idx" in stored or (options.act_order and count > 1 and not self.static_groups):
            weight = groups.apply_g_idx(stored, "g_idx", weight)
        if weight.order is not None and options.act_order is False:
            raise stored.error("g_idx", "is in act-order, but the config says that desc_act is false. Set it to true.")
        return weight

    def _zeros(self, stored: Stored, words: Tensor, n: int) -> Tensor | None:
        """`[N, G]` zero points, or None if the weight is symmetric."""
        options = self._options(stored.module)
        zeros = bits.unpack(words + _ONES[options.bits] if self.v1 else words, options.bits, n).T.contiguous()
        middle = 1 << options.bits - 1
        if options.symmetric is not False:
            if (zeros == middle).all():
                return None
            if (zeros == (middle + 1 if self.v1 else middle - 1)).all():
                said, found = ("gptq", "gptq_v2") if self.v1 else ("gptq_v2", "gptq")
                raise stored.error(
                    "qzeros", f"is stored as {found}, but the config means {said}. Set checkpoint_format to {found!r}."
                )
            if options.symmetric:
                raise stored.error(
                    "qzeros", "holds zero points, but the config says that sym is true. Set it to false."
                )
        if self.v1 and not self.borrows and (words >> 32 - 2 * options.bits == -1).any():
            self._note(
                "some GPTQ v1 zero points are 0. If AutoGPTQ packed them, it overwrote their neighbours, "
                "and those few groups are wrong in the file itself"
            )
        return zeros


class GptqWriter(HalfScaleWriter):
    """Writes v1, because an engine that knows only v1 reads a v2 file with every zero point off by one."""

    name = "gptq"
    elements = ("int4", "int8")

    def _config(self) -> dict[str, Any]:
        usual = Counter(spec.scheme.bits for spec in self.specs.values()).most_common(1)[0][0]
        others = {module: spec.scheme.bits for module, spec in self.specs.items() if spec.scheme.bits != usual}
        head = any(module.rpartition(".")[2] == "lm_head" for module in self.specs)
        dynamic: dict[str, Any] = {f"-:{re.escape(name)}$": {} for name in self.floats if name != "lm_head"}
        dynamic |= {f"+:{re.escape(module)}$": {"bits": width} for module, width in others.items()}
        return {
            "quant_method": "gptq",
            "checkpoint_format": self.name,
            "bits": usual,
            "group_size": self.group_size or -1,
            "sym": all(spec.scheme.symmetric for spec in self.specs.values()),
            "desc_act": any(spec.reordered for spec in self.specs.values()),
            "lm_head": head,
            **({"dynamic": dynamic} if dynamic else {}),
        }

    def _write(self, module: str, weight: Weight) -> dict[str, Tensor]:
        weight = self._prepare(module, weight)
        width = weight.scheme.bits
        if self.name == "gptq":
            weight = self._without_zero(weight)
        if not weight.scheme.symmetric and weight.order is None:
            self._note("vLLM refuses GPTQ files with zero points, as these have: for it, use format compressed-tensors")
        zeros = weight.zero_points() - (1 if self.name == "gptq" else 0)
        codes, g_idx = groups.split_g_idx(weight)
        return {
            "qweight": bits.pack(codes, width).T,
            "qzeros": bits.pack(zeros.T, width),
            "scales": weight.scales.T,
            "g_idx": g_idx,
        }

    def _without_zero(self, weight: Weight) -> Weight:
        """v1 has no zero point of 0 that engines agree on. Such a group is mirrored: q * s is (top - q - top) * -s."""
        if weight.zeros is None or weight.zeros.all():
            return weight
        self._note("groups whose zero point is 0 are stored mirrored, with a negative scale and the same values")
        mirrored = weight.zeros == 0
        flips = mirrored.to(torch.uint8) * ((1 << weight.scheme.bits) - 1)
        codes = weight.codes ^ flips.repeat_interleave(weight.group_size, -1)
        scales = torch.where(mirrored, -weight.scales, weight.scales)
        return replace(weight, codes=codes, scales=scales, zeros=weight.zeros ^ flips)


class GptqV2Writer(GptqWriter):
    name = "gptq_v2"
