"""The reader of NVIDIA ModelOpt's FP8 and MXFP8 checkpoints, whose config may be in a file of its own."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from aoquant.core.weight import Weight
from aoquant.formats import known_keys
from aoquant.formats.fp8 import MX_BLOCK, Fp8
from aoquant.formats.module_tensors import FormatError, ModuleTensors
from aoquant.formats.quant_config import Settings, read_json

SIDE_FILE = "hf_quant_config.json"
_ALGORITHMS: dict[str, Mapping[str, object]] = {
    "FP8": {"activation_scheme": "static"},
    "FP8_PER_CHANNEL_PER_TOKEN": {"activation_scheme": "dynamic"},
    "MXFP8": {"weight_block_size": MX_BLOCK},
}


class ModelOpt(Fp8):
    method = "modelopt"
    harmless = known_keys.MODELOPT
    has_dynamic = False

    def __init__(self, settings: Settings) -> None:
        if (algorithm := settings.word("quant_algo").upper()) not in _ALGORITHMS:
            problem = f"quant_algo {algorithm!r:.60} is not read" if algorithm else "quant_algo is missing"
            raise settings.error(f"ModelOpt's {problem}. The algorithms are {', '.join(_ALGORITHMS)}.")
        super().__init__(settings.under(_ALGORITHMS[algorithm]))

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        if len(shape) == 3:
            raise FormatError(f"{stored.module} holds stacked experts, and ModelOpt's layout of those is not read")
        return super()._read(stored, shape)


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
