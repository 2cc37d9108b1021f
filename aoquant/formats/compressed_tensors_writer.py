"""Writing compressed-tensors, which holds every scheme but act-order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from aoquant.core.elements import ELEMENTS, ElementName
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.formats import bits, fused_modules, groups, module_names
from aoquant.formats.base import Spec, Writer
from aoquant.formats.module_tensors import FormatError
from aoquant.formats.mxfp4 import MXFP4

_BLOCK = 128


@dataclass(frozen=True)
class _Form:
    """How modules of one scheme are stored: one of the config's groups."""

    scheme: Scheme
    strategy: str  # tensor, channel, group or block
    group_size: int | None = None  # on disk, where it must divide the width

    @property
    def layout(self) -> str:
        if self.scheme.element == "fp4":
            return "mxfp4-pack-quantized"
        if self.scheme.is_integer:
            return "int-quantized" if self.scheme.activation else "pack-quantized"
        return "float-quantized" if self.scheme.activation else "naive-quantized"

    def entry(self, targets: list[str]) -> dict[str, Any]:
        scheme = self.scheme
        weights = _arguments(scheme.element, self.strategy, symmetric=scheme.symmetric, dynamic=False)
        if self.strategy == "group":
            weights["group_size"] = self.group_size
        if self.strategy == "block":
            weights["block_structure"] = [_BLOCK, _BLOCK]
        if scheme.element == "fp4":
            weights["scale_dtype"] = "torch.uint8"
        scope = "tensor" if scheme.per_tensor else "token"
        inputs = scheme.activation and _arguments(scheme.activation, scope, symmetric=True, dynamic=True)
        return {"targets": targets, "weights": weights, "input_activations": inputs, "format": self.layout}


def _arguments(name: ElementName, strategy: str, **more: bool) -> dict[str, Any]:
    element = ELEMENTS[name]
    return {"num_bits": element.bits, "type": "int" if element.is_integer else "float", "strategy": strategy, **more}


class CompressedTensorsWriter(Writer):
    name = "compressed-tensors"

    def __init__(self, specs: Mapping[str, Spec], dtype: torch.dtype, floats: Collection[str]) -> None:
        super().__init__(specs, dtype, floats)
        alike: defaultdict[Scheme, list[str]] = defaultdict(list)
        for module, spec in specs.items():
            if spec.reordered:
                raise FormatError(
                    f"compressed-tensors cannot hold {module}: it no longer has act-order. Use format='gptq'."
                )
            if spec.scheme.element == "fp4" and (spec.scheme != MXFP4 or spec.in_features % 32):
                raise FormatError(f"no format holds {module}: fp4 is stored only in whole groups of 32")
            alike[spec.scheme].append(module)
        self._forms: dict[str, _Form] = {}
        for scheme, modules in alike.items():
            self._forms |= self._plan(scheme, modules)
        for modules in fused_modules.expert_layers(specs).values():
            self._share_group_size(modules)

    def _share_group_size(self, modules: list[str]) -> None:
        """Give one form to a layer's experts if they differ only in group size, since vLLM takes only one."""
        forms = {self._forms[module] for module in modules}
        schemes = {replace(form.scheme, group_size=None) for form in forms}
        if len(forms) == 1 or len(schemes) > 1 or any(form.layout != "pack-quantized" for form in forms):
            return
        size = groups.common_size((self.specs[name].in_features, self._forms[name].group_size) for name in modules)
        if size % groups.SMALLEST_GROUP == 0:
            self._forms |= dict.fromkeys(modules, _Form(replace(schemes.pop(), group_size=size), "group", size))
            self._note_smaller_groups(size)

    def _stored_as(self, module: str) -> object:
        return repr(self._forms[module].entry([])) if module in self._forms else None

    def _rejections(self) -> Iterator[str]:
        yield from super()._rejections()
        for layer, modules in fused_modules.expert_layers(self.specs).items():
            if any(self._forms[module].layout == "naive-quantized" for module in modules):
                yield (
                    f"vLLM refuses weight-only FP8 experts (fp8wo), as in {layer}. "
                    "For it, quantize them with fp8dq or int8wo."
                )
                break

    def _plan(self, scheme: Scheme, modules: list[str]) -> dict[str, _Form]:
        """One form for as many modules as can share it: engines fuse projections, and take all experts to be alike."""
        if not scheme.group_size:
            return dict.fromkeys(modules, _Form(scheme, "tensor" if scheme.per_tensor else "channel"))
        if scheme.element == "fp8" and scheme.group_size == _BLOCK:
            return dict.fromkeys(modules, _Form(scheme, "block"))
        odd = [module for module in modules if self.specs[module].in_features % groups.SMALLEST_GROUP]
        experts = [module for module in modules if module_names.is_expert(module)]
        families = [[module] for module in odd if not module_names.is_expert(module)]
        if len(families) < len(odd):
            families.append(experts)
        apart = {module for family in families for module in family}
        families.append([module for module in modules if module not in apart])
        return {module: form for family in families if family for form in [self._cut(family)] for module in family}

    def _cut(self, modules: list[str]) -> _Form:
        """The format's groups must divide the width. In the worst case, a prime width, each input is a group."""
        scheme = self.specs[modules[0]].scheme
        widths = {self.specs[module].in_features for module in modules}
        assert scheme.group_size
        if max(widths) < scheme.group_size:
            return _Form(scheme, "channel")
        size = groups.common_size((width, None) for width in (*widths, scheme.group_size))
        if size < min(groups.SMALLEST_GROUP, scheme.group_size):
            self._note(
                f"a width of {' or '.join(map(str, sorted(widths)))} is stored in groups of {size}, the largest that "
                "divide it: those tensors are larger, and other engines have no fast kernel for them"
            )
        elif size != scheme.group_size:
            self._note_smaller_groups(size)
        return _Form(scheme, "group", size)

    def _config(self) -> dict[str, Any]:
        members: defaultdict[_Form, list[str]] = defaultdict(list)
        for module in self.specs:
            if module not in self.tables:
                members[self._forms[module]].append(module)
        # The form of most dense layers comes first and takes the class, which any name or pattern overrides.
        forms = sorted(members, key=lambda form: -sum(not module_names.is_expert(module) for module in members[form]))
        entries = {
            f"group_{index}": form.entry(
                self._targets(members[form]) if index else self._default_targets(members[form])
            )
            for index, form in enumerate(forms)
        }
        for module in self.tables:
            entries[f"group_{len(entries)}"] = self._forms[module].entry(self._targets([module]))
        layouts = {form.layout for form in self._forms.values()}
        return {
            "quant_method": "compressed-tensors",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": entries,
            "ignore": self.floats,
        }

    def _default_targets(self, modules: list[str]) -> list[str]:
        """vLLM's output head is no `Linear`, so it is named as well."""
        heads = [module for module in modules if module_names.HEADS.fullmatch(module.rpartition(".")[2])]
        return ["Linear", *self._targets(heads)]

    def _targets(self, modules: list[str]) -> list[str]:
        return [f"re:{pattern}" for pattern in module_names.patterns_for(modules, self.specs.keys() - set(modules))]

    def _write(self, module: str, weight: Weight) -> dict[str, Tensor]:
        form = self._settle(module, weight)
        scheme = weight.scheme
        if form.strategy == "group" and form.group_size:
            weight = weight.regroup(form.group_size)
        if scheme.element == "fp4":
            return {
                "weight_packed": bits.pack(weight.codes, 4, torch.uint8),
                "weight_scale": _exponents(module, weight),
            }
        scales = {"tensor": weight.scales[0], "block": weight.scales[::_BLOCK]}.get(form.strategy, weight.scales)
        tensors = {"weight_scale": scales.clone()}
        if scheme.element == "fp8":
            return tensors | {"weight": weight.codes.view(torch.float8_e4m3fn)}
        if form.layout == "int-quantized":
            tensors["weight"] = _signed(weight.codes, scheme.bits)
            return (
                tensors if weight.zeros is None else tensors | {"weight_zero_point": _signed(weight.zeros, scheme.bits)}
            )
        tensors["weight_packed"] = bits.pack(weight.codes, scheme.bits)
        tensors["weight_shape"] = torch.tensor(weight.codes.shape, device=weight.codes.device)
        if weight.zeros is not None:
            tensors["weight_zero_point"] = bits.pack(weight.zeros.T, scheme.bits).T
        return tensors

    def _settle(self, module: str, weight: Weight) -> _Form:
        """Only the values tell whether rows share their scales. If they do not, each row stores its own."""
        form = self._forms[module]
        rows_each = {"tensor": weight.out_features, "block": _BLOCK}.get(form.strategy, 1)
        shared = groups.repeat_rows(weight.scales[::rows_each], rows_each, weight.out_features)
        if torch.equal(shared, weight.scales):
            return form
        if self._config_given:
            raise RuntimeError(f"{module} changes the config, which must be taken after the last weight is written")
        self._forms[module] = self._cut([module]) if form.strategy == "block" else replace(form, strategy="channel")
        return self._forms[module]


def _signed(codes: Tensor, width: int) -> Tensor:
    return (codes - (1 << width - 1)).view(torch.int8)


def _exponents(module: str, weight: Weight) -> Tensor:
    mantissas, exponents = torch.frexp(weight.scales.cpu().float())
    if not ((mantissas == 0.5) & (exponents >= -126)).all():
        raise FormatError(f"no format holds {module}: fp4 is stored only with scales that are powers of two")
    return (exponents + 126).to(weight.scales.device, torch.uint8)
