"""The reader of AutoRound's integer checkpoints, whose tensors are GPTQ's or AWQ's under a config of its own."""

from __future__ import annotations

import re
from collections.abc import Sequence

from aoquant.core.weight import Weight
from aoquant.formats import known_keys
from aoquant.formats.awq import Awq
from aoquant.formats.base import Format
from aoquant.formats.gptq import Gptq
from aoquant.formats.module_tensors import ModuleTensors
from aoquant.formats.quant_config import Settings
from aoquant.formats.regexes import Patterns

_LAYOUTS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_ROTATIONS = ("rotation_config", "rotation_configs", "spinquant_config", "hadamard_config")
_NAME = re.compile(r"\w+(\.\w+)*")


class AutoRound(Format):
    method = "auto-round"
    suffixes = Gptq.suffixes
    harmless = known_keys.AUTO_ROUND

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._default = _reader(settings)
        readers: dict[str, Format] = {}
        for key, values in settings.mapping("extra_config").items():
            own = settings.part(f"extra_config {key!r:.80}", values, self.harmless, inherit=True)
            if own.integer("bits", default=4) < 16:
                readers[key] = _reader(own)
            else:  # a float layer, whose other settings mean nothing
                own.ignore_rest()
        self._named = {key: reader for key, reader in readers.items() if _NAME.fullmatch(key)}
        # Where several patterns are found in a name, AutoRound takes the first.
        patterns = [key for key in readers if key not in self._named]
        self._matched = [readers[key] for key in patterns]
        self._searches = Patterns([f".*?(?:{key})" for key in patterns], settings)

    def for_module(self, module: str) -> Format:
        """The reader that `extra_config` gives a module by name, by pattern, or by the longest part of its name."""
        if module in self._named:
            return self._named[module]
        if found := self._searches.matching(module):
            return self._matched[found[0]]
        parts = module.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts), 0, -1) for start in range(stop))
        return self._named.get(max(filter(self._named.__contains__, runs), key=len, default=""), self._default)

    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        return self.for_module(stored.module)._shape(stored)

    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight:
        return self.for_module(stored.module)._read(stored, shape)


def _reader(settings: Settings) -> Format:
    for key in _ROTATIONS:
        if settings.raw(key):
            raise settings.error(f"a checkpoint with {key} is not read: it changes what the layers compute")
    if (kind := settings.word("data_type", default="int")) not in known_keys.AUTO_ROUND["data_type"]:
        raise settings.error(f"AutoRound's data_type {kind!r:.60} is not read, only int")
    symmetric = settings.flag("sym", default=True)
    # Only symmetric zero points show whether they are stored as GPTQ v1 or v2.
    packing = settings.word("packing_format", default="auto_round:auto_gptq" if symmetric else "")
    if packing not in _LAYOUTS:
        problem = f"packing_format {packing!r:.60} is not read" if packing else "packing_format is missing"
        raise settings.error(f"AutoRound's {problem}. The formats are {', '.join(_LAYOUTS)}.")
    if _LAYOUTS[packing] == "awq":
        return Awq(settings.under({"zero_point": not symmetric}))
    return Gptq(settings.under({"checkpoint_format": _LAYOUTS[packing], "sym": symmetric}))
