"""Tensor-parallel linear layers, which hold one rank's shard, for those who write their own engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.core.spec import Spec
from aoquant.core.weight import Weight
from aoquant.models.structure import foreign_type
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from aoquant.parallel import collectives, splits

Matrix = Weight | Tensor


class ColumnParallelLinear(nn.Module):
    """A linear layer sharded by output features: it computes this rank's outputs from the whole input.

    Args:
        weight: The whole `[out, in]` matrix, quantized or float, or a list of them that read one input, such as q, k
            and v. Each is sharded by itself, and the output holds this rank's shard of each in turn.
        bias: The whole bias, or a list with a bias or None for each matrix.
        group: A process group or a 1-D device mesh. The default is all ranks.
        pieces: Shard each matrix only between this many equal pieces, such as its KV heads.
        gather_output: Return all the outputs on every rank, as the whole matrices would give them.
        dtype: Of the activations. The default is the weight's own; a `Weight` has none.
    """

    def __init__(
        self,
        weight: Matrix | Sequence[Matrix],
        bias: Tensor | Sequence[Tensor | None] | None = None,
        *,
        group: collectives.Group = None,
        pieces: int | None = None,
        gather_output: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        weights = list(weight) if isinstance(weight, Sequence) else [weight]
        biases = [None] * len(weights) if bias is None else list(bias) if isinstance(bias, Sequence) else [bias]
        if not weights or len(biases) != len(weights):
            raise ValueError(f"there are {len(weights)} matrices and {len(biases)} biases. Give one or None for each.")
        shapes = [_shape(*pair) for pair in zip(weights, biases, strict=True)]
        if len({columns for _, columns in shapes}) > 1:
            raise ValueError(f"matrices of shapes {shapes} cannot read one input")
        self.group, self.gather_output = collectives.resolve(group), gather_output
        dtype = _dtype(weights[0], dtype)
        runs = [_ranges(rows, pieces, self.group.size()) for rows, _ in shapes]
        self._sizes = [[len(run) for run in of_rank] for of_rank in zip(*runs, strict=True)]
        self.output_sizes = self._sizes[self.group.rank()]

        kept: list[Any] = []
        local_biases = []
        for whole, whole_bias, of_matrix in zip(weights, biases, runs, strict=True):
            run = of_matrix[self.group.rank()]
            rows, matrix = slice(run.start, run.stop), _unpacked(whole)
            kept.append(matrix.rows(rows).map(Tensor.clone) if isinstance(matrix, Weight) else matrix[rows].clone())
            local_biases.append(torch.zeros(len(run)) if whole_bias is None else whole_bias.detach()[rows])
        if _joinable(kept):
            kept = [Weight.join(kept)]
        self.parts = nn.ModuleList(_linear(matrix, dtype) for matrix in kept)
        if any(whole_bias is not None for whole_bias in biases):
            parts: list[Any] = list(self.parts)
            joined = torch.cat([whole_bias.to(parts[0].weight.device, dtype) for whole_bias in local_biases])
            for part, own in zip(parts, joined.split([part.out_features for part in parts]), strict=True):
                part.bias = nn.Parameter(own.clone(), requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        outputs = [part(input) for part in self.parts]
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        if not self.gather_output:
            return collectives.without_gradient(out, input)
        by_rank = collectives.all_gather(out, [sum(sizes) for sizes in self._sizes], self.group)
        shards = [each.split(sizes, -1) for each, sizes in zip(by_rank, self._sizes, strict=True)]
        return torch.cat([of_rank[index] for index in range(len(self.output_sizes)) for of_rank in shards], -1)


class RowParallelLinear(nn.Module):
    """A linear layer sharded by input features: it all-reduces the outputs, with the bias added once.

    The arguments are those of `ColumnParallelLinear`, for one matrix. With the same `pieces`, it takes what that gives.
    """

    def __init__(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        group: collectives.Group = None,
        pieces: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _, columns = _shape(weight, bias)
        self.group, dtype = collectives.resolve(group), _dtype(weight, dtype)
        run = _ranges(columns, pieces, self.group.size())[self.group.rank()]
        self.input_range = run
        self._width = len(run)  # this rank's in_features; pickles hold the name
        which, matrix = slice(run.start, run.stop), _unpacked(weight)
        self.part = _linear(matrix.columns(which) if isinstance(matrix, Weight) else matrix[:, which].clone(), dtype)
        if bias is not None and self.group.rank() == 0:
            self.part.bias = nn.Parameter(bias.to(self.part.weight.device, dtype, copy=True), requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1] != self._width:
            raise ValueError(
                f"this rank takes the {self._width} inputs in {self.input_range}, but got {input.shape[-1]}. "
                "Give this layer and the one before it the same pieces=."
            )
        return collectives.all_reduce(self.part(collectives.padded(input, self.part.in_features)), self.group)


def _shape(weight: Matrix, bias: Tensor | None) -> tuple[int, int]:
    if not isinstance(weight, Matrix) or (isinstance(weight, Tensor) and foreign_type(weight)):
        raise TypeError(f"the weight must be a float tensor or one that aoquant made, not {type(weight).__name__}")
    shape = weight.codes.shape if isinstance(weight, Weight) else weight.shape
    if len(shape) != 2:
        raise ValueError(f"the weight must be one matrix, not of shape {list(shape)}")
    rows, columns = shape[::-1] if isinstance(weight, QuantTensor) and weight.transposed else shape
    if bias is not None and bias.shape != (rows,):
        raise ValueError(f"a matrix with {rows} outputs needs its whole bias, not one of shape {list(bias.shape)}")
    return rows, columns


def _dtype(weight: Matrix, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None:
        return dtype
    if isinstance(weight, Weight):
        raise ValueError("a Weight does not say which dtype the activations have. Give dtype=.")
    return weight.dtype


def _ranges(features: int, pieces: int | None, ranks: int) -> list[range]:
    if pieces is not None and (type(pieces) is not int or pieces < 1 or features % pieces):
        raise ValueError(f"{features} features do not divide into {pieces!r:.60} equal pieces")
    if ranks > (limit := pieces or splits.max_ranks(features)):
        what = f"{pieces} pieces" if pieces else f"{features} features"
        raise ValueError(f"{what} cannot be split across {ranks} ranks. The sizes that work are 1 to {limit}.")
    if pieces is None:
        return splits.split_features(features, ranks)
    return [splits.scaled(run, features // pieces) for run in splits.partition(pieces, ranks)]


def _unpacked(weight: Matrix) -> Matrix:
    if isinstance(weight, QuantTensor):
        return weight.unpack()
    return weight if isinstance(weight, Weight) else weight.detach()


def _joinable(matrices: list[Any]) -> bool:
    """Whether they can be merged into one matmul."""
    if not all(isinstance(matrix, Weight) and not matrix.scheme.per_tensor for matrix in matrices):
        return False
    if len({Spec.of(matrix).with_rows(0) for matrix in matrices}) > 1:
        return False
    return all(matrix.order is None or torch.equal(matrix.order, matrices[0].order) for matrix in matrices)


def _linear(matrix: Matrix, dtype: torch.dtype) -> nn.Linear:
    rows, columns = _shape(matrix, None)
    linear = nn.Linear(columns, rows, bias=False, device="meta")
    if isinstance(matrix, Weight):
        layer.install(linear, "weight", QuantTensor.from_weight(matrix, dtype))
    else:
        linear.weight = nn.Parameter(matrix.to(dtype).contiguous(), requires_grad=False)
    return linear
