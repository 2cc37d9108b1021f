"""The relative quantization error of a weight, estimated from the quantized weight alone.

Rounding to steps of size s adds noise of variance s² / 12. So nothing is recorded while a model is quantized, and a
checkpoint whose float weights were never seen has an error too.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from aoquant.core.elements import Codebook, ScaleFormat
from aoquant.core.weight import Weight
from aoquant.nn.tensor import QuantTensor

_ROWS = 64  # sampled from each weight
_EXPERTS = 4  # that those rows are sampled from
_END_SHARES = {ScaleFormat.HALF: 0.6, ScaleFormat.E4M3: 0.6, ScaleFormat.E8M0: 0.85}  # of the gap at a table's end


def rounding_error(tensor: QuantTensor) -> float | None:
    """About the mean over rows of `|quantized - float| / |float|`. None if there are no values, or broken ones.

    The norm of the whole matrix would be dominated by a few large rows, which a sample misses.
    """
    if tensor.is_meta:
        return None
    packed, spec = tensor.packed, tensor.spec
    matrices = [packed] if tensor.experts is None else [*map(packed.expert, _evenly_spaced(tensor.experts, _EXPERTS))]
    ids = torch.tensor(_evenly_spaced(spec.out_features, _ROWS // len(matrices)), device=tensor.device)
    rows = Weight.join([replace(tensor.plan.kernel.rows(matrix, spec, ids), order=None) for matrix in matrices])
    steps, values = _norms(rows).cpu()
    error = (steps / values)[values != 0].mean().item() / math.sqrt(12) if values.any() else 0.0
    return float(f"{error:.3g}") if math.isfinite(error) else None


def _evenly_spaced(total: int, limit: int) -> list[int]:
    count = min(total, limit)
    return [n * (total - 1) // max(1, count - 1) for n in range(count)]


def _table_steps(element: Codebook) -> list[float]:
    """For each code, the even step that would add as much noise as its gaps on both sides.

    A group's peak lies at the table's end, or as near as its scale can put it, so most weights there lose little.
    """
    levels = sorted(set(element.values))
    gaps = [high - low for low, high in pairwise(levels)]
    steps = [math.sqrt((a**3 + b**3) / (a + b)) for a, b in pairwise(gaps)]
    share = _END_SHARES[element.scale_format]
    steps = [gaps[0] * share, *steps, gaps[-1] * share]
    return [steps[levels.index(value)] for value in element.values]


def _norms(rows: Weight) -> Tensor:
    """Each row's norm, of the step at each value and of the values, as `[2, rows]`."""
    values = rows.dequantize()
    if isinstance(element := rows.scheme.element_type, Codebook):
        scales = rows.full_scales().repeat_interleave(rows.group_size, 1)[:, : rows.in_features]
        steps = values.new_tensor(_table_steps(element))[rows.codes.int()] * scales
    else:
        # A code's last bit leads to a neighbour. That of fp8's largest number is NaN.
        steps = replace(rows, codes=rows.codes ^ 1).dequantize().sub_(values).nan_to_num_(0)
    both = torch.nn.functional.pad(torch.stack([steps, values]), (0, -rows.in_features % rows.group_size))
    groups = torch.linalg.vector_norm(both.unflatten(2, (-1, rows.group_size)), dim=3)
    # A group of zeros lost nothing, whatever scale its checkpoint gave it.
    return torch.linalg.vector_norm(groups * (groups[1] != 0), dim=2)
