"""A model's weight matrices, and which of them should stay float. It reads no values, so meta models work too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.models import diffusion, families
from aoquant.models.state import state_of
from aoquant.models.weight_uses import weights_read
from aoquant.nn.tensor import QuantTensor
from aoquant.utils.compat.torch import ConvNd
from aoquant.utils.compat.transformers import KEEP_IN_FP32

HEAD = "the output head"
ROUTER = "a router or expert gate"
GATE = "a tiny gate of a recurrent layer, whose errors would build up in the state"
TABLE = "an embedding table"
CONVOLUTION = "a convolution"


@dataclass(eq=False)
class Site:
    """One weight matrix of one module. It does not keep the tensor, so that replacing it frees it."""

    name: str  # as in the state dict
    module: nn.Module
    parameter: str
    transposed: bool = False  # stored as [..., K, N]
    unsupported_reason: str | None = None  # why it cannot be quantized
    skip_reason: str | None = None  # why it stays float by default
    shared: list[Site] = field(default_factory=list, repr=False)  # the other sites that are tied to the same tensor

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.parameter)

    @property
    def elements(self) -> int:
        return 0 if nn.parameter.is_lazy(self.tensor) else self.tensor.numel()


def sites(model: nn.Module) -> list[Site]:
    """Every parameter of two or more dimensions, once for each name that it has."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = [site for path, module in modules.items() for site in own_sites(module, path)]
    read, skips = _read_by_ancestors(modules), _skip_reasons(modules)
    holders = defaultdict(list)
    for site in found:
        path = site.name.rpartition(".")[0]
        if site.parameter == "weight" and path in read:
            site.unsupported_reason = site.unsupported_reason or read[path]
        site.skip_reason = next((skips[above] for above in lineage(site.name) if above in skips), site.skip_reason)
        holders[id(site.tensor)].append(site)
    for site in found:
        site.shared = [other for other in holders[id(site.tensor)] if other is not site]
    return found


def own_sites(module: nn.Module, path: str = "") -> Iterator[Site]:
    """A module's own matrices, judged without the model around it."""
    for parameter, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
        name = _join(path, parameter)
        if parameter.endswith("bias"):
            continue
        if nn.parameter.is_lazy(tensor):
            yield Site(name, module, parameter, unsupported_reason="a lazy module that has not run yet")
        elif tensor.ndim >= 2:
            transposed = _transposed(module, parameter)
            reason = _not_linear_reason(module) if transposed is None else _unsupported_reason(module, tensor)
            yield Site(name, module, parameter, bool(transposed), reason, TABLE if is_table(module) else None)


def is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def lineage(name: str) -> Iterator[str]:
    """A dotted name, then the name of each module above it but the root."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def foreign_type(tensor: Tensor) -> str | None:
    """The type of a weight that another tool has quantized or sharded, or None."""
    if isinstance(tensor, QuantTensor) or nn.parameter.is_lazy(tensor):
        return None
    if hasattr(tensor, "__tensor_flatten__"):
        return type(tensor).__name__
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.element_size() == 1:
        return f"{str(tensor.dtype).removeprefix('torch.')} tensor"
    return None


def require_whole(model: nn.Module, done: str) -> None:
    if any(state_of(module).sharded for module in model.modules()):
        raise ValueError(f"this model holds one rank's shards, and cannot be {done}. Start from the whole model.")


def float_class(module: nn.Module) -> Any:
    """The module's class before it was quantized."""
    return getattr(type(module), "float_class", type(module))


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _transposed(module: nn.Module, parameter: str) -> bool | None:
    """Whether a layer's matrix or a table is stored as `[..., K, N]`, or None for any other parameter."""
    ndim = getattr(module, parameter).ndim
    if isinstance(module, nn.Linear) or (isinstance(module, nn.Embedding) and module.max_norm is None):
        return False if parameter == "weight" and ndim == 2 else None
    if hasattr(module, "is_transposed") and hasattr(module, "has_gate"):  # transformers' experts interface
        known = parameter in ("gate_up_proj", "up_proj", "down_proj") and ndim == 3
        return bool(module.is_transposed) if known else None
    rows = (families.MATRICES.get(cls.__name__, {}) for cls in type(module).__mro__)
    transposed = next((row[parameter] for row in rows if parameter in row), None)
    # Other libraries have a Conv1D that really is a convolution.
    return None if type(module).__name__ == "Conv1D" and not hasattr(module, "nf") else transposed


def _not_linear_reason(module: nn.Module) -> str:
    if is_table(module):
        return TABLE
    if isinstance(module, ConvNd):
        return CONVOLUTION
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "a parametrized weight, computed anew on each call"
    return f"{type(module).__name__} uses it in its own way, not as a linear layer"


def _unsupported_reason(module: nn.Module, tensor: Tensor) -> str | None:
    if not tensor.numel():
        return "it is empty"
    if tensor.dtype == torch.float64 or tensor.is_complex():
        return f"it is {tensor.dtype}, and kernels take float32, float16 or bfloat16"
    plain = isinstance(module, nn.Linear | nn.Embedding) and not foreign_type(tensor)
    if plain and "" in weights_read(float_class(module)):
        return f"{type(module).__name__} reads the weight directly"
    return None


def _read_by_ancestors(modules: dict[str, nn.Module]) -> dict[str, str]:
    read = {}
    for path, module in modules.items():
        if not (patterns := weights_read(float_class(module)) - {""}):
            continue
        classes = [cls.__name__ for cls in float_class(module).__mro__ if "forward" in vars(cls)]
        unused = [name for kind, names in families.UNUSED_READS if kind.fullmatch(classes[0]) for name in names]
        for below, _ in module.named_modules(remove_duplicate=False):
            if below and below.rpartition(".")[2] not in unused and any(_matches(below, p) for p in patterns):
                read[_join(path, below)] = f"{type(module).__name__} reads the weight directly"
    return read


def _matches(path: str, pattern: str) -> bool:
    return path.count(".") == pattern.count(".") and fnmatchcase(path, pattern)


def _skip_reasons(modules: dict[str, nn.Module]) -> dict[str, str]:
    """Modules and parameters that stay float by default, with all that is below them."""
    skip_reasons = dict.fromkeys(_towers(modules), "part of a vision or audio tower")
    skip_reasons |= dict.fromkeys(kept_in_fp32(modules), "the model asks to keep it in float32")
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        skip_reasons |= {_join(path, child): diffusion.OUTSIDE_BLOCKS for child in diffusion.outside_blocks(module)}
        if families.ADAPTERS.fullmatch(name):
            skip_reasons[path] = "a LoRA adapter"
        elif path and _is_router(name, module, modules[parent]):
            skip_reasons[path] = ROUTER
        elif families.RECURRENT_GATES.fullmatch(name) and hasattr(modules[parent], "A_log"):
            skip_reasons[path] = GATE
    return skip_reasons | dict.fromkeys(_heads(modules), HEAD)


def _is_router(name: str, module: nn.Module, parent: nn.Module) -> bool:
    if families.ROUTERS.fullmatch(name) or families.ROUTER_CLASSES.fullmatch(type(module).__name__):
        return not any("expert" in child for child, _ in module.named_children())
    if not families.GATES.fullmatch(name):
        return False
    outputs = getattr(module, "out_features", None)
    return any(
        "experts" in sibling or (isinstance(other, nn.ModuleList | nn.ModuleDict) and len(other) == outputs)
        for sibling, other in parent.named_children()
    )


def _heads(modules: dict[str, nn.Module]) -> Iterator[str]:
    declared = set()
    for module in modules.values():
        try:
            head = module.get_output_embeddings() if hasattr(type(module), "get_output_embeddings") else None  # type: ignore[operator]
        except (AttributeError, NotImplementedError):  # composite models pass the question to parts that lack it
            continue
        declared.add(id(head))
    tables = {module.weight.shape for module in modules.values() if isinstance(module, nn.Embedding)}
    last = next((path for path in reversed(modules) if isinstance(modules[path], nn.Linear)), None)
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        of_task = families.TASK_HEADS.fullmatch(name) and hasattr(modules[parent], "base_model_prefix")
        # A hand-written language model ends in a layer, outside its blocks, with the embedding table's shape.
        mirrors_table = path == last and not parent and (module.out_features, module.in_features) in tables
        if id(module) in declared or families.HEADS.fullmatch(name) or of_task or mirrors_table:
            yield path


def _towers(modules: dict[str, nn.Module]) -> set[str]:
    towers = {
        path
        for path, module in modules.items()
        if families.TOWERS.fullmatch(path.rpartition(".")[2])
        or (path and getattr(module, "main_input_name", None) in families.TOWER_INPUTS and not _has_text(module))
    }
    # With no text model beside it, the tower is the model.
    tables = (path for path, module in modules.items() if isinstance(module, nn.Embedding))
    return towers if any(towers.isdisjoint(lineage(path)) for path in tables) else set()


def _has_text(module: nn.Module) -> bool:
    config = getattr(module, "config", None)
    return hasattr(config, "vocab_size") or hasattr(config, "text_config")


def kept_in_fp32(modules: dict[str, nn.Module]) -> Iterator[str]:
    for path, module in modules.items():
        lists = (getattr(module, name, None) for name in KEEP_IN_FP32)
        if kept := [pattern for patterns in lists for pattern in patterns or ()]:
            for name, _ in module.named_parameters(remove_duplicate=False):
                if any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in kept):
                    yield _join(path, name)


def consumers(block: nn.Module, in_features: int) -> list[tuple[str, bool]]:
    """The block's weights that take `in_features` inputs, each with whether it is transposed."""
    found = (site for name, child in block.named_children() for site in own_sites(child, name))
    return [(site.name, site.transposed) for site in found if site.tensor.shape[-1 - site.transposed] == in_features]
