"""Greedy decoding's choice of the next tokens, as one launch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.kernels.cuda.runtime import Gpu, Launch, Source, Struct, bind

_ARGS = Struct(
    logits="const u16*",  # [rows, vocabulary]
    seen="u8*",  # the same shape: whether the repetition penalty applies
    penalties="const float*",
    first_columns="const i64*",  # [vocabulary]: a token may not come before its own
    tokens="i64*",
    last="i64*",
    column="i64*",
    best="u64*",  # [rows + 1], zero between launches: a logit and a token that sort as one integer; then a count
    vocabulary="i64",
    columns="i64",
)
SAMPLE_GREEDY = Source(__file__, "sample_greedy", _ARGS)


class Sequences(NamedTuple):
    """Contiguous tensors."""

    seen: Tensor  # bool [rows, vocabulary]
    penalties: Tensor  # float32 [rows]
    first_columns: Tensor  # int64 like the rest, [vocabulary]
    tokens: Tensor  # [rows, columns]; gets -1 where the logits are NaN or infinite
    last: Tensor  # [rows]
    column: Tensor  # [1], of the last tokens


def greedy_launch(gpu: Gpu, bf16: bool, rows: int, vocabulary: int) -> Launch:
    blocks = max(1, min(-(-vocabulary // 1024), 2 * gpu.num_sms // rows))
    return Launch(SAMPLE_GREEDY.program(gpu, bf16), (blocks, rows), 1024)


class Greedy:
    def __init__(self, gpu: Gpu, dtype: torch.dtype, sequences: Sequences) -> None:
        rows, vocabulary = sequences.seen.shape
        launch = greedy_launch(gpu, dtype == torch.bfloat16, rows, vocabulary)
        self._launcher = bind(launch, sequences.seen.get_device())
        self._tensors = {**sequences._asdict(), "best": sequences.tokens.new_zeros(rows + 1)}
        self._sizes = {"vocabulary": vocabulary, "columns": sequences.tokens.shape[1]}

    def __call__(self, logits: Tensor) -> None:
        self._launcher(logits=logits.contiguous(), **self._tensors, **self._sizes)
