"""The sensitivity of a model's output to each weight's quantization error, from a few backward passes.

To second order, an error `e` costs a KL divergence of `e F e / 2`, where `F` is the Fisher information: the covariance
of the gradient when the labels are drawn from the model's own predictions. Rounding errors are close to independent, so
`F`'s diagonal is enough, and one pass gives the cost of every scheme for every weight.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.models import running
from aoquant.models.structure import Site
from aoquant.utils.compat.torch import TorchDispatchMode, aten_grouped_mm

_GROUP = 32  # the smallest group: errors within it are of one size, so it needs one number
_CHUNK = 1 << 22  # elements taken to float32 at once
_MATMULS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, aten_grouped_mm)


class Sensitivity:
    """One tensor's diagonal Fisher information, compressed: squared gradients by group of 32, and by column."""

    def __init__(self, site: Site) -> None:
        self.site = site
        experts, rows, columns = self._matrices(site.tensor).shape
        self.groups = torch.zeros(experts, rows, -(-columns // _GROUP), dtype=torch.float32, device=site.tensor.device)
        self.columns = self.groups.new_zeros(experts, self.groups.shape[2] * _GROUP)

    def add(self, leaf: Tensor) -> None:
        """Add a gradient and drop it, so that the model's whole gradient never exists at once."""
        assert leaf.grad is not None
        for matrix, groups, columns in zip(self._matrices(leaf.grad), self.groups, self.columns, strict=True):
            for part in _chunks(matrix):
                squares = _padded(matrix[part].float().square())
                groups[part] += squares.unflatten(1, (-1, _GROUP)).sum(2)
                columns += squares.sum(0)
        leaf.grad = None

    def cost(self, scheme: Scheme) -> Tensor:
        """The expected KL divergence: half the Fisher-weighted squared error of round-to-nearest."""
        total = self.groups.new_zeros(())
        for matrix, groups, columns in zip(self._matrices(self.site.tensor), self.groups, self.columns, strict=True):
            fractions = columns.view(-1, _GROUP).clamp(min=1e-30)
            fractions = fractions / fractions.sum(1, keepdim=True)
            for part in _chunks(matrix):
                errors = _padded(round_to_nearest(matrix[part], scheme).dequantize().sub_(matrix[part]).square_())
                total += (errors.unflatten(1, (-1, _GROUP)).mul_(fractions).sum(2) * groups[part]).sum()
        return total / 2

    def _matrices(self, tensor: Tensor) -> Tensor:
        """As `[experts, N, K]`."""
        tensor = tensor.detach().mT if self.site.transposed else tensor.detach()
        return tensor if tensor.ndim == 3 else tensor.unsqueeze(0)


class _InFloat32(TorchDispatchMode):
    """A mode that runs 16-bit CPU matmuls in float32, for speed. It is below autograd, which so saves no copy."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _MATMULS or not _is_half(args[0]):
            return func(*args, **(kwargs or {}))
        return func(*(each.float() if _is_half(each) else each for each in args), **(kwargs or {})).to(args[0].dtype)


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dtype in (torch.float16, torch.bfloat16)


def widened(parameters: Iterable[Tensor]) -> AbstractContextManager[object]:
    """A context for a forward and a backward pass with these parameters."""
    return _InFloat32() if any(map(_is_half, parameters)) else nullcontext()


def measure(model: nn.Module, sites: Iterable[Site], rows: Iterable[Tensor]) -> dict[str, Sensitivity]:
    """Each site's sensitivity per token, over sequences of token ids. The model and its gradients are unchanged."""
    with torch.inference_mode(False), torch.enable_grad(), running.evaluating(model):
        found = {site.name: Sensitivity(site) for site in sites}
        leaves = {name: detached_leaf(parameter) for name, parameter in model.named_parameters()}
        first_names = {id(parameter): name for name, parameter in model.named_parameters()}
        for each in found.values():
            leaves[first_names[id(each.site.tensor)]].requires_grad_().register_post_accumulate_grad_hook(each.add)
        tokens, generator = 0, torch.Generator().manual_seed(0)
        for row in rows:
            ids = row.reshape(1, -1).clone()
            running.check_ids(model, ids)
            with widened(leaves.values()):
                if (loss := sampled_loss(model, leaves, ids, generator)).requires_grad:
                    loss.backward()
            tokens += ids.numel()
        for each in found.values():
            if not each.groups.isfinite().all():
                raise ValueError(
                    f"the effect of {each.site.name} on the output is NaN or infinite. If the model is in float16, "
                    "load it in bfloat16 or float32."
                )
            each.groups /= tokens
        _fill_unreached(list(found.values()))
    return found


def detached_leaf(parameter: Tensor) -> Tensor:
    """A detached view of a parameter, or a copy if it is an inference tensor, which autograd cannot use."""
    return parameter.detach().clone() if parameter.is_inference() else parameter.detach()


def sampled_loss(model: nn.Module, leaves: Mapping[str, Tensor], ids: Tensor, generator: torch.Generator) -> Tensor:
    """A random sum whose gradient's covariance is the Fisher information."""
    output = running.forward(model, ids, leaves)
    values = (output if isinstance(output, Tensor) else output[0]).float().flatten(0, -2)
    if not running.predicts_tokens(model):
        # For hidden states rather than logits, the measure is the squared change of their direction.
        noise = torch.randn(values.shape, generator=generator, device="cpu").to(values.device)
        return (nn.functional.normalize(values) * noise).sum()
    draws = torch.rand(len(values), 1, generator=generator, device="cpu").to(values.device)
    labels = torch.searchsorted(values.detach().softmax(1).cumsum(1), draws).clamp_(max=values.shape[1] - 1)
    return nn.functional.cross_entropy(values, labels.squeeze(1), reduction="sum")


def _fill_unreached(found: list[Sensitivity]) -> None:
    """Give the median sensitivity to what the text never reached, such as an idle expert or a vision tower."""
    means = torch.cat([each.groups.mean((1, 2)).cpu() for each in found])
    if not means.any():
        raise ValueError("the model's output does not depend on any weight that can be quantized.")
    for each in found:
        each.groups[~each.groups.flatten(1).any(1)] = means[means > 0].median().item()


def _chunks(matrix: Tensor) -> list[slice]:
    height = max(1, _CHUNK // matrix.shape[1])
    return [slice(start, start + height) for start in range(0, len(matrix), height)]


def _padded(matrix: Tensor) -> Tensor:
    return nn.functional.pad(matrix, (0, extra)) if (extra := -matrix.shape[1] % _GROUP) else matrix
