"""The reader of NVIDIA ModelOpt's FP8, MXFP8 and NVFP4 checkpoints, whose config may be in a file of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits, groups, known_keys, nvfp4
from aoquant.formats.fp8 import MX_BLOCK, Fp8
from aoquant.formats.module_tensors import FLOATS, FormatError, ModuleTensors
from aoquant.formats.quant_config import Settings, read_json

SIDE_FILE = "hf_quant_config.json"
_ALGORITHMS: dict[str, Mapping[str, object]] = {
    "FP8": {"activation_scheme": "static"},
    "FP8_PER_CHANNEL_PER_TOKEN": {"activation_scheme": "dynamic"},
    "MXFP8": {"weight_block_size": MX_BLOCK},
    "FP8_PB_WO": {"weight_block_size": (128, 128)},
    "NVFP4": {},
    "W4A16_NVFP4": {},
}
_MIXED = "MIXED_PRECISION"


class _Algorithm(Fp8):
    """The reader of the layers of one `quant_algo`."""

    def __init__(self, settings: Settings, name: str) -> None:
        if name not in _ALGORITHMS:
            problem = f"quant_algo {name!r:.60} is not read" if name else "quant_algo is missing"
            raise settings.error(f"ModelOpt's {problem}. The algorithms are {', '.join(_ALGORITHMS)} and {_MIXED}.")
        super().__init__(settings.under(_ALGORITHMS[name]))
        self.name = name
        if name == "NVFP4":
            self._note_weight_only("fp4")

    def _is_nvfp4(self, stored: ModuleTensors) -> bool:
        return self.name.endswith("NVFP4")

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        if stored.peek("weight").ndim != 3:
            return super()._shape(stored)
        experts, k, n = stored.peek("weight").shape
        return experts, n, k * 2 if self._is_nvfp4(stored) else k

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        return self._read_stack(stored, *shape) if len(shape) == 3 else super()._read(stored, shape)

    def _read_stack(self, stored: ModuleTensors, experts: int, n: int, k: int) -> Weight:
        """Llama 4's and gpt-oss's experts: packed along the inputs, then transposed, with one tensor scale for all."""
        layout = f"ModelOpt's {self.name} layout of {experts} stacked experts of shape {[n, k]}"

        def transposed(suffix: str, length: int, dtype: torch.dtype) -> Tensor:
            return stored.take(suffix, (experts, length, n), (dtype,), layout).mT.contiguous()

        def scalar(suffix: str) -> Tensor:
            return stored.take(suffix, (1,) * stored.peek(suffix).ndim, FLOATS, layout).reshape(()).float()

        if self._is_nvfp4(stored):
            codes = bits.unpack(transposed("weight", groups.count(k, 2), torch.uint8), 4, k)
            scales = transposed("weight_scale", groups.count(k, nvfp4.NVFP4.group_size), torch.float8_e4m3fn)
            return nvfp4.weight(codes, scales, scalar("weight_scale_2"))
        if self.name != "FP8":
            raise FormatError(f"{stored.module} holds stacked experts, which are read as NVFP4 or FP8, not {self.name}")
        codes = transposed("weight", k, torch.float8_e4m3fn).view(torch.uint8)
        return Weight(Scheme("fp8"), codes, scalar("weight_scale").repeat(experts, n, 1))


class ModelOpt(Fp8):
    method = "modelopt"
    harmless = known_keys.MODELOPT
    has_dynamic = False
    stacks_are_transposed = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._by_module: dict[str, str] = {}
        names = [settings.word("quant_algo").upper()]
        if names == [_MIXED]:
            for module, values in settings.mapping("quantized_layers").items():
                self._by_module[module] = settings.part(module, values, self.harmless).word("quant_algo").upper()
            if not (names := sorted(set(self._by_module.values()))):
                raise settings.error(f"ModelOpt's {_MIXED} needs quantized_layers, which is missing")
        self._algorithms = {name: _Algorithm(settings, name) for name in names}
        self.block = next((each.block for each in self._algorithms.values() if each.block), None)

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        return self._candidates(stored)[0]._shape(stored)

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        errors = []
        for algorithm in self._candidates(stored):
            try:
                weight = algorithm._read(stored, shape)
            except FormatError as error:
                errors.append(error)
                continue
            for note in algorithm.notes:
                self._note(note)
            return weight
        raise errors[0]

    def _candidates(self, stored: ModuleTensors) -> list[_Algorithm]:
        """The module's own algorithm. A config may name layers as an engine does, and then the tensors decide."""
        if own := self._by_module.get(stored.module):
            return [self._algorithms[own]]
        is_packed = stored.peek("weight").dtype == torch.uint8
        return sorted(self._algorithms.values(), key=lambda each: each._is_nvfp4(stored) != is_packed)


def describes(config: Mapping[str, object]) -> bool:
    """Whether a quantization config is ModelOpt's. Older releases write no `quant_method`."""
    method = Settings({"config.json": config}).word("quant_method")
    return method == ModelOpt.method or (not method and "quant_algo" in flattened(config))


def flattened(config: Mapping[str, object]) -> Mapping[str, object]:
    """A config with the settings that ModelOpt nests under `quantization` brought to the top."""
    nested = config.get("quantization")
    return {**config, "quantization": None, **nested} if isinstance(nested, Mapping) else config


def side_file(folder: Path) -> dict[str, object]:
    """The settings in a folder's side file, by the file's name, or nothing if it has none."""
    if not (folder / SIDE_FILE).is_file():
        return {}
    return {SIDE_FILE: {**flattened(read_json(folder / SIDE_FILE)), "quant_method": ModelOpt.method}}
