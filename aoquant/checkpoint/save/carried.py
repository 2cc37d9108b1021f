"""Carried tensors: those of a model's checkpoint that its class does not use, such as a draft (MTP) layer."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from aoquant import formats
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.models.origin import Origin
from aoquant.utils.wording import some

_DRAFT_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")


class Carried:
    """The tensors that an export takes over from the source checkpoint, beside the model's own.

    A float tensor is copied. A quantized layer is repacked in the export's format if the model has layers of its
    scheme, which shows that the format holds it, and is dequantized if not.
    """

    def __init__(self, model: Any, origin: Origin | None, taken: Collection[str], schemes: Collection[Scheme]) -> None:
        """`taken` has the keys and quantized modules that the model itself writes."""
        self.model, self.origin = model, origin
        self.specs: dict[str, Spec] = {}
        self.linears: list[str] = []  # the float modules that an engine could take for quantized
        self.nbytes = 0  # of the float tensors
        self.warnings: list[str] = []
        self._copied: list[str] = []
        self._packed: dict[str, dict[str, str]] = {}
        self._dropped: list[str] = []
        if origin is not None:
            self._choose(origin, taken, schemes)
        elif model.name_or_path:
            self.warnings.append(
                f"the safetensors files that the model was loaded from were not found in {model.name_or_path}, so any "
                f"tensors there that {type(model).__name__} does not use, such as a draft (MTP) layer, are not saved. "
                "To keep them, load with aoquant.load, and leave the files in place until the model is saved."
            )

    def _choose(self, origin: Origin, taken: Collection[str], schemes: Collection[Scheme]) -> None:
        for module, keys, quantized in origin.unused():
            if quantized and module not in taken:
                self._add_quantized(origin, module, keys, schemes)
            elif module not in taken:
                self._copied += [key for key in keys.values() if key not in taken]
            elif not origin.format:  # engines would take them for part of the quantized layer
                self.warnings.append(f"{some(keys.values())} is not saved: the model does not use it in that layer.")
        for key in self._copied:
            entry = origin.files.entries[key]
            self.nbytes += entry.nbytes
            if (len(entry.shape) == 2 and key.endswith(".weight")) or (len(entry.shape) == 3 and ".experts." in key):
                self.linears.append(key.removesuffix(".weight"))
        if floats := [module for module in self._packed if module not in self.specs]:
            self.linears += floats
            self.warnings.append(
                f"{some(floats)}, which the model does not use, is saved dequantized, as no other layer has its scheme."
            )
        if self._dropped:
            self.warnings.append(
                f"{some(self._dropped)}, which the model does not use, cannot be read and is not saved."
            )

    def _add_quantized(self, origin: Origin, module: str, keys: dict[str, str], schemes: Collection[Scheme]) -> None:
        try:
            weight = origin.weight(module, keys)
        except formats.FormatError:
            weight = None
        if weight is None or weight.codes.ndim != 2:  # only a model could say how stacked experts are laid out
            self._dropped.append(module)
            return
        self._packed[module] = keys
        self._copied += [keys["bias"]] if "bias" in keys else []
        if weight.scheme in schemes:
            self.specs[module] = Spec.of(weight)

    def __iter__(self) -> Iterator[tuple[str, Tensor | Weight]]:
        """Each float tensor with its key, and each of `specs` with its module."""
        if (origin := self.origin) is None:
            return
        for key in self._copied:
            yield key, origin.files.read(key)
        for module, keys in self._packed.items():
            weight = origin.weight(module, keys)
            yield (
                (module, weight) if module in self.specs else (f"{module}.weight", weight.dequantize(self.model.dtype))
            )

    def clear_lost_drafts(self, config: Any) -> None:
        """Zero the config's count of draft (MTP) layers if the export has lost them."""
        if self.origin is None:
            lost = bool(self.model.name_or_path)
        else:
            lost = bool(self._dropped) or self.origin.has_fewer_layers
        names = (*self.model.state_dict(), *self._copied) if lost else ()
        if lost and not any("mtp" in name for name in names):
            for part in (config, config.get_text_config()):
                vars(part).update({key: 0 for key in _DRAFT_COUNTS if vars(part).get(key)})
