"""RoPE's cosines and sines on the device, where the kernels find each token's by its address."""

from __future__ import annotations

import torch
from torch import Tensor

from aoquant.engine.batch import Chunk
from aoquant.engine.spec import Rope
from aoquant.kernels.cuda.sampling.sample import upload

_FIRST_LENGTH = 1024


class CosSinCache:
    """One RoPE's table of positions, and a second one if it has other frequencies for long sequences."""

    def __init__(self, rope: Rope, like: Tensor) -> None:
        self._rope, self._like, self._row_bytes = rope, like, rope.dim * like.itemsize
        self._tables: dict[bool, Tensor] = {}
        self._own_rows: list[Tensor] = []  # of this step's chunks that have positions on several axes

    def first_rows(self, chunks: list[Chunk]) -> list[int]:
        """The address of each chunk's first row, which its others follow, and then of a row for padding.

        They are valid for the work that is queued before the next call.
        """
        length = max((chunk.rope_start + chunk.count for chunk in chunks), default=1)
        tables = {long: self._table(long, length) for long in {False, *(each.request.long_rope for each in chunks)}}
        self._own_rows, addresses = [], []
        for chunk in chunks:
            if (axes := chunk.rope_positions) is None:
                addresses.append(tables[chunk.request.long_rope] + chunk.rope_start * self._row_bytes)
            else:
                rows = self._rope.cos_sin(upload(axes, self._like.device), self._like, chunk.request.long_rope)
                self._own_rows.append(rows)
                addresses.append(rows.data_ptr())
        return [*addresses, tables[False]]

    def _table(self, long: bool, length: int) -> int:
        if long not in self._tables or length > self._tables[long].shape[0]:
            positions = torch.arange(max(2 * length, _FIRST_LENGTH), device=self._like.device)
            self._tables[long] = self._rope.cos_sin(positions, self._like, long)
        return self._tables[long].data_ptr()
