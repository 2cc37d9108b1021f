"""The gated delta rule as a fused mixer: the norm, the projections, the convolution, the state and the gated norm."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aoquant.engine.fused.projection import Projection
from aoquant.engine.spec import GatedDelta
from aoquant.kernels.cuda.norm.rms_norm import Norm, Residual, add_rms_norm
from aoquant.kernels.cuda.recurrent import delta
from aoquant.kernels.cuda.recurrent.delta import CHUNK, CONV_WIDTH, HEAD_DIMS, MAX_DRAFTS, DeltaRule, Heads, Layer

Kernels = DeltaRule
_RUN_WORDS = len(delta.RUN.fields)


class Run(NamedTuple):
    """Consecutive rows of a step that belong to one sequence."""

    first: int
    count: int  # type: ignore[assignment]
    read: int  # the address of the slot that it goes on from, or 0 for zeros
    writes: Sequence[int]  # those of the slots that take the state after each of its last tokens; one may be `read`


def why_not(spec: GatedDelta) -> str | None:
    if spec.key_dim not in HEAD_DIMS or spec.value_dim not in HEAD_DIMS:
        return f"it needs recurrent heads of 32, 64 or 128, not keys of {spec.key_dim} and values of {spec.value_dim}"
    if spec.num_value_heads % spec.num_key_heads:
        return "it needs the same number of value heads for each recurrent key head"
    if spec.conv.shape[-1] != CONV_WIDTH:
        return f"it needs a convolution of {CONV_WIDTH} tokens, not {spec.conv.shape[-1]}"
    if spec.norm.weight is None or spec.norm.plus_one or len(spec.norm.weight) != spec.value_dim:
        return "it needs a gated norm that multiplies each head by one plain weight"
    dtype = spec.qkvz[0].weight.dtype
    if spec.conv.dtype != dtype or any(each.dtype not in (dtype, torch.float32) for each in _vectors(spec)):
        return f"it needs the convolution in {dtype}, and A_log, dt_bias and the gated norm in that or float32"
    for layers, widths in zip((spec.qkvz, spec.gates), _widths(spec), strict=True):
        ends = [end * spec.num_key_heads for end in accumulate(widths)]
        found = list(accumulate(layer.weight.shape[0] for layer in layers))
        if found[-1] != ends[-1] or not set(found) <= set(ends[-1:] if spec.grouped else ends):
            return "the widths of its recurrent layers' projections do not match their heads"
    return None


def state_bytes(spec: GatedDelta) -> int:
    """One layer's part of a slot, a multiple of 256."""
    return _heads(spec).state_bytes


def read(spec: GatedDelta, part: Tensor) -> tuple[Tensor, Tensor]:
    """The `[value heads, key_dim, value_dim]` state in `state_bytes` bytes, and the convolution's last three inputs."""
    return delta.read_state(_heads(spec), part, spec.conv.dtype)


def table_words(num_tokens: int, num_runs: int) -> int:
    """`num_runs` is the most runs of a step with prompts, or 0 for a decode step. A table of zeros is all padding."""
    return (num_runs or num_tokens) * _RUN_WORDS


def fill_table(words: np.ndarray, runs: Sequence[Run], num_tokens: int, num_runs: int) -> None:
    """Write the table that the kernels read to the first `table_words` of the int64 `words`."""
    entries = words[: table_words(num_tokens, num_runs)].reshape(-1, _RUN_WORDS)
    entries.fill(0)
    if not runs:
        return
    assert all(run.first + run.count <= num_tokens and 0 < len(run.writes) <= run.count for run in runs)
    if num_runs:
        runs = sorted(runs, key=lambda run: -run.count)
        chunks = accumulate((-(-run.count // CHUNK) * (run.count > 1) for run in runs), initial=0)
        entries[: len(runs)] = [(*run[:3], *run.writes, chunk) for run, chunk in zip(runs, chunks, strict=False)]
        return
    assert all(run.count <= MAX_DRAFTS for run in runs)
    rows = [
        (run.first + token, -1 if token else run.count, run.read, write, 0)
        for run in runs
        for token, write in enumerate([0] * (run.count - len(run.writes)) + [*run.writes])
    ]
    entries[[row[0] for row in rows]] = rows


class Mixer:
    """`offset` is the bytes from a slot's address to this layer's part of it. See `DeltaRule` on repeating a call."""

    def __init__(self, spec: GatedDelta, kernels: Kernels, offset: int) -> None:
        self._spec, self._kernels = spec, kernels
        self._qkvz, self._gates = Projection(spec.qkvz), Projection(spec.gates)
        self._qkvz_widths, self._gate_widths = _widths(spec)
        self._layer = Layer(_heads(spec), spec.conv, *_vectors(spec), offset)
        self._gate_weights = None
        if all(_is_plain(layer, spec.conv.dtype) for layer in spec.gates):
            self._gate_weights = self._by_head([layer.weight.detach().T for layer in spec.gates], self._gate_widths)

    def __call__(
        self, residual: Residual, norm: Norm, table: Tensor, num_runs: int, drafts: bool = False
    ) -> tuple[Residual, Tensor]:
        gates = None if num_runs or norm.weight is None else self._gate_weights
        gate_norm = norm if gates else None
        if gates:
            residual, qkvz = self._qkvz.after_norm(residual, norm)
            assert not residual.pending
        else:
            residual, x = add_rms_norm(residual, norm)
            gates, qkvz = self._by_head(self._gates(x), self._gate_widths), self._qkvz(x)
        inputs = [*self._by_head(qkvz, self._qkvz_widths), *gates]
        if num_runs:
            return residual, self._kernels.prefill(self._layer, inputs, table, num_runs)
        return residual, self._kernels.decode(self._layer, inputs, table, residual.base, gate_norm, drafts)

    def _by_head(self, outputs: Sequence[Tensor], widths: list[int]) -> Sequence[Tensor]:
        """Views of the projections' outputs, one of `[tokens, key heads, width]` for each of the `widths`."""
        heads = self._spec.num_key_heads
        if self._spec.grouped:
            return outputs[0].unflatten(1, (heads, -1)).split_with_sizes(widths, 2)
        parts: list[Tensor] = []
        for rest in outputs:
            while rest.shape[1]:
                part, rest = rest.tensor_split([heads * widths[len(parts)]], 1)
                parts.append(part.unflatten(1, (heads, -1)))
        return parts


def _is_plain(layer: nn.Linear, dtype: torch.dtype) -> bool:
    """Whether the decode kernel can apply this layer itself."""
    weight = layer.weight
    if type(weight) is not nn.Parameter or weight.dtype != dtype or layer.bias is not None:
        return False
    return weight.is_contiguous() and not weight.data_ptr() % 16 and weight.shape[1] <= delta.MAX_HIDDEN_SIZE


def _widths(spec: GatedDelta) -> tuple[list[int], list[int]]:
    """For one key head, those of q, k, v and z, and those of b and a."""
    group = spec.num_value_heads // spec.num_key_heads
    return [spec.key_dim] * 2 + [group * spec.value_dim] * 2, [group] * 2


def _vectors(spec: GatedDelta) -> tuple[Tensor, Tensor, Tensor]:
    assert spec.norm.weight is not None
    return spec.a_log, spec.dt_bias, spec.norm.weight


def _heads(spec: GatedDelta) -> Heads:
    float32 = tuple(each.dtype == torch.float32 for each in _vectors(spec))
    return Heads(spec.num_key_heads, spec.num_value_heads, spec.key_dim, spec.value_dim, spec.norm.eps, float32)
