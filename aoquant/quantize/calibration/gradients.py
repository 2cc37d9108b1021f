"""The gradients of the whole model's loss at each layer's output, for rounding against that loss (YAQA).

With labels drawn from the model's own predictions, their covariance is the KL divergence's Hessian for that output.
Those of all layers would be larger than the model. So one backward pass, a block at a time, keeps only the gradients
at the blocks' outputs, and each block's are taken on to its layers when it is calibrated. Values that blocks hand on
beside the hidden states count as constants.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from aoquant.core.scheme import Scheme
from aoquant.models.structure import Site
from aoquant.quantize.calibration import blocks, sensitivity
from aoquant.quantize.calibration.blocks import Batch
from aoquant.quantize.calibration.methods import InputStats
from aoquant.utils.progress import progress

_TOKENS = 8192  # whose gradients are kept, for every block
_HEAD_TOKENS = 256  # whose logits exist at once
_PROBE_TOKENS = 16
# A token's gradient is divided by this power of its squared norm. At 0, a few tokens would decide the Hessian.
_TEMPERING = 0.4


def is_worthwhile(scheme: Scheme) -> bool:
    return scheme.bits == 4


def split(rows: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The sequences whose gradients are taken, from all over the text, and the others."""
    stride = -(-sum(map(len, rows)) // _TOKENS)
    return list(rows[::stride]), [row for index, row in enumerate(rows) if index % stride]


def at_blocks(
    model: nn.Module, members: Sequence[nn.Module], ids: Sequence[Tensor], batches: Sequence[Batch], start: int = 0
) -> dict[int, list[Tensor]]:
    """For each block from `start` on, the gradient at its output for each batch of `ids`, which enters the first."""
    inputs: list[list[Batch]] = []
    with progress("Taking gradients", 2 * len(members) - start, "block") as bar:
        for block in members:
            inputs.append([replace(batch, states=_stored(batch.states)) for batch in batches])
            copy = blocks.working_copy(block, blocks.work_device(block)).eval()
            batches = [batch.after(copy) for batch in batches]
            del copy
            bar.update()
        found, slopes = {}, _at_end(model, members, ids, batches)
        for index in reversed(range(start, len(members))):
            found[index] = slopes
            copy = blocks.working_copy(members[index], blocks.work_device(members[index])).eval()
            slopes = [_stored(_backward(copy, *pair)) for pair in zip(inputs.pop(), slopes, strict=True)]
            if not all(slope.isfinite().all() for slope in slopes):
                raise FloatingPointError(f"the gradients through block {index} are not finite")
            del copy
            bar.update()
    return found


def at_layers(
    block: nn.Module, sites: Mapping[str, Site], batches: Iterable[tuple[Batch, Tensor]]
) -> dict[str, InputStats]:
    """The statistics of the gradients at a working copy's matrices, from batches with those at the block's output."""
    found: dict[str, InputStats] = {}

    def observe(name: str, gradient: Tensor | None) -> None:
        if gradient is None or not gradient.numel():
            return
        rows = gradient.detach().reshape(-1, gradient.shape[-1])
        rows = rows / rows.abs().amax().clamp(min=1e-30)
        sizes = rows.square().sum(1, keepdim=True)
        mean = sizes.mean().clamp(min=1e-30)
        rows = rows * ((sizes / mean + 1e-3) ** -_TEMPERING * mean.rsqrt())
        found[name] = found[name].add(rows) if name in found else InputStats.of(rows)

    def watch(name: str, _: list[Any], output: object) -> None:
        out_features = sites[name].tensor.shape[sites[name].transposed]
        output = blocks.first(output)
        if isinstance(output, Tensor) and output.requires_grad and output.shape[-1] == out_features:
            output.register_hook(partial(observe, name))

    with blocks.hooked({name: site.module for name, site in sites.items()}, after=watch):
        for batch, slope in batches:
            _backward(block, batch, slope)
    return {name: stats for name, stats in found.items() if stats.square_sums.isfinite().all()}


def _stored(values: Tensor) -> Tensor:
    return values.to("cpu", torch.bfloat16)


def _backward(block: nn.Module, batch: Batch, slope: Tensor) -> Tensor:
    """The gradient at a working copy's input. Only plain attention gives the same one on every run on a GPU."""
    states = batch.states.to(next(block.parameters()).device, torch.float32, copy=True).requires_grad_()
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        output = replace(batch, states=states).run(block)
        return torch.autograd.grad(output, states, slope.to(output))[0]


def _at_end(
    model: nn.Module, members: Sequence[nn.Module], ids: Sequence[Tensor], batches: Sequence[Batch]
) -> list[Tensor]:
    """The gradients at the last block's output, through what the model does after it."""
    inside = {id(parameter) for block in members for parameter in block.parameters()}
    outside = [(name, parameter) for name, parameter in model.named_parameters() if id(parameter) not in inside]
    leaves = {name: sensitivity.detached_leaf(parameter) for name, parameter in outside}
    generator, found = torch.Generator().manual_seed(0), []
    with blocks.bypassed(model, members, ids[0][:1, :_PROBE_TOKENS]) as last, torch.enable_grad():
        for rows, batch in zip(ids, batches, strict=True):
            slope = torch.empty(batch.states.shape, dtype=torch.bfloat16, device="cpu")
            height = max(1, _HEAD_TOKENS // rows.shape[1])
            for row in range(0, len(rows), height):
                for token in range(0, rows.shape[1], _HEAD_TOKENS):
                    piece = slice(row, row + height), slice(token, token + _HEAD_TOKENS)
                    place = (slice(None), *piece) if batch.streams_first else piece
                    last.append(states := batch.states[place].clone().requires_grad_())
                    with sensitivity.widened(leaves.values()):
                        loss = sensitivity.sampled_loss(model, leaves, rows[piece].clone(), generator)
                        slope[place] = _stored(torch.autograd.grad(loss, states)[0])
            found.append(slope)
    return found
