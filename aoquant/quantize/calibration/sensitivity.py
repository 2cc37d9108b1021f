"""How far an error in each weight moves a model's output, from a few backward passes.

To second order, an error `e` costs a KL divergence of `e F e / 2`, where `F` is the Fisher information: the covariance
of the gradient when the labels are drawn from the model's own predictions. Rounding errors are close to independent, so
`F`'s diagonal is enough, and one pass prices every scheme for every weight.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.models import running
from aoquant.models.structure import Site

_RUN = 32  # the smallest group: errors within it are of one size, so it needs one number
_CHUNK = 1 << 22  # elements taken to float32 at once
_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten._grouped_mm)


class Sensitivity:
    """One tensor's squared gradients, in a thirtieth of its size: by run of columns in each row, and by column."""

    def __init__(self, site: Site) -> None:
        self.site = site
        experts, rows, columns = self._matrices(site.tensor).shape
        self.runs = torch.zeros(experts, rows, -(-columns // _RUN), dtype=torch.float32, device=site.tensor.device)
        self.columns = self.runs.new_zeros(experts, self.runs.shape[2] * _RUN)

    def take(self, leaf: Tensor) -> None:
        """Add a gradient and drop it, so that the model's whole gradient never exists at once."""
        assert leaf.grad is not None
        for matrix, runs, columns in zip(self._matrices(leaf.grad), self.runs, self.columns, strict=True):
            for part in _chunks(matrix):
                squares = _padded(matrix[part].float().square())
                runs[part] += squares.unflatten(1, (-1, _RUN)).sum(2)
                columns += squares.sum(0)
        leaf.grad = None

    def cost(self, scheme: Scheme) -> Tensor:
        """Half the Fisher-weighted square of the error that plain rounding makes."""
        total = self.runs.new_zeros(())
        for matrix, runs, columns in zip(self._matrices(self.site.tensor), self.runs, self.columns, strict=True):
            shares = columns.view(-1, _RUN).clamp(min=1e-30)
            shares = shares / shares.sum(1, keepdim=True)
            for part in _chunks(matrix):
                errors = _padded(round_to_nearest(matrix[part], scheme).dequantize().sub_(matrix[part]).square_())
                total += (errors.unflatten(1, (-1, _RUN)).mul_(shares).sum(2) * runs[part]).sum()
        return total / 2

    def _matrices(self, tensor: Tensor) -> Tensor:
        """As `[experts, N, K]`."""
        tensor = tensor.detach().mT if self.site.transposed else tensor.detach()
        return tensor if tensor.ndim == 3 else tensor.unsqueeze(0)


class _InFloat32(TorchDispatchMode):
    """Many CPUs multiply 16-bit floats far more slowly. Below autograd, which so keeps no float32 copy of a weight."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _PRODUCTS or not _is_narrow(args[0]):
            return func(*args, **(kwargs or {}))
        return func(*(each.float() if _is_narrow(each) else each for each in args), **(kwargs or {})).to(args[0].dtype)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dtype in (torch.float16, torch.bfloat16)


def measure(model: nn.Module, sites: Iterable[Site], rows: Iterable[Tensor]) -> dict[str, Sensitivity]:
    """Each site's sensitivity a token, over rows of token ids. The model and its gradients are left as they were."""
    with torch.inference_mode(False), torch.enable_grad(), running.evaluating(model):
        found = {site.name: Sensitivity(site) for site in sites}
        leaves = {name: _stand_in(parameter) for name, parameter in model.named_parameters()}
        first_names = {id(parameter): name for name, parameter in model.named_parameters()}
        for each in found.values():
            leaves[first_names[id(each.site.tensor)]].requires_grad_().register_post_accumulate_grad_hook(each.take)
        tokens, generator = 0, torch.Generator().manual_seed(0)
        for row in rows:
            ids = row.reshape(1, -1).clone()
            running.check_ids(model, ids)
            with _InFloat32() if any(map(_is_narrow, leaves.values())) else nullcontext():
                if (loss := _loss(model, leaves, ids, generator)).requires_grad:
                    loss.backward()
            tokens += ids.numel()
        for each in found.values():
            if not each.runs.isfinite().all():
                raise ValueError(
                    f"the effect of {each.site.name} on the output is NaN or infinite. If the model is in float16, "
                    "load it in bfloat16 or float32."
                )
            each.runs /= tokens
        _fill_gaps(list(found.values()))
    return found


def _stand_in(parameter: Tensor) -> Tensor:
    """The same memory, unless it was made in inference mode, which autograd cannot use."""
    return parameter.detach().clone() if parameter.is_inference() else parameter.detach()


def _loss(model: nn.Module, leaves: Mapping[str, Tensor], ids: Tensor, generator: torch.Generator) -> Tensor:
    """A random sum whose gradient's covariance is the Fisher information."""
    output = running.forward(model, ids, leaves)
    values = (output if isinstance(output, Tensor) else output[0]).float().flatten(0, -2)
    if not running.predicts_tokens(model):
        # For states rather than logits, the measure is the squared change of their direction.
        noise = torch.randn(values.shape, generator=generator, device="cpu").to(values.device)
        return (nn.functional.normalize(values) * noise).sum()
    draws = torch.rand(len(values), 1, generator=generator, device="cpu").to(values.device)
    labels = torch.searchsorted(values.detach().softmax(1).cumsum(1), draws).clamp_(max=values.shape[1] - 1)
    return nn.functional.cross_entropy(values, labels.squeeze(1), reduction="sum")


def _fill_gaps(found: list[Sensitivity]) -> None:
    """What the text never reached, such as an idle expert or a tower, is taken to be typical rather than harmless."""
    means = torch.cat([each.runs.mean((1, 2)).cpu() for each in found])
    if not means.any():
        raise ValueError("the model's output does not depend on any weight that can be quantized.")
    for each in found:
        each.runs[~each.runs.flatten(1).any(1)] = means[means > 0].median().item()


def _chunks(matrix: Tensor) -> list[slice]:
    height = max(1, _CHUNK // matrix.shape[1])
    return [slice(start, start + height) for start in range(0, len(matrix), height)]


def _padded(matrix: Tensor) -> Tensor:
    return nn.functional.pad(matrix, (0, extra)) if (extra := -matrix.shape[1] % _RUN) else matrix
