"""A batch as the fused model reads it: one buffer of int64 on the device, which is filled by one copy a step.

    | token ids | a TOKEN for each | the rows that want logits | TILEs | page tables | sources |

A step is padded to a `Shape`, and all before the page tables has a fixed place for each shape.
"""

from __future__ import annotations

from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aoquant.engine.batch import Batch
from aoquant.engine.fused.kv_cache import KvCache
from aoquant.engine.pages import PAGE_SIZE, pages_for
from aoquant.engine.spec import ModelSpec
from aoquant.kernels.cuda.attention.attention import TILE, TOKEN

_WORDS = 1 << 17  # enough for steps that attend to two million tokens


class Shape(NamedTuple):
    """The sizes that a step is padded to. A decode step has only the first, and every row of it wants logits."""

    num_tokens: int
    num_logits: int = 0
    tile_tokens: int = 0

    @property
    def num_tiles(self) -> int:
        """Each chunk, and the padding, may end in a tile that is not full."""
        return self.tile_tokens and self.num_tokens // self.tile_tokens + self.num_logits + 1

    @property
    def sizes(self) -> list[int]:
        return [
            self.num_tokens,
            self.num_tokens * len(TOKEN.fields),
            self.num_logits,
            self.num_tiles * len(TILE.fields),
        ]


class Inputs(NamedTuple):
    ids: Tensor
    tokens: Tensor
    logit_rows: Tensor | None
    tiles: Tensor | None


class InputBuffer:
    def __init__(self, spec: ModelSpec, cache: KvCache) -> None:
        self._spec, self._cache = spec, cache
        self._cos_sin_cache = spec.layers[0].mixer.rope.cos_sin(torch.arange(1024, device=spec.device), spec.like)
        self._buffer = torch.zeros(_WORDS, dtype=torch.int64, device=spec.device)
        self._views: dict[Shape, Inputs] = {}

    @property
    def address(self) -> int:
        """It changes when the page tables outgrow the buffer."""
        return self._buffer.data_ptr()

    def views(self, shape: Shape) -> Inputs:
        if shape not in self._views:
            ids, tokens, rows, tiles = self._buffer[: sum(shape.sizes)].split(shape.sizes)
            rest = (rows, tiles.view(shape.num_tiles, -1)) if shape.tile_tokens else (None, None)
            self._views[shape] = Inputs(ids, tokens, *rest)
        return self._views[shape]

    def fill(self, shape: Shape, batch: Batch, previous: Tensor | None) -> None:
        """Queue the copy. Nothing waits for the device."""
        chunks, cache = batch.chunks, self._cache
        cache.reserve(batch.num_pages)
        # The padding is one more sequence, whose page table comes last.
        tables = [chunk.request.pages[: pages_for(chunk.end)] for chunk in chunks]
        table = np.append(cache.addresses[np.fromiter(chain.from_iterable(tables), np.int64)], cache.padding_page)
        table_starts = np.cumsum([0, *map(len, tables)])
        counts = [chunk.count for chunk in chunks]
        counts.append(shape.num_tokens - sum(counts))
        firsts = np.cumsum([0, *counts])
        real = firsts[-2]
        positions = np.arange(shape.num_tokens) + np.repeat([*(c.start for c in chunks), 0] - firsts[:-1], counts)
        positions[real:] = 0
        self._make_room(sum(shape.sizes) + len(table) + len(chunks), int(positions.max()) + 1)

        # torch's allocator does not reuse pinned memory before the copy from it has run.
        staged = torch.empty(len(self._buffer), dtype=torch.int64, device="cpu", pin_memory=self._buffer.is_cuda)
        words, ends = staged.numpy(), np.cumsum(shape.sizes)
        ids, tokens, logit_rows, tiles, rest = np.split(words, ends)
        ids[:real], ids[real:] = list(chain.from_iterable(chunk.ids for chunk in chunks)), 0
        rest[: len(table)] = table
        starts, cos_sin = np.repeat(table_starts, counts), self._cos_sin_cache
        fields = dict(zip(TOKEN.fields, tokens.reshape(shape.num_tokens, -1).T, strict=True))
        fields["cos_sin"][:] = cos_sin.data_ptr() + positions * (cos_sin.stride(0) * cos_sin.itemsize)
        fields["slot"][:] = table[starts + positions // PAGE_SIZE] + positions % PAGE_SIZE * cache.slot_bytes
        fields["pages"][:] = self.address + (ends[-1] + starts) * words.itemsize
        positions[real:] = -1
        fields["position"][:] = fields["last_seen"][:] = positions
        fields["earlier_rows"][:], fields["query_scale"].view(np.float64)[:] = 0, 1
        if shape.tile_tokens:
            wanted = [firsts[index + 1] - 1 for index, chunk in enumerate(chunks) if chunk.wants_logits]
            logit_rows[: len(wanted)], logit_rows[len(wanted) :] = wanted, 0
            _fill_tiles(tiles.reshape(shape.num_tiles, -1), firsts.tolist(), positions, shape.tile_tokens)

        sources = [chunk.source for chunk in chunks if chunk.source is not None]
        rest[len(table) : len(table) + len(sources)] = sources
        used = int(ends[-1]) + len(table) + len(sources)
        self._buffer[:used].copy_(staged[:used], non_blocking=True)
        if sources:
            assert previous is not None
            torch.take(previous, self._buffer[used - len(sources) : used], out=self._buffer[: len(sources)])

    def _make_room(self, words: int, length: int) -> None:
        if length > len(self._cos_sin_cache):
            self._cos_sin_cache = self._spec.layers[0].mixer.rope.cos_sin(
                torch.arange(2 * length, device=self._spec.device), self._spec.like
            )
        if words > len(self._buffer):
            self._buffer, self._views = self._buffer.new_zeros(2 * words), {}


def _fill_tiles(tiles: np.ndarray, firsts: list[int], positions: np.ndarray, size: int) -> None:
    """The tiles that see most go first, so that the short ones fill the gaps at the end."""
    runs = [(at, min(size, end - at)) for first, end in pairwise(firsts) for at in range(first, end, size)]
    runs.sort(key=lambda run: -positions[run[0]])
    tiles[: len(runs)], tiles[len(runs) :] = runs, 0
