"""torchao-native configs, such as `Int8WeightOnlyConfig`, run on the layers that `apply_quant` chooses."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torchao.core.config import AOBaseConfig
from torchao.quantization import quantize_
from torchao.utils import TorchAOBaseTensor

from aoquant.models.structure import Site, float_class, foreign_type


def is_native(tensor: Tensor) -> bool:
    return isinstance(tensor, TorchAOBaseTensor) and foreign_type(tensor) is not None


def unsupported_reason(site: Site) -> str | None:
    """The reason that a torchao-native tensor cannot replace this weight, or None."""
    inside_attention = isinstance(site.module, nn.modules.linear.NonDynamicallyQuantizableLinear)
    if float_class(site.module).forward is nn.Linear.forward and not inside_attention:
        return None
    return "torchao's own configs run plain nn.Linear layers only; a config string covers this one"


def quantize(site: Site, config: AOBaseConfig) -> Tensor:
    """The parameter that torchao makes of a weight, which is float if torchao skips it. The site is unchanged."""
    weight = site.tensor
    proxy = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    proxy.weight = nn.Parameter(weight.detach(), requires_grad=False)
    holder = nn.Sequential(proxy)
    quantize_(holder, _without_side_effects(config))
    if holder[0] is not proxy or type(proxy) is not nn.Linear:
        raise ValueError("it replaces modules, not weights, so pass it to torchao.quantization.quantize_ instead")
    return proxy.weight


def dry_run(site: Site, config: AOBaseConfig) -> bool:
    """Whether torchao takes such a weight. Raises if it fails, or if what it makes cannot run on this device."""
    try:
        with torch.no_grad():
            weight = quantize(site, config)
            nn.functional.linear(site.tensor.new_ones(32, weight.shape[1]), weight)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # torchao refuses with assertions, import errors and missing operators alike
        raise ValueError(
            f"torchao's {type(config).__name__} cannot run {site.name} ({list(site.tensor.shape)}, "
            f"{site.tensor.dtype}, {site.tensor.device}): {error}. A config string such as 'int8wo' runs everywhere."
        ) from error
    return is_native(weight)


def stored_bytes(tensor: Tensor) -> int:
    """The bytes that a tensor really holds. A subclass reports those of the float tensor that it imitates."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.numel() * tensor.element_size()
    return sum(stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])


def _without_side_effects(config: Any) -> Any:
    """A copy that leaves Inductor's settings and the matmul precision alone."""
    config = copy.copy(config)
    for name, value in vars(config).items():
        if name == "set_inductor_config":
            vars(config)[name] = False
        elif isinstance(value, AOBaseConfig):
            vars(config)[name] = _without_side_effects(value)
    return config
