"""diffusers' pipelines and models, which are recognized without importing it."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

from torch import nn

_DENOISERS = re.compile(r"(\w+_)?(transformer|unet|prior)(_\d+)?")  # names of a pipeline's components
OUTSIDE_BLOCKS = "a diffusion model's input, time or output layer, which is small and whose errors reach every block"
# The layers that `fuse_qkv_projections` adds to an attention module, each beside those whose rows it repeats
FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"diffusers.{module}"), name, ()))


def is_pipeline(value: object) -> bool:
    return _is(value, "pipelines.pipeline_utils", "DiffusionPipeline")


def is_model(value: object) -> bool:
    return _is(value, "models.modeling_utils", "ModelMixin")


def is_denoiser(component: str) -> bool:
    return bool(_DENOISERS.fullmatch(component))


def components(pipeline: object) -> nn.ModuleDict:
    """A pipeline's models as one module, in which a weight's name begins with its component's."""
    return nn.ModuleDict({name: part for name, part in vars(pipeline).items() if isinstance(part, nn.Module)})


def denoisers(pipeline: object) -> nn.ModuleDict:
    found = {name: part for name, part in components(pipeline).items() if is_denoiser(name)}
    if not found:
        raise ValueError(f"{type(pipeline).__name__} has no transformer or UNet. Pass one of its models instead.")
    return nn.ModuleDict(found)


def outside_blocks(model: nn.Module) -> Iterator[str]:
    """The names of a diffusers model's children that hold no list of blocks, if the others are most of the model."""
    children = dict(model.named_children()) if is_model(model) else {}
    repeated = {name for name, child in children.items() if any(isinstance(m, nn.ModuleList) for m in child.modules())}
    sizes = {name: sum(each.numel() for each in child.parameters()) for name, child in children.items()}
    is_most = 2 * sum(sizes[name] for name in repeated) > sum(sizes.values())
    return (name for name in children if is_most and name not in repeated)


def fused_layers(attention: nn.Module) -> dict[str, list[nn.Module]]:
    """The module's fused layers by name, each with the layers that it repeats."""
    layers = dict(attention.named_children()) if getattr(attention, "fused_projections", False) else {}
    return {name: [layers[each] for each in parts] for name, parts in FUSED.items() if {name, *parts} <= layers.keys()}


def refuse_calibration(calibrates: object) -> None:
    if calibrates:
        raise ValueError(
            "methods and budgets measure a model on text, which a diffusion model does not read. Use plain rounding "
            "with a string such as 'int8wo' or 'int4wo-32', or a mapping of them."
        )
