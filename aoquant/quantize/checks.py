"""The checks on weights that run before anything is changed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from aoquant import kernels
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.models.structure import Site, foreign_type
from aoquant.nn.tensor import QuantTensor
from aoquant.utils.compat.transformers import ACCELERATE_HOOK


def is_done(site: Site, scheme: object) -> bool:
    """Whether the weight has this scheme already. One that is quantized in any other way is an error."""
    tensor = site.tensor
    if isinstance(tensor, QuantTensor):
        if tensor.spec.scheme == scheme:
            return True
        raise ValueError(
            f"{site.name} is already {tensor.spec.scheme}, and quantizing it again would add one error to the other. "
            "Reload the float model, or call aoquant.dequantize(model) first to accept that."
        )
    if kind := foreign_type(tensor):
        raise ValueError(
            f"{site.name} is not a plain float weight ({kind}): it is already quantized or sharded. "
            "Reload the float model, or pass its name to exclude=."
        )
    return False


def check_values(sites: Sequence[Site]) -> None:
    """Refuse weights that have no values here, or values that are not finite."""
    if absent := [site for site in sites if site.tensor.is_meta]:
        offloaded = any(getattr(getattr(site.module, ACCELERATE_HOOK, None), "offload", False) for site in absent)
        raise ValueError(
            f"{_some(absent)} offloaded to the CPU or to disk, and cannot be replaced there. Quantize while loading, "
            "with aoquant.load(name, torchao_config=...), or pass the offloaded layers to exclude=."
            if offloaded
            else f"{_some(absent)} on the meta device, with no values. Load the weights first."
        )
    # The extremes need no copy of the weight, and all are queued before the first GPU sync.
    finite = [_extremes(site.tensor).isfinite().all() for site in sites]
    if bad := [site for site, good in zip(sites, finite, strict=True) if not good]:
        value = "NaN" if _extremes(bad[0].tensor).isnan().any() else "infinity"
        raise ValueError(
            f"{_some(bad)} not finite (there is {value} in {'it' if len(bad) == 1 else 'the first'}). "
            "The checkpoint is damaged, or overflowed its dtype: load it again, in bfloat16 if it was float16."
        )


def check_kernel(site: Site, scheme: Scheme, kernel: str) -> None:
    """Refuse a forced kernel that cannot run the weight where it is."""
    tensor = site.tensor
    if isinstance(tensor, QuantTensor):
        spec = tensor.spec
    else:
        rows, columns = tensor.shape[-2:]
        out_features, in_features = (columns, rows) if site.transposed else (rows, columns)
        spec = Spec(scheme, out_features, in_features, scale_dtype(scheme))
    try:
        kernels.choose(spec, tensor.device, tensor.dtype, kernel)
    except ValueError as error:
        raise ValueError(f"{site.name}: {error}") from None


@cache
def scale_dtype(scheme: Scheme) -> torch.dtype:
    """The dtype of the scales that rounding gives, which kernel selection needs beforehand."""
    return round_to_nearest(torch.zeros(1, 1, device="cpu"), scheme).scales.dtype


def _extremes(tensor: Tensor) -> Tensor:
    return torch.stack([tensor.detach().amin(), tensor.detach().amax()])


def _some(sites: Sequence[Site]) -> str:
    if len(sites) == 1:
        return f"{sites[0].name} is"
    names = [site.name for site in sites]
    if len(names) > 4:
        names = [*names[:2], f"{len(names) - 3} more", names[-1]]
    return f"{', '.join(names[:-1])} and {names[-1]} are"
