"""`AoQuantConfig`, and the `HfQuantizer` through which `from_pretrained` takes its parameters from a `LoadPlan`.

transformers builds the model, spreads it over devices, ties weights and loads the generation config as it always does.
Only the reading is ours, because its own maps whole files, stacks experts in float and knows no packed keys.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchao.core.config import AOBaseConfig
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.accelerate import expand_device_map
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from aoquant import formats, kernels
from aoquant.checkpoint.load.key_map import KeyMap
from aoquant.checkpoint.load.plan import LoadPlan
from aoquant.core.scheme import Scheme
from aoquant.formats import Format
from aoquant.hub import file_stamps, limits, repo, thread_safety
from aoquant.hub.tensor_files import CheckpointError, Files, open_paths
from aoquant.models import generate_state
from aoquant.models.state import update_state
from aoquant.parallel.rank_plan import RankPlan
from aoquant.quantize.apply import apply_quant, parse_recipes
from aoquant.quantize.selection import Patterns
from aoquant.utils import callbacks
from aoquant.utils.compat.transformers import WEIGHT_CONVERSIONS
from aoquant.utils.wording import some

_METHOD = "aoquant"  # in memory only: no checkpoint ever names it


@register_quantization_config(_METHOD)
class AoQuantConfig(QuantizationConfigMixin):
    """Makes transformers' `from_pretrained` quantize each weight as it is read, as `aoquant.load` does.

    The arguments are those of `apply_quant`.
    """

    fast_generate: bool | None = None  # for older pickles, which lack it

    def __init__(
        self,
        torchao_config: str | AOBaseConfig | Mapping[str, Any] | None = None,
        *,
        exclude: Patterns = None,
        include: Patterns = None,
        kernel: str | None = None,
        fast_generate: bool | None = None,
    ) -> None:
        generate_state.check_fast_generate(fast_generate)
        parse_recipes(torchao_config)  # a typo fails here, before any download
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.torchao_config = torchao_config
        self.exclude, self.include = (_kept(patterns) for patterns in (exclude, include))
        self.kernel = None if kernel is None else kernels.named(kernel).name
        self.fast_generate = fast_generate

    def to_dict(self) -> dict[str, Any]:
        names = ("quant_method", "torchao_config", "exclude", "include", "kernel")
        choice = {} if self.fast_generate is None else {"fast_generate": self.fast_generate}
        return {name: _plain(getattr(self, name)) for name in names} | choice

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        settings = {name: value for name, value in config_dict.items() if name != "quant_method"}
        return super().from_dict(settings, return_unused_kwargs, **kwargs)


class LoadRequest(AoQuantConfig):
    """How `load` hands over the checkpoint that it has opened, and gets the plan back."""

    opened: tuple[Files, Format | None]
    folder: Path
    stamps: dict[str, file_stamps.Stamp]  # from before any of the folder's files was read
    sets_layers = False  # whether the caller has said how many layers to load
    built = False  # whether transformers has got as far as an empty model
    plan: LoadPlan
    ep_size: int | None = None  # None unless the model is to be split across all ranks

    def __deepcopy__(self, memo: Any) -> LoadRequest:
        return self


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    quantization_config: AoQuantConfig
    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def update_attn_implementation(self, config: Any) -> Any:
        """The last hook before the model is built."""
        limits.check_counts("config.json", config.to_dict())
        thread_safety.expect_own_load()
        return config

    update_tp_plan = update_attn_implementation  # its name in older versions of transformers

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        request = self.quantization_config
        thread_safety.cast_legacy_parameters(model)
        if getattr(model.config, "distributed_config", None):
            raise ValueError("transformers' tensor parallelism cannot slice packed weights. Use device_map instead.")
        if isinstance(request, LoadRequest):
            request.built = True
            (self.files, self.format), self.folder, self.stamps = request.opened, request.folder, request.stamps
        elif paths := [Path(path).absolute() for path in kwargs["checkpoint_files"] or ()]:
            self.folder = paths[0].parent
            self.stamps = file_stamps.stamps(self.folder, [os.path.relpath(path, self.folder) for path in paths])
            self.stamps |= repo.stamps(self.folder)
            if thread_safety.config_is_stale(self.folder / "config.json", model.config):
                raise file_stamps.changed_error(self.folder / "config.json")
            self.files = open_paths(paths)
            self.format = formats.detect(self.folder, None, self.files.entries.keys(), metadata=self.files.metadata)
        else:
            raise ValueError("AoQuantConfig reads a checkpoint's files. For weights in memory, use apply_quant.")
        self.model, self.device_map = model, kwargs["device_map"]

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """The first hook after the model is built, and the one that is shown the rules for its keys."""
        request = self.quantization_config
        recipes = parse_recipes(request.torchao_config)
        if self.format and not any(recipes.values()) and (request.exclude or request.include):
            raise ValueError("exclude= and include= need a config string. A checkpoint's own layers stay as they are.")
        # torchao's own configs work on a float layer in its place, and so must wait for the whole model.
        self.afterwards = not all(isinstance(recipe, Scheme | None) for recipe in recipes.values())
        schemes: Any = {} if self.afterwards else recipes
        self.plan = LoadPlan(self._map_keys(weight_conversions), schemes, request.exclude, request.include)
        self.conversions = [conversion for conversion in weight_conversions if conversion.was_used()]
        self.share = None
        if isinstance(request, LoadRequest):
            request.plan = self.plan
            if request.ep_size is not None:
                self.share = RankPlan(self.model, dist.group.WORLD, request.ep_size)
                self.plan.cuts = self.share.cuts
        if not isinstance(self.device_map, str):
            self.validate_environment(device_map=self.device_map)
        return [_Reader(self)]

    def _map_keys(self, weight_conversions: list[Any]) -> KeyMap:
        path, used = self.folder / "config.json", self.model.config.to_dict()
        settings = limits.read_json(path) if path.is_file() else used
        counts = limits.layer_counts(used)
        shortened = getattr(self.quantization_config, "sets_layers", False) or any(
            counts.get(name, count) < count for name, count in limits.layer_counts(settings).items()
        )
        try:
            return KeyMap(self.model, self.files, self.format, weight_conversions, shortened)
        except CheckpointError as error:
            if sizes := limits.empty_sizes(settings):
                raise CheckpointError(f"{error} {path} has {sizes}.") from None
            raise

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        size = self.plan.size(param_name)
        cut = self.plan.cuts.get(param_name)  # transformers reserves this much of a GPU before it loads
        kept = 1 if cut is None else cut.kept(self.plan.sources[param_name].target.shape)
        return kept * (param.element_size() if size is None else size / param.numel())

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Called once before there is a plan, and again with the map that "auto" has become."""
        if not hasattr(self, "plan"):
            return
        self.devices = expand_device_map(device_map, list(self.plan.sources))
        if on_disk := [name for name, device in (device_map or {}).items() if device == "disk"]:
            raise ValueError(
                f"the device map puts {some(name or 'the model' for name in on_disk)} on disk, where aoquant cannot "
                "run it. Use a smaller scheme, or give max_memory or the device map more room."
            )

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        """Leave a model like one that `apply_quant` made, with nothing of the loader on it."""
        request = self.quantization_config
        file_stamps.check_unchanged(self.folder, self.stamps)
        self.plan.finish()
        self.remove_quantization_config(model)
        for part in model.modules():  # an encoder or a decoder may have its own copy of the config
            if isinstance(part, PreTrainedModel):
                vars(part.config).pop("quantization_config", None)
        setattr(model, WEIGHT_CONVERSIONS, self.conversions)
        update_state(model, source=str(self.folder), stamps=self.stamps)
        generate_state.record_fast_generate(model, request.fast_generate)
        callbacks.model_quantized()
        if self.share:
            self.share.connect()
        if self.afterwards:
            options: Any = {"exclude": request.exclude, "include": request.include, "kernel": request.kernel}
            apply_quant(model, request.torchao_config, **options)
        return model


class _Reader(WeightConverter):
    """A converter that claims every key in transformers' loading loop, and reads the parameters from the load plan."""

    def __init__(self, quantizer: Quantizer) -> None:
        super().__init__(_METHOD, _METHOD, [_Nothing()])
        self.quantizer = quantizer
        sources, self.unexpected = quantizer.plan.sources, quantizer.plan.key_map.unexpected
        # Parameters that come from the same tensors share a turn.
        self.turn_of: dict[str, str] = {}
        self.turns: dict[str, list[str]] = defaultdict(list)
        for name, source in sources.items():
            for key in source.keys:
                self.turn_of.setdefault(key, name)
            self.turns[self.turn_of[source.keys[0]]].append(name)
        for key in {*quantizer.files.entries, *quantizer.files.unlisted} - self.turn_of.keys() - self.unexpected.keys():
            self.turn_of[key] = next(iter(self.turns))  # left out on purpose, so not for transformers to report

    def __deepcopy__(self, memo: Any) -> _Reader:
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        if source_key in self.turn_of:
            return self.turn_of[source_key], _METHOD
        return self.unexpected.get(source_key, source_key), None

    def add_tensor(self, *args: Any, **kwargs: Any) -> None:
        pass

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        plan, devices, kernel = self.quantizer.plan, self.quantizer.devices, self.quantizer.quantization_config.kernel
        return {name: plan.load(name, torch.device(devices[name]), kernel) for name in self.turns[layer_name]}


class _Nothing(ConversionOps):
    """The identity operation, since a `WeightConverter` must have one."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return input_dict


def _kept(patterns: Patterns) -> str | list[str] | None:
    return patterns if patterns is None or isinstance(patterns, str) else list(patterns)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return value if isinstance(value, str | list | None) else repr(value)
