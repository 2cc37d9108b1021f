"""AutoAWQ's four layouts. All are read; gemm, which is the one that other engines take, is written."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.formats import bits, fused_modules, groups, known_keys
from aoquant.formats.base import Format
from aoquant.formats.fp16_scales import HalfScaleWriter
from aoquant.formats.module_tensors import FLOATS, ModuleTensors
from aoquant.formats.quant_config import Settings

_REVERSE_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of an int32 that holds each of eight output channels
_VERSIONS = ("gemm", "gemv", "gemv_fast", "marlin")
_GEMM_KERNELS = ("exllama", "ipex")  # transformers wrote these as the version, over gemm tensors
_WORDS = (torch.int32,)
_Unpacked = tuple[Tensor, Tensor, Tensor | None]  # codes [N, K], scales [N, G], zeros [N, G]


class Awq(Format):
    method = "awq"
    suffixes = frozenset({"qweight", "qzeros", "scales"})
    divisor_suffix = "scales"
    harmless = known_keys.AWQ
    has_dynamic = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        version = settings.word("version") or settings.word("format", "checkpoint_format", default="gemm")
        if settings.word("backend") == "llm_awq":
            version = "llm-awq"
        self.version = "gemm" if version in _GEMM_KERNELS else version.replace("gemvfast", "gemv_fast")
        if self.version not in _VERSIONS:
            raise settings.error(f"AWQ's {version!r} layout is not read. The layouts are {', '.join(_VERSIONS)}.")
        if (num_bits := settings.integer("bits", "w_bit", "wbits", default=4)) != 4:
            raise settings.error(f"AWQ is read at 4 bits, not {num_bits}")
        settings.require_int32_words()
        zero_point = settings.flag("zero_point", default=self.version != "marlin")
        if zero_point and self.version == "marlin":
            raise settings.error("zero_point is true, but AWQ's marlin layout has no zero points")
        self.scheme = Scheme("int4", settings.group_size(default=128), symmetric=not zero_point)

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        rows, columns = stored.peek("qweight", 2).shape[-2:]
        return {
            "gemm": (columns * 8, rows),
            "gemv": (rows, columns * 8),
            "gemv_fast": (rows * 4, columns),
            "marlin": (columns // 2, rows * 16),
        }[self.version]

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        layout = f"AWQ's {self.version} layout of {groups.describe(shape, 4, self.scheme.group_size)}"
        read, tile = {
            "gemm": (self._gemm, (8, 1)),
            "gemv": (self._gemv, (1, 8)),
            "gemv_fast": (self._gemv_fast, (4, 64)),
            "marlin": (self._marlin, (64, 16)),
        }[self.version]
        if len(shape) != 2 or shape[0] % tile[0] or shape[1] % tile[1]:
            raise stored.error("qweight", f"cannot be {layout}, which is a matrix of {tile[0]} by {tile[1]} tiles")
        codes, scales, zeros = read(stored, shape[0], shape[1], groups.count(shape[1], self.scheme.group_size), layout)
        if zeros is not None and self.scheme.symmetric:
            if ((zeros != 8) & (scales != 0)).any():
                raise stored.error("qzeros", "holds zero points, but the config says that zero_point is false")
            zeros = None
        return Weight(self.scheme, codes, scales.contiguous(), zeros)

    def _has_zeros(self, stored: ModuleTensors) -> bool:
        return "qzeros" in stored or not self.scheme.symmetric

    def _gemm(self, stored: ModuleTensors, n: int, k: int, num_groups: int, layout: str) -> _Unpacked:
        codes = _unpack_outputs(stored.take("qweight", (k, n // 8), _WORDS, layout))
        scales = stored.take("scales", (num_groups, n), FLOATS, layout).T
        if not self._has_zeros(stored):
            return codes, scales, None
        return codes, scales, _unpack_outputs(stored.take("qzeros", (num_groups, n // 8), _WORDS, layout))

    def _gemv(self, stored: ModuleTensors, n: int, k: int, num_groups: int, layout: str) -> _Unpacked:
        codes = bits.unpack(stored.take("qweight", (n, k // 8), _WORDS, layout), 4)
        padded = self._padded(num_groups)
        scales = _unpadded(stored, stored.take("scales", (n, padded), FLOATS, layout), num_groups, layout)
        if not self._has_zeros(stored):
            return codes, scales, None
        return codes, scales, bits.unpack(stored.take("qzeros", (n, padded // 8), _WORDS, layout), 4, num_groups)

    def _gemv_fast(self, stored: ModuleTensors, n: int, k: int, num_groups: int, layout: str) -> _Unpacked:
        nibbles = bits.unpack(stored.take("qweight", (n // 4, k), (torch.int16,), layout), 4)
        # Four rows are interleaved, 64 inputs at a time. In each 32, input 8c + 2a + b is at index 8a + 4b + c.
        codes = nibbles.view(n // 4, k // 64, 4, 2, 8, 4).permute(0, 2, 1, 3, 5, 4).reshape(n, k)
        padded = self._padded(num_groups)
        scales = _unpadded(stored, stored.take("scales", (padded, n), FLOATS, layout).T, num_groups, layout)
        if not self._has_zeros(stored):
            return codes, scales, None
        offsets = stored.take("qzeros", (padded, n), FLOATS, layout).T[:, :num_groups]  # -zeros * scales, rounded
        zeros = (-offsets.float() / scales).nan_to_num_(0).round_().clamp_(0, 15)
        if ((zeros * scales + offsets).abs() > scales.abs().float() / 8).any():
            raise stored.error("qzeros", "is not a whole zero point from 0 to 15 times the scale, as gemv_fast's is")
        return codes, scales, zeros.to(torch.uint8).contiguous()

    def _marlin(self, stored: ModuleTensors, n: int, k: int, num_groups: int, layout: str) -> _Unpacked:
        nibbles = bits.unpack(stored.take("qweight", (k // 16, 2 * n), _WORDS, layout), 4)
        # Axes (r, c, t, u, j, x, y, z) hold input 16r + 8z + 2u + x of output 64c + 16j + 8y + t.
        codes = nibbles.view(k // 16, n // 64, 8, 4, 4, 2, 2, 2).permute(1, 4, 6, 2, 0, 7, 3, 5).reshape(n, k)
        scales = stored.take("scales", (num_groups, n), FLOATS, layout)
        runs = scales.reshape(-1, 8, 8, 1) if num_groups > 1 else scales.reshape(-1, 4, 4, 2)
        return codes, runs.transpose(1, 2).reshape(num_groups, n).T, None

    def _padded(self, num_groups: int) -> int:
        """The number of groups per row after the gemv layouts pad to 1024 inputs, and to a whole int32 of zeros."""
        multiple = 1024 // min(self.scheme.group_size or 128, 128)
        return groups.count(num_groups, multiple) * multiple


def _unpadded(stored: ModuleTensors, scales: Tensor, num_groups: int, layout: str) -> Tensor:
    # Padding hides a wrong group size from the shapes, so look at where it starts.
    if scales[:, num_groups:].any() or (scales.any() and not scales[:, num_groups - 1].any()):
        raise stored.error("scales", f"does not hold the {num_groups} scales a row of {layout}. Check its group_size.")
    return scales[:, :num_groups]


def _unpack_outputs(words: Tensor) -> Tensor:
    """`[K, N / 8]` words as `[N, K]` codes."""
    words = words.T.contiguous()
    codes = words.new_empty((len(words), 8, words.shape[1]), dtype=torch.uint8)
    for output, nibble in enumerate(_REVERSE_AWQ_ORDER):
        codes[:, output] = words >> 4 * nibble
    return codes.bitwise_and_(15).flatten(0, 1)


def _pack_outputs(codes: Tensor) -> Tensor:
    words = codes.new_zeros((len(codes) // 8, codes.shape[1]), dtype=torch.int32)
    for output, nibble in enumerate(_REVERSE_AWQ_ORDER):
        words |= codes[output::8].int() << 4 * nibble
    return words.T


class AwqWriter(HalfScaleWriter):
    name = "awq"
    elements = ("int4",)

    def __init__(self, specs: Mapping[str, Spec], dtype: torch.dtype, floats: Collection[str]) -> None:
        super().__init__(specs, dtype, floats)
        for module, spec in specs.items():
            if spec.reordered:
                raise self._refuse(module, "it has no place for act-order")
            if module.rpartition(".")[2] == "lm_head":
                raise self._refuse(module, "engines take the output head of an AWQ model to be float")

    def _config(self) -> dict[str, object]:
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": self.group_size or -1,
            "zero_point": True,  # engines have no symmetric gemm, so symmetric weights store a zero point of 8
            "modules_to_not_convert": self._skip_list() or None,
        }

    def _skip_list(self) -> list[str]:
        """`modules_to_not_convert`: names within the block, as AutoAWQ matches them, unless that is ambiguous."""
        quantized = "\n".join(self.specs)
        names = []
        # vLLM looks for the entries within the name of the whole MoE layer.
        layers = fused_modules.expert_layers(self.floats)
        whole = {module: layer for layer, modules in layers.items() if layer not in quantized for module in modules}
        for module in dict.fromkeys(whole.get(module, module) for module in self.floats):
            parts = module.split(".")
            start = next((index + 1 for index, part in enumerate(parts[:-1]) if part.isdigit()), 0)
            short = ".".join(parts[start:])
            names.append(module if short in quantized else short)
        return list(dict.fromkeys(names))

    def _write(self, module: str, weight: Weight) -> dict[str, Tensor]:
        weight = self._prepare(module, weight)
        codes, zeros = _pack_outputs(weight.codes), _pack_outputs(weight.zero_points())
        return {"qweight": codes, "qzeros": zeros, "scales": weight.scales.T}
