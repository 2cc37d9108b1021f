"""Mixed-precision allocation: the scheme for each layer that fits a memory budget with the least KL divergence."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from aoquant import kernels
from aoquant.core.budget import Budget
from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import STRINGS, Scheme
from aoquant.core.spec import Spec
from aoquant.models import families, running
from aoquant.models.structure import HEAD, TABLE, Site, sites
from aoquant.quantize import checks
from aoquant.quantize.calibration import journal, sensitivity
from aoquant.quantize.report import report
from aoquant.quantize.selection import Patterns, listed, require_some, select
from aoquant.utils.progress import progress

ROWS, LENGTH = 8, 128  # the sequences on which sensitivity is measured
SCHEMES = [STRINGS[f"int4wo-{group}"] for group in ("per_row", 256, 128, 64, 32)] + [STRINGS["int8wo"]]
_STEPS = 1 << 16  # into which the bytes to spend are cut
_EXPERT = re.compile(r"(.*\bexperts)\..*")


@dataclass
class Group:
    """Tensors that must share a scheme, each by its first site, and the bytes that each scheme takes."""

    sites: list[Site]
    sizes: dict[Scheme | None, int]


def plan(
    model: nn.Module,
    budget: Budget,
    samples: Callable[[int, int], Sequence[Tensor]],
    *,
    exclude: Patterns = None,
    include: Patterns = None,
    kernel: str | None = None,
) -> dict[str, str]:
    """The mapping for `apply_quant` that fits the budget and changes the output least. The model is not changed.

    `samples(count, length)` gives sequences of token ids. It is called only once the budget is known to be feasible.
    """
    parameters = sum(parameter.numel() for parameter in model.parameters())
    limit, size = budget.bytes_for(parameters), report(model).bytes_after
    if size <= limit:
        warnings.warn(f"the model takes {size:,} bytes and so fits {budget} already. Nothing changes.", stacklevel=3)
        return {"*": "none"}
    groups = find_groups(model, exclude, include, kernel)
    smallest = size - sum(group.sizes[None] - min(group.sizes.values()) for group in groups)
    if smallest > limit:
        raise ValueError(
            f"{budget} is {limit:,} bytes, and the smallest that this model can be made is {smallest:,}: "
            f"'auto-{-(-smallest * 800 // parameters) / 100:g}bit' or 'auto-{-(-smallest // 1000) / 1000:.3f}MB'."
        )
    if running.token_table(model) is None:
        raise ValueError(f"{budget} measures a model on tokens, and this one takes none. Name a scheme or a mapping.")
    if active_journal := journal.current():
        active_journal.require_room(limit, keys_known=False)
    rows = samples(ROWS, LENGTH)
    # A GPU's gradients vary from run to run, and another plan would orphan the journal's blocks.
    options = [([site.name for site in group.sites], group.sizes) for group in groups]
    return journal.remember(
        "plan",
        model,
        [limit, options, *rows],
        lambda: mapping(groups, choose(groups, costs(model, groups, rows), limit - smallest)),
    )


def find_groups(
    model: nn.Module, exclude: Patterns = None, include: Patterns = None, kernel: str | None = None
) -> list[Group]:
    """The groups of all weights that `apply_quant` would select, with lm_head and the token embedding."""
    embedding = running.token_table(model)
    extra = [
        site.name
        for site in sites(model)
        if not site.unsupported_reason
        and (site.skip_reason == HEAD or (site.skip_reason == TABLE and site.module is embedding))
    ]
    choices = select(model, "auto", exclude=exclude, include=[*listed(include), *extra])
    require_some(choices)
    chosen = {choice.site.name: choice.site for choice in choices if choice.scheme}
    # Untying lm_head from the embedding would add memory.
    whole = [site for site in chosen.values() if all(other.name in chosen for other in site.shared)]
    first: dict[int, Site] = {}
    tensors = [site for site in whole if first.setdefault(id(site.tensor), site) is site]
    for site in tensors:
        checks.is_done(site, None)  # which refuses a weight that is quantized already
    checks.check_values(tensors)

    members = defaultdict(list)
    for site in tensors:
        members[_group_name(site.name)].append(site)
    known: dict[tuple[object, ...], dict[Scheme | None, int]] = {}
    groups = []
    for together in members.values():
        sizes = []
        for site in together:
            kind = (site.tensor.shape, site.transposed, site.tensor.dtype, site.tensor.device)
            sizes.append(known.get(kind) or known.setdefault(kind, _sizes(site, kernel)))
        common = [scheme for scheme in sizes[0] if all(scheme in each for each in sizes)]
        groups.append(Group(together, {scheme: sum(each[scheme] for each in sizes) for scheme in common}))
    return groups


def costs(model: nn.Module, groups: Sequence[Group], rows: Sequence[Tensor]) -> list[dict[Scheme | None, float]]:
    """For each group, the KL divergence that each scheme is expected to add."""
    with progress("Measuring", len(rows), "window", rows) as bar:
        measured = sensitivity.measure(model, (site for group in groups for site in group.sites), bar)
    with progress("Trying schemes", len(groups), "layer", groups) as bar:
        return [
            {s: sum(measured[site.name].cost(s).item() for site in group.sites) if s else 0.0 for s in group.sizes}
            for group in bar
        ]


def choose(groups: Sequence[Group], costs: Sequence[dict[Scheme | None, float]], spare: int) -> list[Scheme | None]:
    """The schemes of least cost within `spare` bytes above the smallest size: a knapsack over rounded-up sizes."""
    step = max(1, -(-spare // _STEPS))
    best = np.zeros(spare // step + 1)  # by the steps allowed, for the groups so far
    history = []
    for group, own in zip(groups, costs, strict=True):
        least = min(group.sizes.values())
        options = [(-(-(size - least) // step), scheme) for scheme, size in group.sizes.items()]
        options.sort(key=lambda option: option[0])
        totals = np.full((len(options), len(best)), np.inf)
        for row, (steps, scheme) in zip(totals, options, strict=True):
            row[steps:] = best[: max(len(best) - steps, 0)] + own[scheme]
        history.append((options, totals.argmin(0).astype(np.uint8)))
        best = totals.min(0)
    remaining, chosen = len(best) - 1, []
    for options, choices in reversed(history):
        steps, scheme = options[choices[remaining]]
        remaining -= steps
        chosen.append(scheme)
    return chosen[::-1]


def mapping(groups: Sequence[Group], schemes: Sequence[Scheme | None]) -> dict[str, str]:
    pairs = zip(groups, schemes, strict=True)
    return {
        place.name: str(scheme or "none")
        for group, scheme in pairs
        for site in group.sites
        for place in (site, *site.shared)
    }


def _group_name(name: str) -> str:
    """One name for the layers that engines fuse into one matmul: q, k and v, gate and up, or a block's experts."""
    if experts := _EXPERT.fullmatch(name):
        return experts[1]
    parent, _, layer = name.rpartition(".")[0].rpartition(".")
    merged = next((names for names in families.MERGED if layer in names), None)
    return f"{parent}.{'+'.join(merged)}" if merged else name


def _sizes(site: Site, forced: str | None) -> dict[Scheme | None, int]:
    """The bytes of each scheme on the kernel that it would get, padding included, from packing shapes alone."""
    tensor = site.tensor
    shape = (tensor.mT if site.transposed else tensor).shape
    sizes: dict[Scheme | None, int] = {None: tensor.nbytes}
    for scheme in SCHEMES:
        if (scheme.group_size or 0) >= shape[-1]:
            continue  # the same as per-channel scales
        weight = round_to_nearest(torch.empty(shape[-2:], device="meta"), scheme)
        spec = Spec.of(weight)
        if forced is None or kernels.objection(kernels.named(forced), spec, tensor.device, tensor.dtype) is None:
            packed = kernels.choose(spec, tensor.device, tensor.dtype, forced)[0].pack(weight)
            sizes[scheme] = shape[:-2].numel() * sum(part.nbytes for part in packed if part is not None)
    if len(sizes) == 1 and forced:
        checks.check_kernel(site, SCHEMES[0], forced)
    return sizes
