"""What every checkpoint format offers: a `Format` reads, and a `Writer` writes.

Both see one module at a time, as a mapping from suffix to tensor: `{"qweight": ..., "scales": ...}` for the keys
`<module>.qweight` and `<module>.scales`. A module's `bias` is an ordinary float tensor, and is not their business.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from aoquant.formats.stored import FormatError, Stored
from aoquant.scheme import Scheme
from aoquant.weight import Weight

_ACTIVATIONS = "static activation scales are not used"
_KV_CACHE = "KV-cache scales are not used: the cache stays in float"
_UNUSED = {
    **dict.fromkeys(("input_scale", "input_zero_point", "activation_scale", "act_scale"), _ACTIVATIONS),
    **dict.fromkeys(("output_scale", "output_zero_point"), _ACTIVATIONS),
    **dict.fromkeys(("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale"), _KV_CACHE),
    **dict.fromkeys(("k_zero_point", "v_zero_point", "q_zero_point"), _KV_CACHE),
}


class Spec(Protocol):
    """A weight without its values, such as `QuantTensor.spec`."""

    @property
    def scheme(self) -> Scheme: ...
    @property
    def out_features(self) -> int: ...
    @property
    def in_features(self) -> int: ...
    @property
    def scale_dtype(self) -> torch.dtype: ...
    @property
    def reordered(self) -> bool: ...


class Format(ABC):
    """One checkpoint's layout, built from its config.

    Group the checkpoint's keys with `split`, drop those that are `unused`, and `read` each module that `is_quantized`.
    """

    method: ClassVar[str]  # awq, gptq, compressed-tensors, fp8 or mxfp4
    suffixes: ClassVar[frozenset[str]]  # of every tensor that `read` may take
    # A module that holds this tensor alone is an activation, and its output must be DIVIDED by it.
    divisor_suffix: ClassVar[str | None] = None

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.notes: list[str] = []  # sentences for the report; `read` may add to them

    def split(self, key: str) -> tuple[str, str]:
        """A checkpoint key as its module and its suffix."""
        module, _, suffix = key.rpartition(".")
        return module, suffix

    def unused(self, key: str) -> str | None:
        """Why the tensor of this key is left out on purpose, for the report, or None if it is not."""
        suffix = self.split(key)[1]
        return _UNUSED.get(suffix.removeprefix("gate_up_proj_").removeprefix("down_proj_"))

    def is_quantized(self, dtypes: Mapping[str, torch.dtype]) -> bool:
        """Whether a module with these tensors (suffix to dtype) is quantized, even if some are missing."""
        if dtypes.keys() & self.suffixes - {"weight", self.divisor_suffix}:
            return True
        return "weight" in dtypes and (dtypes["weight"].itemsize == 1 or not dtypes["weight"].is_floating_point)

    def read(self, module: str, tensors: Mapping[str, Tensor], shape: Sequence[int] | None = None) -> Weight:
        """Exactly the module's codes, zero points and scales, on the tensors' device, or a `FormatError`.

        `module` is the name in the checkpoint. `shape` is what the model expects, `[N, K]`, or `[E, N, K]` for stacked
        experts, with outputs first also for a `Conv1D`; None takes it from the tensors. `tensors` may include `bias`
        and unused ones. Any other that the layout has no place for is an error. The result may share their memory.
        """
        own = {key: value for key, value in tensors.items() if key != "bias" and not self.unused(f"{module}.{key}")}
        stored = Stored(module, own)
        shape = tuple(self._shape(stored) if shape is None else shape)
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise FormatError(f"{module} is quantized, but its weight of shape {list(shape)} is no matrix")
        weight = self._read(stored, shape)
        stored.check_all_taken()
        return weight

    def _note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    @abstractmethod
    def _shape(self, stored: Stored) -> Sequence[int]:
        """The weight's shape, as far as the tensors tell."""

    @abstractmethod
    def _read(self, stored: Stored, shape: tuple[int, ...]) -> Weight: ...


class Writer(ABC):
    """One model's plan for a format. Making it refuses whatever the specs show that the format cannot hold."""

    name: ClassVar[str]

    def __init__(self, specs: Mapping[str, Spec], dtype: torch.dtype, floats: Collection[str]) -> None:
        self.specs = dict(specs)
        self.dtype = dtype
        self.floats = list(floats)
        self.notes: list[str] = []  # sentences for whoever saves; `write` may add to them

    @property
    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The value of `quantization_config` in config.json."""

    def write(self, module: str, weight: Weight) -> dict[str, Tensor]:
        """One `[N, K]` weight as contiguous tensors by suffix, or a `FormatError` if a value would change."""
        spec = self.specs[module]
        if (
            weight.scheme != spec.scheme
            or weight.codes.shape != (spec.out_features, spec.in_features)
            or (weight.order is not None and not spec.reordered)
        ):
            raise ValueError(f"{module} is not the weight that was planned for")
        return {suffix: tensor.contiguous() for suffix, tensor in self._write(module, weight).items()}

    def _note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    @abstractmethod
    def _write(self, module: str, weight: Weight) -> dict[str, Tensor]: ...
