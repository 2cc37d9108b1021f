"""A config string as a torchao config, and the handler that `torchao.quantization.quantize_` calls for it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

from torch import Tensor, nn
from torchao.core.config import AOBaseConfig
from torchao.quantization.transform_module import register_quantize_module_handler

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme, parse
from aoquant.models.state import record_skip
from aoquant.models.structure import own_sites
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize import checks


@dataclass
class SchemeConfig(AOBaseConfig):
    """The torchao config that `config` returns: a wrapper of a config string."""

    string: str


def config(string: str | None) -> SchemeConfig:
    """The torchao config for a config string, for use with `torchao.quantization.quantize_`.

    `quantize_` then chooses the layers, and its default choice is not `apply_quant`'s: it takes the output head and
    routers, and misses fused experts and GPT-2's `Conv1D`. `report` says what happened.
    """
    return SchemeConfig(str(parse(string) or "none"))


def quantize(weight: Tensor, scheme: Scheme, *, transposed: bool = False, kernel: str | None = None) -> QuantTensor:
    """Round and pack a finite matrix, or a stack of experts one at a time. `transposed` is for `[..., K, N]`."""
    matrices = weight.detach().mT if transposed else weight.detach()
    if weight.ndim == 2:
        rounded = round_to_nearest(matrices, scheme)
        return QuantTensor.from_weight(rounded, weight.dtype, transposed=transposed, kernel=kernel)
    experts = (round_to_nearest(matrix, scheme) for matrix in matrices)
    return QuantTensor.from_experts(experts, len(weight), weight.dtype, transposed=transposed, kernel=kernel)


@register_quantize_module_handler(SchemeConfig)
def _handler(module: nn.Module, config: SchemeConfig, *, parameter_name: str | None = None) -> nn.Module:
    """Quantize one parameter, or all of the module's own matrices. torchao does not say where the module is."""
    if (scheme := parse(config.string)) is None:
        return module
    found, chosen = list(own_sites(module, type(module).__name__)), []
    if not found and isinstance(module, nn.Linear):
        warnings.warn(f"{type(module).__name__} stays float: its weight is computed, not stored", stacklevel=2)
    for site in found:
        if parameter_name not in (None, site.parameter):
            continue
        if site.unsupported_reason:
            record_skip(module, site.parameter, site.unsupported_reason)
            warnings.warn(f"{site.name} stays float: {site.unsupported_reason}", stacklevel=2)
        elif not checks.is_done(site, scheme):
            chosen.append(site)
    checks.check_values(chosen)
    for site in chosen:
        layer.install(module, site.parameter, quantize(site.tensor, scheme, transposed=site.transposed))
        record_skip(module, site.parameter, None)
    return module
