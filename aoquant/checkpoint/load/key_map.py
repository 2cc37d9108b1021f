"""The key map: which of a checkpoint's tensors fill which of a model's parameters, from the safetensors headers."""

from __future__ import annotations

import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from transformers.core_model_loading import dot_natural_key

from aoquant.checkpoint.load.sources import Converted, Experts, Plain, Quantized, Source, Target
from aoquant.formats import Format
from aoquant.hub import holes, limits
from aoquant.hub.tensor_files import CheckpointError, Files
from aoquant.models.key_renaming import Incoming, Match, Slot
from aoquant.models.structure import consumers, sites
from aoquant.nn.scaled_activation import ScaledActivation
from aoquant.utils.compat.transformers import dtype_plan, ignored_if_missing
from aoquant.utils.wording import some

_MAY_BE_ZERO = ("bias", "g_idx", "zeros", "zero_point")


class KeyMap:
    """Each parameter's `Source`. It raises unless every parameter is filled and every quantized tensor is used.

    `shortened` says that the caller has asked for fewer layers than the checkpoint may have.
    """

    def __init__(
        self, model: Any, files: Files, format: Format | None, transforms: Sequence[Any], shortened: bool = False
    ) -> None:
        self.model, self.files, self.format, self._shortened = model, files, format, shortened
        self.required: list[str] = []  # the parameters and buffers that must come from the checkpoint
        self.sources: dict[str, Source] = {}
        self.unexpected: dict[str, str] = {}  # keys that the model has no place for, and transformers' names for them
        self.notes: list[str] = []
        self._names = Incoming(model, transforms)
        self._transposed = {site.name for site in sites(model) if site.transposed}
        self._kept_dtypes = {
            re.compile(glob.replace("*", ".*")): dtype for glob, dtype in dtype_plan(model)(model.config.dtype).items()
        }
        self._experts: dict[str, dict[Slot, Source]] = defaultdict(dict)
        self._converted: dict[str, dict[str, Match]] = defaultdict(dict)

        if files.unlisted:
            self._resolve_unlisted()
        modules: dict[str, dict[str, str]] = defaultdict(dict)
        for key in sorted(files.entries, key=dot_natural_key):
            if format and (reason := format.unused(key)) and not self._names.find(key):
                self.notes.append(reason)
            else:
                module, suffix = format.split(key) if format else (key, "")
                modules[module][suffix] = key
        for module, keys in modules.items():
            self._add_module(module, keys)
        for name, parts in self._experts.items():
            self._set(Experts(files, self._target(name), parts))
        for matches in self._converted.values():
            for name in Converted.run(files, model, matches, "meta").keys() & self._names.state.keys():
                self._set(Converted(files, self._target(name), model, matches))
        self._check_complete()
        self._check_layers()
        self._warn_of_holes()

    def _resolve_unlisted(self) -> None:
        """Add tensors that the shard index omits, where no listed tensor fills the same parameter."""
        files, ties = self.files, self.model.all_tied_weights_keys

        def place(key: str) -> Slot | str | None:
            module = self.format.split(key)[0] if self.format else key
            found = self._names.find(key) or self._names.find(f"{module}.weight") or self._names.find(module)
            return ties.get(found.name, found.name) if isinstance(found, Match) else found

        listed = set(map(place, files.entries))
        stacks = {each.name for each in listed if isinstance(each, Slot)}
        for key, entries in list(files.unlisted.items()):
            own = place(key)
            taken = own in listed or own in stacks or (isinstance(own, Slot) and own.name in listed)
            if own and not taken and len(entries) == 1:
                files.entries[key] = files.unlisted.pop(key)[0]
                self.notes.append("tensors that the index does not list were read, since the model needs them")
        if files.unlisted:
            self.notes.append(f"the index does not take {some(files.unlisted)} from the shards that also hold them")

    def _add_module(self, module: str, keys: dict[str, str]) -> None:
        format = self.format
        dtypes = {suffix: self.files.entries[key].dtype for suffix, key in keys.items()}
        first = next(iter(keys.values()))
        if format and list(keys) == [format.divisor_suffix] and not self._names.find(first):
            self._add_act_scales(module, first)
        elif format and format.is_quantized(dtypes):
            self._add_quantized(format, module, keys)
        else:
            placed = {suffix for suffix, key in keys.items() if self._add_float(key)}
            for suffix in keys.keys() - placed:
                if format and placed and suffix in format.suffixes:
                    raise CheckpointError(
                        f"{keys[suffix]} belongs to a quantized layer, but the checkpoint has {module} in float. "
                        "Its other tensors are missing, or this one is left over."
                    )
                self.unexpected[keys[suffix]] = self._names.rename(keys[suffix]).name

    def _add_float(self, key: str) -> bool:
        place = self._names.find(key)
        if isinstance(place, Slot):
            self._set_part(place, Plain(self.files, Experts.part(self._target(place.name), place), key))
        elif place and place.converter:
            self._converted[place.name][key] = place
        elif place:
            self._set(Plain(self.files, self._target(place.name), key))
        return place is not None

    def _add_quantized(self, format: Format, module: str, keys: dict[str, str]) -> None:
        bias = keys.pop("bias", None)
        first = next(iter(keys.values()))
        place = self._names.find(f"{module}.weight") or self._names.find(module)
        if place is None:
            dropped = self._shortened and self._names.layer_beyond(self._names.rename(f"{module}.weight").name)
            if not dropped and not self._names.is_separate_part(f"{module}.weight"):
                raise CheckpointError(
                    f"{first} belongs to a quantized layer that the model has no place for. "
                    f"config.json does not describe these weights, or they are not for a {type(self.model).__name__}."
                )
            self.unexpected |= {key: self._names.rename(key).name for key in (*keys.values(), bias) if key}
            return
        target = self._target(place.name)
        joined = format.stacks_follow_model and not first.startswith(f"{module}.")  # as in `down_proj_scale`
        if isinstance(place, Slot):
            self._set_part(place, Quantized(self.files, Experts.part(target, place), format, module, keys))
        elif place.converter and len(target.shape) != 3:
            raise CheckpointError(
                f"{first} is quantized, and transformers splits or permutes that layer to make {place.name}, "
                "which aoquant cannot do to packed weights. Quantize the float checkpoint with aoquant instead."
            )
        elif joined and (target.transposed or place.converter):
            raise CheckpointError(
                f"{first} belongs to a stack of experts that the model transposes or converts, and that layout is not "
                "read. Quantize the float checkpoint with aoquant instead."
            )
        elif format.stacks_are_transposed and len(target.shape) == 3 and (place.converter or not target.transposed):
            raise CheckpointError(
                f"{first} belongs to stacked experts, which are read from {format.method} only where the model holds "
                "them inputs first, as Llama 4 and gpt-oss do. Export the experts one by one."
            )
        elif joined and module.endswith("gate_up_proj") and not format.can_cut_at(module, target.shape[-2] // 2):
            raise CheckpointError(
                f"{first} may have gate and up packed together or apart, which differ at this size, so that layout "
                "is not read. Quantize the float checkpoint with aoquant instead."
            )
        else:
            self._set(Quantized(self.files, target, format, module, keys))
        # AutoGPTQ gave every layer a bias, of zeros where the model has none.
        if bias and not self._add_float(bias) and self.files.read(bias).any():
            raise CheckpointError(
                f"{bias} belongs to a quantized layer, but the model that config.json describes has no bias there. "
                "Leaving it out would change the model's answers: check the config."
            )

    def _add_act_scales(self, module: str, key: str) -> None:
        block, _, child = self._names.rename(module).name.rpartition(".")
        paths = (block, f"{self.model.base_model_prefix}.{block}", block.partition(".")[2])
        modules = dict(self.model.named_modules())
        path = next((path for path in paths if hasattr(modules.get(path), child)), None)
        entry = self.files.entries[key]
        if path is None or len(entry.shape) != 1 or not _is_activation(getattr(modules[path], child)):
            raise CheckpointError(
                f"{key} is alone in the checkpoint, and is not the scale of one of the model's activations. "
                f"The other tensors of {module} are missing."
            )
        if not consumers(modules[path], entry.shape[0]):
            raise CheckpointError(f"{key} has shape {list(entry.shape)}, which fits no layer of {path}.")
        scales = self.files.read(key)
        if not (scales.isfinite() & (scales != 0)).all():
            raise CheckpointError(f"{key} holds zeros, NaN or infinite values, and an activation is divided by it.")
        setattr(modules[path], child, ScaledActivation(getattr(modules[path], child), scales.to("meta")))
        self._set(Plain(self.files, Target(f"{path}.{child}.scales", entry.shape, entry.dtype), key))

    def _target(self, name: str) -> Target:
        tensor = self._names.state[name]
        dtype = next((dtype for pattern, dtype in self._kept_dtypes.items() if pattern.search(name)), tensor.dtype)
        return Target(name, tuple(tensor.shape), dtype, name in self._transposed)

    def _set(self, source: Source) -> None:
        _put(self.sources, source.target.name, source)

    def _set_part(self, slot: Slot, source: Source) -> None:
        _put(self._experts[slot.name], slot, source)

    def _check_complete(self) -> None:
        model, ties = self.model, self.model.all_tied_weights_keys
        filled = {ties.get(name, name) for name in self.sources}
        optional = ignored_if_missing(model) or ()
        absent = [name for name in self._names.state if ties.get(name, name) not in filled]
        missing = [name for name in absent if not any(re.search(pattern, name) for pattern in optional)]
        self.required = sorted(self._names.state.keys() - absent)
        if defaults := [name for name in absent if name not in missing]:
            self.notes.append(f"the checkpoint has no {some(defaults)}, which {type(model).__name__} makes itself")
        # Encoders are often saved without the pooler, which their code can do without.
        if missing and all(name.startswith("pooler.") for name in missing) and _may_drop_pooler(model, self.sources):
            model.pooler = None
            self.notes.append("the checkpoint has no pooler, so the model gives no pooler_output")
        elif missing:
            extra = f" It has {some(self.unexpected)}, for which the model has no place." if self.unexpected else ""
            raise CheckpointError(
                f"the checkpoint lacks {some(missing)}, which {type(model).__name__} needs and would fill with random "
                f"values.{extra} Its files are incomplete, or it is for another class (see model_class=)."
            )

    def _check_layers(self) -> None:
        """Refuse layers past the model's last, unless they are draft (MTP) layers or the class ignores them."""
        beyond: dict[nn.ModuleList, dict[str, int]] = defaultdict(dict)
        for key, name in () if self._shortened else self.unexpected.items():
            if found := self._names.layer_beyond(name):
                beyond[found[0]][key] = found[1]
        for layers, indices in beyond.items():
            key = max(indices, key=indices.__getitem__)
            ignored = all(self._names.is_ignored(self.unexpected[each]) for each in indices)
            if indices[key] >= len(layers) + self._names.drafts and not ignored:
                counts = limits.layer_counts(self.model.config.to_dict())
                field = " or ".join(name for name, count in counts.items() if count == len(layers))
                raise CheckpointError(
                    f"the checkpoint has {key}, but config.json gives the model only {len(layers)} such layers "
                    f"({field or 'see its sizes'}), so the last would be dropped. Correct the config. To load fewer "
                    "layers on purpose, pass their number to load, such as num_hidden_layers=."
                )

    def _warn_of_holes(self) -> None:
        matrices, norms = set(), defaultdict(set)
        weights = {site.name for site in sites(self.model)}
        for name, source in self.sources.items():
            if name in weights:
                matrices |= {key for key in source.keys if not key.endswith(_MAY_BE_ZERO)}
            elif name.endswith(".weight") and len(source.target.shape) == 1:
                norms[type(self.model.get_submodule(name.rpartition(".")[0]))].update(source.keys)
        found = set(holes.find(self.files, matrices.union(*norms.values())))
        # Some kinds of norm start as zeros, and in an untrained model all of them still are.
        found -= {key for keys in norms.values() if keys <= found and not found & matrices for key in keys}
        if keys := [key for key in self.files.entries if key in found]:
            paths = dict.fromkeys(str(self.files.entries[key].path) for key in keys)
            problem = f"zeros fill all or much of {some(keys, 16)} in {some(paths)}"
            self.notes.append(problem)
            warnings.warn(
                f"{problem}. Unless the model is untrained or pruned, a download or copy stopped early: get it again.",
                stacklevel=2,
            )


def _is_activation(module: object) -> bool:
    return isinstance(module, nn.Module) and all(parameter.ndim < 2 for parameter in module.parameters())


def _may_drop_pooler(model: Any, sources: Mapping[str, Source]) -> bool:
    optional = "add_pooling_layer" in inspect.signature(type(model).__init__).parameters
    return optional and not any(name.startswith("pooler.") for name in sources)


def _put(sources: dict[Any, Source], place: Any, source: Source) -> None:
    if place in sources:
        raise CheckpointError(
            f"{sources[place].keys[0]} and {source.keys[0]} are both for {source.target.name}, "
            "so it is not clear which one holds the model's values."
        )
    sources[place] = source
