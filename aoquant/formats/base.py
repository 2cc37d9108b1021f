"""The interfaces of a checkpoint format: a `Format` reads, and a `Writer` writes.

Both see one module at a time, as a mapping from suffix to tensor: `{"qweight": ..., "scales": ...}` for the keys
`<module>.qweight` and `<module>.scales`. A module's `bias` is an ordinary float tensor, which neither handles.
"""

from __future__ import annotations

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from aoquant.core.elements import ScaleFormat, has_fp8
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.formats import fused_modules, known_keys
from aoquant.formats.module_tensors import FormatError, ModuleTensors
from aoquant.formats.quant_config import Settings
from aoquant.formats.regexes import Patterns

_ACTIVATIONS = "static activation scales are not used"
_KV_CACHE = "KV-cache scales are not used: the cache stays in float"
_UNUSED = {
    **dict.fromkeys(("input_scale", "input_zero_point", "activation_scale", "act_scale"), _ACTIVATIONS),
    **dict.fromkeys(("input_global_scale", "output_scale", "output_zero_point"), _ACTIVATIONS),
    **dict.fromkeys(("act_quant_scale", "act_quant_zero_point", "act_per_tensor_scale"), _ACTIVATIONS),
    **dict.fromkeys(("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale"), _KV_CACHE),
    **dict.fromkeys(("k_zero_point", "v_zero_point", "q_zero_point"), _KV_CACHE),
}
_CAST_ERROR = 2.0**-7  # of the largest scale: twice bfloat16's rounding
_NEGLIGIBLE_SCALE = 2.0**-100  # a row of zeros has a scale like this, and any other would do


class Format(ABC):
    """The reader of one checkpoint's layout, built from its quantization config.

    Group the checkpoint's keys with `split`, drop those that are `unused`, and `read` each module that `is_quantized`.
    """

    method: ClassVar[str]  # its `quant_method`
    suffixes: ClassVar[frozenset[str]]  # of every tensor that `read` may take
    # A module that holds only this tensor is AWQ's ScaledActivation, whose output is divided by it.
    divisor_suffix: ClassVar[str | None] = None
    harmless: ClassVar[known_keys.Harmless] = {}  # config keys that need no reading, besides `known_keys.COMMON`
    has_dynamic: ClassVar[bool] = False  # whether its config may have GPTQModel's `dynamic` rules
    # Whether keys such as `experts.down_proj_scale` follow the axes of the model's parameter, and not `[E, N, K]`
    stacks_follow_model: ClassVar[bool] = False
    # Whether stacked experts are `[E, K, N]`, and are written only for models that hold them so
    stacks_are_transposed: ClassVar[bool] = False

    def __init__(self, settings: Settings) -> None:
        self.expects_tensors = True  # False where the config quantizes no weight, only the KV cache
        self.notes: list[str] = []  # sentences for the report; `read` may add to them
        self.unread: list[str] = []  # the config's settings that are unknown, and so not followed
        self.metadata: Mapping[str, str] = {}  # of the safetensors headers
        self._patterns = Patterns([], settings)
        self._overrides: list[Format] = []
        for key in ("rotation", "adapter"):
            if settings.raw(key):
                raise settings.error(f"a checkpoint with {key} is not read: it changes what the layers compute")
        if (width := settings.integer("act_bits", default=16)) < 16:
            self._note_weight_only(f"{width}-bit")
        if any([settings.raw("kv_cache_scheme"), settings.raw("static_kv_dtype")]):
            self._note(_KV_CACHE)

    @classmethod
    def from_settings(cls, settings: Settings) -> Format:
        """The format with its `dynamic` rules, each of which overrides settings for the modules that it matches."""
        format, harmless = cls(settings), {**known_keys.COMMON, **cls.harmless}
        rules = settings.mapping("dynamic") if cls.has_dynamic else {}
        format._patterns = Patterns([re.sub("^[+-]:", "", key) for key in rules], settings)
        for key, values in rules.items():
            own = format
            if values and not key.startswith("-:"):
                own = cls(settings.part(f"dynamic {key!r:.80}", values, harmless, inherit=True))
            format._overrides.append(own)
        format.unread = list(dict.fromkeys(settings.unread(harmless)))
        return format

    def for_module(self, module: str) -> Format:
        """The format under the first `dynamic` rule that matches the module, or this one."""
        return next((self._overrides[index] for index in self._patterns.matching(module)), self)

    def split(self, key: str) -> tuple[str, str]:
        """A checkpoint key as its module and its suffix."""
        module, _, suffix = key.rpartition(".")
        return module, suffix

    def can_cut_at(self, module: str, row: int) -> bool:
        """Whether no block of scales and no word of zero points spans the rows on both sides of this one's start."""
        return True

    def has_tensors(self, keys: Collection[str]) -> bool:
        """Whether any of a checkpoint's keys is for a quantized tensor of this format."""
        own = self.suffixes - {"weight"}
        return any(self.split(key)[1] in own for key in keys)

    def unused(self, key: str) -> str | None:
        """Why the tensor of this key is left out on purpose, for the report, or None if it is not."""
        return _UNUSED.get(self.split(key)[1])

    def is_quantized(self, dtypes: Mapping[str, torch.dtype]) -> bool:
        """Whether a module with these tensors (suffix to dtype) is quantized, even if some are missing."""
        if dtypes.keys() & self.suffixes - {"weight", self.divisor_suffix}:
            return True
        return "weight" in dtypes and (dtypes["weight"].itemsize == 1 or not dtypes["weight"].is_floating_point)

    def read(self, module: str, tensors: Mapping[str, Tensor], shape: Sequence[int] | None = None) -> Weight:
        """The module's exact codes, zero points and scales, on the tensors' device, or a `FormatError`.

        `module` is the name in the checkpoint. `shape` is what the model expects, `[N, K]`, or `[E, N, K]` for stacked
        experts, with outputs first also for a `Conv1D`; None takes it from the tensors. `tensors` may include `bias`
        and unused ones. Any other that the layout has no place for is an error. The result may share their memory.
        """
        own = {key: value for key, value in tensors.items() if key != "bias" and not self.unused(f"{module}.{key}")}
        stored = ModuleTensors(module, own)
        format = self.for_module(module)
        shape = tuple(format._shape(stored) if shape is None else shape)
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise FormatError(f"{module} is quantized, but its weight of shape {list(shape)} is not a matrix")
        weight = format._read(stored, shape)
        stored.check_all_taken()
        for note in format.notes:
            self._note(note)
        return weight

    def _note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def _note_weight_only(self, activations: str) -> None:
        self._note(f"the checkpoint's {activations} activation quantization is not used: its layers run weight-only")

    @abstractmethod
    def _shape(self, stored: ModuleTensors) -> Sequence[int]:
        """The weight's shape, as far as the tensors tell."""

    @abstractmethod
    def _read(self, stored: ModuleTensors, shape: tuple[int, ...]) -> Weight: ...


class Writer(ABC):
    """The writer of one model in one format. Its constructor refuses specs that the format cannot hold."""

    name: ClassVar[str]
    holds_tables: ClassVar[bool] = False  # quantized embeddings
    scales_are_cast: ClassVar[bool] = True  # whether other engines may convert float scales to the model's dtype

    def __init__(self, specs: Mapping[str, Spec], dtype: torch.dtype, floats: Collection[str]) -> None:
        self.specs = dict(specs)
        self.dtype = dtype
        self.floats = list(floats)
        self.tables: Collection[str] = ()  # the modules that are embeddings
        self.notes: list[str] = []  # sentences for whoever saves; `write` may add to them
        self._config_given = False
        self._started = False

    @property
    def config(self) -> dict[str, Any]:
        """The value of `quantization_config` in config.json. Take it after the last `write`."""
        self._config_given = True
        return self._config()

    def write(self, module: str, weight: Weight) -> dict[str, Tensor]:
        """One `[N, K]` weight as contiguous tensors by suffix, or a `FormatError` if a value would change.

        The first call warns of whatever other engines are known to reject.
        """
        if not self._started:
            self._started = True
            for sentence in self._rejections():
                warnings.warn(f"{sentence} aoquant.load reads the checkpoint correctly.", stacklevel=2)
        if not has_fp8(weight.codes.device):
            weight = weight.to("cpu")
        spec = self.specs[module]
        if (
            weight.scheme != spec.scheme
            or weight.codes.shape != (spec.out_features, spec.in_features)
            or (weight.order is not None and not spec.reordered)
        ):
            raise ValueError(f"{module} does not have the scheme, shape or act-order that the writer planned for")
        tensors = {suffix: tensor.contiguous() for suffix, tensor in self._write(module, weight).items()}
        if self.scales_are_cast and weight.scheme.element_type.scale_format not in (ScaleFormat.E8M0, ScaleFormat.E4M3):
            self._check_cast(module, weight.scales)
        return tensors

    def _rejections(self) -> Iterator[str]:
        """Why other engines would reject the checkpoint, with the remedy."""
        layers = fused_modules.expert_layers([*self.specs, *self.floats])
        if mixed := [layer for layer, modules in layers.items() if len(set(map(self._stored_as, modules))) > 1]:
            yield (
                f"vLLM refuses experts whose gate, up and down projections are not all quantized alike, as in "
                f"{mixed[0]}. For it, give all of a layer's experts one scheme."
            )

    def _stored_as(self, module: str) -> object:
        """A value that is equal for modules which the config describes alike, and None for a float one."""
        return self.specs[module].scheme.bits if module in self.specs else None

    def _check_cast(self, module: str, scales: Tensor) -> None:
        """Refuse scales that overflow or underflow in the model's dtype, to which other engines may cast them."""
        error = (scales.to(self.dtype).float() - scales.float()).abs().max()
        dtype = str(self.dtype).removeprefix("torch.")
        if error > scales.abs().max().float() * _CAST_ERROR + _NEGLIGIBLE_SCALE:
            raise FormatError(
                f"{module} has scales outside the range of {dtype}, to which other engines would cast them. "
                "Convert the model to bfloat16 or float32, and save it as compressed-tensors."
            )
        if error > _NEGLIGIBLE_SCALE:
            self._note(f"scales are stored exactly; an engine that casts them to the model's {dtype} rounds them")

    def _note_smaller_groups(self, size: int) -> None:
        self._note(
            f"weights are stored in groups of {size}, with repeated scales and the same values, to fit the format"
        )

    def _note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    @abstractmethod
    def _config(self) -> dict[str, object]: ...

    @abstractmethod
    def _write(self, module: str, weight: Weight) -> dict[str, Tensor]: ...
