"""The compressed-tensors writer. The format holds integers, fp8, MXFP4 and NVFP4, but not act-order."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from aoquant.core.elements import ELEMENTS, ElementName
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.formats import bits, fused_modules, groups, module_names
from aoquant.formats.base import Writer
from aoquant.formats.module_tensors import FormatError
from aoquant.formats.mxfp4 import MXFP4
from aoquant.formats.nvfp4 import NVFP4

_BLOCK = 128
_FP4_LAYOUTS = {MXFP4: "mxfp4-pack-quantized", NVFP4: "nvfp4-pack-quantized"}


@dataclass(frozen=True)
class _ConfigGroup:
    """An entry of `used`: how the modules of one scheme are stored."""

    scheme: Scheme
    strategy: str  # tensor, channel, group or block
    group_size: int | None = None  # on disk, where it must divide in_features

    @property
    def layout(self) -> str:
        if self.scheme in _FP4_LAYOUTS:
            return _FP4_LAYOUTS[self.scheme]
        if self.scheme.is_integer:
            return "int-quantized" if self.scheme.activation else "pack-quantized"
        return "float-quantized" if self.scheme.activation else "naive-quantized"

    def entry(self, targets: list[str]) -> dict[str, object]:
        scheme = self.scheme
        weights = _arguments(scheme.element, self.strategy, symmetric=scheme.symmetric, dynamic=False)
        if self.strategy == "group":
            weights["group_size"] = self.group_size
        if self.strategy == "block":
            weights["block_structure"] = [_BLOCK, _BLOCK]
        if scheme.element == "fp4":
            weights["scale_dtype"] = "torch.uint8"
        if scheme == NVFP4:
            weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        scope = "tensor" if scheme.per_tensor else "token"
        inputs = scheme.activation and _arguments(scheme.activation, scope, symmetric=True, dynamic=True)
        return {"targets": targets, "weights": weights, "input_activations": inputs, "format": self.layout}


def _arguments(name: ElementName, strategy: str, **more: bool) -> dict[str, object]:
    element = ELEMENTS[name]
    return {"num_bits": element.bits, "type": "int" if element.is_integer else "float", "strategy": strategy, **more}


def why_not(spec: Spec) -> str | None:
    """Why the format cannot hold a weight's codes, or None if it can."""
    scheme = spec.scheme
    if scheme.is_integer or scheme.bits == 8:
        return None
    if not (block := scheme.element_type.block):
        return "it has no such table of values"
    if scheme not in _FP4_LAYOUTS or spec.in_features % block[1]:
        return f"{block[0]} is stored only in whole groups of {block[1]}"
    return None


def remedy(spec: Spec) -> str:
    """What to tell someone whose chosen format cannot hold a weight."""
    if spec.reordered:
        return f"Use format={'gptq' if spec.scheme.is_integer else 'native'!r}."
    return "Leave the format out." if why_not(spec) else "Use format='compressed-tensors'."


class CompressedTensorsWriter(Writer):
    name = "compressed-tensors"
    holds_tables = True

    def __init__(self, specs: Mapping[str, Spec], dtype: torch.dtype, floats: Collection[str]) -> None:
        super().__init__(specs, dtype, floats)
        by_scheme: defaultdict[Scheme, list[str]] = defaultdict(list)
        for module, spec in specs.items():
            if spec.reordered:
                raise FormatError(
                    f"compressed-tensors cannot hold {module}: it no longer has act-order. Use format='gptq'."
                )
            if reason := why_not(spec):
                raise FormatError(
                    f"compressed-tensors cannot hold {module} ({spec.scheme}): {reason}. Leave the format out."
                )
            by_scheme[spec.scheme].append(module)
        self._groups: dict[str, _ConfigGroup] = {}
        self._tensor_scales: dict[str, float] = {}  # by fused layer
        for scheme, modules in by_scheme.items():
            self._groups |= self._plan(scheme, modules)
        for modules in fused_modules.expert_layers(specs).values():
            self._share_group_size(modules)

    def _share_group_size(self, modules: list[str]) -> None:
        """Put a layer's experts in one config group, as vLLM needs, if only their group sizes differ."""
        used = {self._groups[module] for module in modules}
        schemes = {replace(group.scheme, group_size=None) for group in used}
        if len(used) == 1 or len(schemes) > 1 or any(group.layout != "pack-quantized" for group in used):
            return
        size = groups.common_size((self.specs[name].in_features, self._groups[name].group_size) for name in modules)
        if size % groups.SMALLEST_GROUP == 0:
            self._groups |= dict.fromkeys(modules, _ConfigGroup(replace(schemes.pop(), group_size=size), "group", size))
            self._note_smaller_groups(size)

    def _stored_as(self, module: str) -> object:
        return repr(self._groups[module].entry([])) if module in self._groups else None

    def _rejections(self) -> Iterator[str]:
        yield from super()._rejections()
        for layer, modules in fused_modules.expert_layers(self.specs).items():
            if any(self._groups[module].layout == "naive-quantized" for module in modules):
                yield (
                    f"vLLM refuses weight-only FP8 experts (fp8wo), as in {layer}. "
                    "For it, quantize them with fp8dq or int8wo."
                )
                break

    def _plan(self, scheme: Scheme, modules: list[str]) -> dict[str, _ConfigGroup]:
        """Each module's config group, shared widely since engines fuse projections and treat experts alike."""
        if not scheme.group_size:
            return dict.fromkeys(modules, _ConfigGroup(scheme, "tensor" if scheme.per_tensor else "channel"))
        if scheme in _FP4_LAYOUTS:
            return dict.fromkeys(modules, _ConfigGroup(scheme, "group", scheme.group_size))
        if scheme.element == "fp8" and scheme.group_size == _BLOCK:
            return dict.fromkeys(modules, _ConfigGroup(scheme, "block"))
        unaligned = [module for module in modules if self.specs[module].in_features % groups.SMALLEST_GROUP]
        experts = [module for module in modules if module_names.is_expert(module)]
        subsets = [[module] for module in unaligned if not module_names.is_expert(module)]
        if len(subsets) < len(unaligned):
            subsets.append(experts)
        apart = {module for subset in subsets for module in subset}
        subsets.append([module for module in modules if module not in apart])
        return {module: group for subset in subsets if subset for group in [self._fit(subset)] for module in subset}

    def _fit(self, modules: list[str]) -> _ConfigGroup:
        """A config group whose group size divides in_features, as the format requires. At worst it is 1."""
        scheme = self.specs[modules[0]].scheme
        input_sizes = {self.specs[module].in_features for module in modules}
        assert scheme.group_size
        if max(input_sizes) < scheme.group_size:
            return _ConfigGroup(scheme, "channel")
        size = groups.common_size((width, None) for width in (*input_sizes, scheme.group_size))
        if size < min(groups.SMALLEST_GROUP, scheme.group_size):
            self._note(
                f"a width of {' or '.join(map(str, sorted(input_sizes)))} is stored in groups of {size}, the largest "
                "that divide it: those tensors are larger, and other engines have no fast kernel for them"
            )
        elif size != scheme.group_size:
            self._note_smaller_groups(size)
        return _ConfigGroup(scheme, "group", size)

    def _config(self) -> dict[str, object]:
        members: defaultdict[_ConfigGroup, list[str]] = defaultdict(list)
        for module in self.specs:
            if module not in self.tables:
                members[self._groups[module]].append(module)
        # The group with most dense layers comes first and targets `Linear`, which any name or regex overrides.
        used = sorted(members, key=lambda group: -sum(not module_names.is_expert(module) for module in members[group]))
        entries = {
            f"group_{index}": group.entry(
                self._targets(members[group]) if index else self._default_targets(members[group])
            )
            for index, group in enumerate(used)
        }
        for module in self.tables:
            entries[f"group_{len(entries)}"] = self._groups[module].entry(self._targets([module]))
        layouts = {group.layout for group in self._groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": entries,
            "ignore": self.floats,
        }

    def _default_targets(self, modules: list[str]) -> list[str]:
        """The first group's targets. vLLM's lm_head is not a `Linear`, so it is named as well."""
        heads = [module for module in modules if module_names.HEADS.fullmatch(module.rpartition(".")[2])]
        return ["Linear", *self._targets(heads)]

    def _targets(self, modules: list[str]) -> list[str]:
        return [f"re:{pattern}" for pattern in module_names.patterns_for(modules, self.specs.keys() - set(modules))]

    def _write(self, module: str, weight: Weight) -> dict[str, Tensor]:
        group = self._final_group(module, weight)
        scheme = weight.scheme
        if group.strategy == "group" and group.group_size:
            weight = weight.regroup(group.group_size)
        if scheme.element == "fp4":
            return {
                "weight_packed": bits.pack(weight.codes, 4, torch.uint8),
                "weight_scale": _exponents(module, weight),
            }
        if weight.row_scales is not None:
            return {
                "weight_packed": bits.pack(weight.codes, 4, torch.uint8),
                "weight_scale": weight.scales.to(torch.float8_e4m3fn),
                "weight_global_scale": self._divisor(module, weight.row_scales),
            }
        scales = {"tensor": weight.scales[0], "block": weight.scales[::_BLOCK]}.get(group.strategy, weight.scales)
        tensors = {"weight_scale": scales.clone()}
        if scheme.element == "fp8":
            return tensors | {"weight": weight.codes.view(torch.float8_e4m3fn)}
        if group.layout == "int-quantized":
            tensors["weight"] = _signed(weight.codes, scheme.bits)
            return (
                tensors if weight.zeros is None else tensors | {"weight_zero_point": _signed(weight.zeros, scheme.bits)}
            )
        tensors["weight_packed"] = bits.pack(weight.codes, scheme.bits)
        tensors["weight_shape"] = torch.tensor(weight.codes.shape, device=weight.codes.device)
        if weight.zeros is not None:
            tensors["weight_zero_point"] = bits.pack(weight.zeros.T, scheme.bits).T
        return tensors

    def _divisor(self, module: str, row_scales: Tensor) -> Tensor:
        """NVFP4's tensor scale as the format keeps it, which is the reciprocal."""
        scale, divisor = row_scales[0], row_scales[0].reciprocal()
        if (row_scales != scale).any() or not divisor.isfinite():
            raise FormatError(
                f"compressed-tensors cannot hold {module}: it needs one tensor scale for all rows, and not zero. "
                "Use format='native'."
            )
        if divisor.reciprocal() != scale:
            self._note("the format keeps the reciprocals of tensor scales, which rounds their last bit in float32")
        fused = fused_modules.fused_name(module)
        if self._tensor_scales.setdefault(fused, scale.item()) != scale.item():
            sentence = "vLLM gives q, k and v, and gate and up, one NVFP4 tensor scale, and misreads those that differ"
            if sentence not in self.notes:
                warnings.warn(f"{sentence}, as in {fused}. aoquant.load reads them correctly.", stacklevel=2)
            self._note(sentence)
        return divisor

    def _final_group(self, module: str, weight: Weight) -> _ConfigGroup:
        """The module's config group, changed to per-row scales if its values show that rows do not share them."""
        group = self._groups[module]
        block_rows = {"tensor": weight.out_features, "block": _BLOCK}.get(group.strategy, 1)
        shared = groups.repeat_rows(weight.scales[::block_rows], block_rows, weight.out_features)
        if torch.equal(shared, weight.scales):
            return group
        if self._config_given:
            raise RuntimeError(f"{module} changes the config, which must be taken after the last weight is written")
        self._groups[module] = self._fit([module]) if group.strategy == "block" else replace(group, strategy="channel")
        return self._groups[module]


def _signed(codes: Tensor, num_bits: int) -> Tensor:
    return (codes - (1 << num_bits - 1)).view(torch.int8)


def _exponents(module: str, weight: Weight) -> Tensor:
    mantissas, exponents = torch.frexp(weight.scales.cpu().float())
    if not ((mantissas == 0.5) & (exponents >= -126)).all():
        raise FormatError(
            f"compressed-tensors cannot hold {module}: its fp4 scales are powers of two. Use format='native'."
        )
    return (exponents + 126).to(weight.scales.device, torch.uint8)
