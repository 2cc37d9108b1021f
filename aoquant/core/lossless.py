"""Lossless conversions of a weight's `Spec`, for stacked experts that must share one and formats that allow only one.

A format may hold a weight with a smaller group size, or with scales of another dtype. The safetensors header then keeps
a record of the original under the module's name, such as `{"group_size": 128, "scale_dtype": "bfloat16", ...}`. Other
engines ignore it, and only size and speed depend on it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeGuard

import torch

from aoquant.core.scheme import Scheme
from aoquant.core.spec import Spec
from aoquant.core.weight import Weight

_RECORDED = ("group_size", "symmetric", "per_tensor")
SOME_FLOAT = "the checkpoint has some of its experts' matrices in float"
_SCALE_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


class Unfit(Exception):
    """Raised for quantized weights that cannot be held in one `QuantTensor`."""


def common(specs: Iterable[Spec]) -> Spec:
    """A spec to which weights of all these specs convert without loss."""
    first, *others = dict.fromkeys(specs)
    for other in others:
        ours, theirs = first.scheme, other.scheme
        if (ours.element, ours.activation) != (theirs.element, theirs.activation):
            raise Unfit(f"the checkpoint has parts of it in {ours} and in {theirs}")
        scheme = replace(
            ours,
            group_size=math.gcd(ours.group_size or 0, theirs.group_size or 0) or None,
            symmetric=ours.symmetric and theirs.symmetric,
            per_tensor=ours.per_tensor and theirs.per_tensor,
        )
        scale_dtype = torch.promote_types(first.scale_dtype, other.scale_dtype)
        first = replace(first, scheme=scheme, scale_dtype=scale_dtype, reordered=first.reordered or other.reordered)
    return first


def widen(weight: Weight, spec: Spec) -> Weight:
    """The same matrix, converted to a spec that `common` returned."""
    if spec.scheme.group_size and spec.scheme.group_size != weight.scheme.group_size:
        weight = weight.regroup(spec.scheme.group_size)
    order = weight.order
    if spec.reordered and order is None:
        order = torch.arange(weight.in_features, dtype=torch.int32, device=weight.codes.device)
    zeros = None if spec.scheme.symmetric else weight.zero_points()
    return Weight(spec.scheme, weight.codes, weight.scales.to(spec.scale_dtype), zeros, order, weight.row_scales)


def join(blocks: Sequence[Weight]) -> Weight:
    """One matrix from blocks of output rows that were quantized separately, such as gate_proj and up_proj."""
    if len(blocks) == 1:
        return blocks[0]
    spec = common(map(Spec.of, blocks))
    if spec.scheme.per_tensor and len({block.scales[0, 0].item() for block in blocks}) > 1:
        spec = replace(spec, scheme=replace(spec.scheme, per_tensor=False))
    blocks = [widen(block, spec) for block in blocks]
    orders = [block.order for block in blocks if block.order is not None]
    if not all(torch.equal(order, orders[0]) for order in orders):
        raise Unfit("the checkpoint's gate and up projections have different activation orders")
    return Weight.join(blocks)


def is_requantized(block: object, scheme: Scheme | None) -> TypeGuard[Weight]:
    """Whether a checkpoint's block is to be rounded again: from 8 bits to 4, where its own error counts for little."""
    return isinstance(block, Weight) and scheme is not None and block.scheme.bits > scheme.bits


def as_asked(weight: Weight, scheme: Scheme | None, name: str) -> Weight:
    """A checkpoint's quantized weight, or an error if the caller asked for a different scheme."""
    if scheme not in (None, weight.scheme):
        raise ValueError(
            f"{name} is already {weight.scheme} in the checkpoint, and making it {scheme} would add one error to "
            "the other. Leave out the config string, or give it with the float model. Only 8-bit weights are "
            "requantized, and only to 4 bits."
        )
    return weight


def record(spec: Spec) -> str:
    """A spec's record for the safetensors header, which `recall` reads."""
    form = {name: getattr(spec.scheme, name) for name in _RECORDED}
    return json.dumps(form | {"scale_dtype": str(spec.scale_dtype).removeprefix("torch.")}, separators=(",", ":"))


def recall(weight: Weight, text: str | None) -> Weight:
    """The weight converted back to its recorded spec if no value changes, and otherwise as it is."""
    try:
        form = json.loads(text or "")
        scheme = replace(weight.scheme, **{name: form[name] for name in _RECORDED})
        starts = torch.arange(0, weight.in_features, scheme.group_size or weight.in_features)
        groups = starts.to(weight.codes.device) // weight.group_size
        scales = weight.scales[..., groups].to(_SCALE_DTYPES[form["scale_dtype"]])
        zeros = None if scheme.symmetric else weight.zero_points()[..., groups]
        former = Weight(scheme, weight.codes, scales, zeros, weight.order, weight.row_scales)
        again = former.regroup(weight.group_size)
    except (ValueError, KeyError, TypeError, RuntimeError):  # no record, or another program's
        return weight
    same = torch.equal(again.scales.float(), weight.scales.float())
    same = same and (not scheme.is_integer or torch.equal(again.zero_points(), weight.zero_points()))
    return former if same and (not scheme.per_tensor or scales.amin() == scales.amax()) else weight
