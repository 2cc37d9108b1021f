"""The mapping between checkpoint keys and a model's parameter names, by transformers' own conversion rules."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from aoquant.models.structure import Site
from aoquant.utils.compat.transformers import WEIGHT_CONVERSIONS, ignored_if_unexpected

_MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_EXPERT_KEY = re.compile(r"(?P<stack>.+)\.(?P<expert>\d+)\.(?:(?P<leaf>[^.]+)\.)?weight")
# Quantizers save one module per expert, even where transformers has no rule for it. The second set of names
# is for blocks that are called what Mixtral's are.
_LEAVES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",), "up_proj": ("up_proj",)}
_MIXTRAL_LEAVES = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


class Match(NamedTuple):
    """The parameter that a key is for, and the converter that it must pass through with the pattern that it fits."""

    name: str
    converter: Any = None
    pattern: str | None = None


class Slot(NamedTuple):
    """One expert's matrix, which is block `position` of the `blocks` that make up its rows in the stack `name`."""

    name: str
    expert: int
    position: int
    blocks: int


class Incoming:
    """The mapping from checkpoint keys to a model's parameters, for loading."""

    def __init__(self, model: Any, transforms: Sequence[Any]) -> None:
        self.model = model
        self.state = model.state_dict()
        counts = [
            getattr(config, key, 0) for config in (model.config, model.config.get_text_config()) for key in _MTP_KEYS
        ]
        self.drafts = max((count for count in counts if isinstance(count, int)), default=0)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def rename(self, key: str) -> Match:
        """The name that transformers gives a key, whether or not the model has such a parameter."""
        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.state)
        if name not in self.state and key in self.state:
            return Match(key)
        converter = next((each for each in self._converters if pattern in each.source_patterns), None)
        return Match(name, converter, pattern)

    def find(self, key: str) -> Match | Slot | None:
        match = self.rename(key)
        parts = _EXPERT_KEY.fullmatch(key)
        if match.name in self.state:
            if parts and _stacks_experts(match.converter):
                patterns = match.converter.source_patterns
                return Slot(match.name, int(parts["expert"]), patterns.index(match.pattern), len(patterns))
            return match
        return self._split_stack(parts["stack"], int(parts["expert"]), parts["leaf"]) if parts else None

    def _split_stack(self, stack: str, expert: int, leaf: str | None) -> Slot | None:
        tables = (*_LEAVES.items(), *_MIXTRAL_LEAVES.items())
        guesses = [(parameter, leaves.index(leaf), len(leaves)) for parameter, leaves in tables if leaf in leaves]
        for parameter, position, blocks in [(leaf or "weight", 0, 1), *guesses]:
            name = self.rename(f"{stack}.{parameter}").name
            if name in self.state and self.state[name].ndim == 3:
                module = self.model.get_submodule(name.rpartition(".")[0])
                return Slot(name, expert, position, blocks) if blocks == 1 or _has_halves(module) else None
        return None

    def is_separate_part(self, key: str) -> bool:
        """Whether an unexpected key belongs to a whole part that this class lacks, such as a head or a tower."""
        name = self.rename(key).name
        if self.is_ignored(name):
            return True
        # Multi-token prediction (MTP) layers are numbered on from the model's own.
        module, _ = self._nearest(name)
        return hasattr(module, "base_model_prefix") or bool(self.drafts and isinstance(module, nn.ModuleList))

    def is_ignored(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in ignored_if_unexpected(self.model) or ())

    def layer_beyond(self, name: str) -> tuple[nn.ModuleList, int] | None:
        """The list of layers past whose end a name lies, and its index there."""
        module, rest = self._nearest(name)
        return (module, int(rest[0])) if isinstance(module, nn.ModuleList) and rest and rest[0].isdecimal() else None

    def _nearest(self, name: str) -> tuple[nn.Module, list[str]]:
        """The innermost module on a name's path that the model has, and the rest of the path."""
        module, prefix = self.model, self.model.base_model_prefix
        parts = name.split(".")
        if hasattr(module, prefix) and not hasattr(module, parts[0]):
            module = getattr(module, prefix)
        elif not hasattr(module, prefix) and parts[0] == prefix:
            del parts[0]
        while parts and isinstance(getattr(module, parts[0], None), nn.Module):
            module = getattr(module, parts.pop(0))
        return module, parts


class Outgoing:
    """The mapping from a model's parameters to its original checkpoint's keys, which other engines know."""

    def __init__(self, model: Any, quantized: Iterable[Site], original: bool = True) -> None:
        self.model = model
        transforms = getattr(model, WEIGHT_CONVERSIONS, None)
        if transforms is None:
            transforms = get_model_conversion_mapping(model, add_legacy=False)
            transforms = [transform for transform in transforms if not isinstance(transform, PrefixChange)]
        backward = [transform.reverse_transform() for transform in reversed(transforms)] if original else []
        self._back_renamings = [transform for transform in backward if isinstance(transform, WeightRenaming)]
        self._back_converters = [transform for transform in backward if isinstance(transform, WeightConverter)]
        self.original = original
        # A converter that cuts or mixes float matrices cannot be undone on packed ones.
        if any(site.tensor.ndim == 2 and self._back(site.name)[1] for site in quantized):
            self.original, self._back_renamings, self._back_converters = False, [], []

    def _back(self, name: str) -> tuple[str, str | None]:
        return rename_source_key(name, self._back_renamings, self._back_converters, reverse=True)

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """Float parameters, with those together that become one tensor."""
        found = defaultdict(list)
        for name in names:
            found[self._back(name)[0]].append(name)
        return list(found.values())

    def floats(self, group: dict[str, Tensor]) -> dict[str, Tensor]:
        if any(self._back(name)[1] for name in group):
            return revert_weight_conversion(self.model, group)
        return {self._back(name)[0]: tensor for name, tensor in group.items()}

    def has_rule(self, site: Site) -> bool:
        """Whether transformers knows how to make this stack of its experts' own modules."""
        pattern = self._back(site.name)[1]
        converter = next((each for each in self._back_converters if pattern in each.source_patterns), None)
        return bool(converter and _stacks_experts(converter.reverse_transform()))

    def modules(self, site: Site) -> list[list[str]]:
        """For each of a site's matrices, the modules among which its rows are divided equally."""
        if site.tensor.ndim != 3:
            return [[self._back(site.name)[0].removesuffix(".weight")]]
        experts = range(len(site.tensor))
        if self.has_rule(site):
            keys = self.floats({site.name: torch.empty(site.tensor.shape, device="meta")})
            by_expert = defaultdict(list)
            for key in keys:
                by_expert[int(re.findall(r"\.(\d+)\.", key)[-1])].append(key.removesuffix(".weight"))
            return [by_expert[expert] for expert in experts]
        stack = rename_source_key(site.name.rpartition(".")[0] + ".", self._back_renamings, [])[0]
        if site.parameter == "weight":
            return [[f"{stack}{expert}"] for expert in experts]
        leaves = (_MIXTRAL_LEAVES if ".block_sparse_moe." in stack else _LEAVES).get(site.parameter)
        if leaves is None or (len(leaves) > 1 and not _has_halves(site.module)):
            leaves = (site.parameter,)
        return [[f"{stack}{expert}.{leaf}" for leaf in leaves] for expert in experts]


def convert(model: Any, name: str, converter: Any, tensors: Iterable[tuple[str, str, Tensor]]) -> dict[str, Tensor]:
    """The parameters that a converter makes of its tensors, each given with its key and the pattern that it fits."""
    converter = copy.deepcopy(converter)
    for key, pattern, tensor in tensors:
        converter.add_tensor(name, key, pattern, tensor)
    made = converter.convert(name, model=model, config=model.config)
    return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}


def _stacks_experts(converter: Any) -> bool:
    steps = [(type(step), getattr(step, "dim", None)) for step in getattr(converter, "operations", ())]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def _has_halves(experts: nn.Module) -> bool:
    """Whether the gate's rows all come before the up projection's. gpt-oss interleaves them."""
    return getattr(experts, "is_concatenated", True)
