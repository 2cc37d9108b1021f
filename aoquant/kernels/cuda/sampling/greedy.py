"""Greedy decoding's choice of the next tokens, as one launch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.marlin import programs
from aoquant.kernels.marlin.launch import Gpu, Launch, Launcher


class Sequences(NamedTuple):
    """Contiguous tensors, in the order of `Args` in cuda/pick.cu."""

    seen: Tensor  # bool [rows, vocabulary]
    penalties: Tensor  # float32 [rows]
    first_columns: Tensor  # int64 like the rest, [vocabulary]
    tokens: Tensor  # [rows, columns]; gets -1 where the logits are NaN or infinite
    last: Tensor  # [rows]
    column: Tensor  # [1], of the last tokens


def pick_launch(gpu: Gpu, bf16: bool, rows: int, vocabulary: int) -> Launch:
    blocks = max(1, min(-(-vocabulary // 1024), 2 * gpu.processors // rows))
    return Launch(programs.program("pick", gpu, bf16), (blocks, rows), 1024)


class Greedy:
    def __init__(self, gpu: Gpu, dtype: torch.dtype, sequences: Sequences) -> None:
        rows, vocabulary = sequences.seen.shape
        launch = pick_launch(gpu, dtype == torch.bfloat16, rows, vocabulary)
        self._launcher = Launcher(launch, sequences.seen.get_device())
        self._tensors = *sequences, sequences.tokens.new_zeros(rows + 1)
        self._sizes = vocabulary, sequences.tokens.shape[1]

    def __call__(self, logits: Tensor) -> None:
        logits = logits.contiguous()
        self._launcher.with_words(logits.data_ptr(), *(tensor.data_ptr() for tensor in self._tensors), *self._sizes)
