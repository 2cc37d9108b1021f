"""Folding of AWQ scales into the preceding norm or linear layer, which leaves the block's output unchanged.

Each likely place is tried on a few tokens, and is used only if the block's output stays as it was.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from aoquant.models.structure import Site
from aoquant.quantize.calibration.blocks import Batch
from aoquant.utils.compat.torch import tree_leaves


@dataclass(frozen=True)
class Fold:
    """One place to fold scales. The sites are those of a block's working copy, named from the block."""

    readers: Sequence[Site]  # their columns are multiplied
    source: Site  # its last outputs, one a channel, are divided
    channels: Tensor  # [K]: the channel that feeds each column
    offset: float = 0  # 1 for a norm that multiplies by `1 + weight`, as Gemma's does

    @property
    def num_channels(self) -> int:
        return int(self.channels.max()) + 1

    def storable(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """The nearest scales for which a norm's new weight is exact in `dtype`."""
        if self.source.tensor.ndim > 1:
            return scales
        gain = self.source.tensor + self.offset
        exact = gain / ((gain / scales - self.offset).to(dtype).float() + self.offset)
        return exact.where(exact.isfinite() & (exact > 0), 1)

    def parameters(self, scales: Tensor) -> dict[str, Tensor]:
        """The new value of each parameter that the scales touch."""
        columns = scales[self.channels]
        new = {site.name: site.tensor * (columns[:, None] if site.transposed else columns) for site in self.readers}
        weight = self.source.tensor
        outputs = weight.shape[-1 if self.source.transposed else 0]
        divisors = nn.functional.pad(scales, (outputs - len(scales), 0), value=1)
        by_row = weight.ndim == 2 and not self.source.transposed
        new[self.source.name] = (weight + self.offset) / (divisors[:, None] if by_row else divisors) - self.offset
        if isinstance(bias := getattr(self.source.module, "bias", None), nn.Parameter):
            new[self.source.name.removesuffix("weight") + "bias"] = bias / divisors
        return new


def find(block: nn.Module, probe: Batch, readers: Sequence[Site], sources: Mapping[str, Site | None]) -> Fold | None:
    """The first fold that preserves the block's output. `sources` are norms, and layers with their matrices."""
    input_sizes = {site.tensor.shape[-2 if site.transposed else -1] for site in readers}
    if len(input_sizes) != 1:
        return None
    expected, handed = probe.outputs(block)
    # Token by token, and against what the block adds: a small branch beside a large residual must not pass.
    added = expected - probe.states.to(expected) if expected.shape == probe.states.shape else expected
    tolerance = 1e-4 * added.norm(dim=-1) + 1e-6 * expected.norm(dim=-1)
    for fold in _candidates(block, readers, sources, input_sizes.pop()):
        # Powers of two cost no precision, and large ones show up a clamp that ordinary values would not reach.
        powers = torch.randint(13, (fold.num_channels,), generator=torch.Generator().manual_seed(0), device="cpu")
        found, changed = probe.outputs(block, fold.parameters(0.5 ** powers.to(expected)))
        if ((found - expected).norm(dim=-1) <= tolerance).all() and _same(changed, handed):
            return fold
    return None


def _same(found: object, expected: object) -> bool:
    """Whether later blocks get the same values. Scaled shared values would be undone only in this block."""
    pairs = zip(tree_leaves(found), tree_leaves(expected), strict=True)
    return all(
        a is b or ((a - b).norm() <= 1e-4 * b.norm() if b.is_floating_point() else torch.equal(a, b)) for a, b in pairs
    )


def _candidates(
    block: nn.Module, readers: Sequence[Site], sources: Mapping[str, Site | None], in_features: int
) -> Iterator[Fold]:
    columns = torch.arange(in_features, device=readers[0].tensor.device)
    for path, site in sources.items():
        module = block.get_submodule(path)
        if site is None:
            if isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.shape == (in_features,):
                yield from (Fold(readers, Site(f"{path}.weight", module, "weight"), columns, one) for one in (0, 1))
            continue
        attention = block.get_submodule(path.rpartition(".")[0])
        head_dim, num_kv_groups = getattr(attention, "head_dim", 0), getattr(attention, "num_key_value_groups", 1)
        maps = [columns]
        if head_dim and num_kv_groups > 1 and in_features % (head_dim * num_kv_groups) == 0:
            maps.append(columns // (head_dim * num_kv_groups) * head_dim + columns % head_dim)
        outputs = site.tensor.shape[-1 if site.transposed else 0]
        yield from (fold for channels in maps if (fold := Fold(readers, site, channels)).num_channels <= outputs)
