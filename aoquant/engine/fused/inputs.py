"""A batch as the fused model reads it: one buffer of int64 on the device, which is filled by one copy a step.

    | token ids | the rows that want logits | for each kind of attention: TOKENs, TILEs | recurrent runs |
    | for each kind of attention: page tables | sources |

A step is padded to a `Shape`, and all before the page tables has a fixed place for each shape.
"""

from __future__ import annotations

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aoquant.engine.batch import Batch, Chunk
from aoquant.engine.fused import recurrent
from aoquant.engine.fused.cos_sin import CosSinCache
from aoquant.engine.fused.kv_cache import MIXERS, Kind, KvCache
from aoquant.engine.pages import PAGE_SIZE, pages_for
from aoquant.engine.spec import ModelSpec
from aoquant.kernels.cuda.attention.attention import TILE, TOKEN
from aoquant.kernels.cuda.runtime import Gpu
from aoquant.kernels.cuda.runtime.small_copy import MAX_WORDS, SmallCopy
from aoquant.kernels.cuda.sampling.sample import upload

_WORDS = 1 << 17  # enough for steps that attend to two million tokens
_Placed = list[tuple[Chunk, int]]  # each with its first row


class Shape(NamedTuple):
    """The sizes that a step is padded to. Every row of a decode step wants logits, and it has no `num_seqs`."""

    num_tokens: int
    num_seqs: int = 0
    drafts: bool = False  # a decode step in which a sequence may have several rows


class Inputs(NamedTuple):
    shape: Shape
    ids: Tensor
    logit_rows: Tensor | None
    attention: list[tuple[Tensor, Tensor | None]]  # the TOKENs and TILEs of each kind
    runs: Tensor
    embeds: tuple[Tensor, Tensor] | None = None  # rows whose embeddings are replaced, and by what


class _Layout(NamedTuple):
    parts: list[slice]
    tile_tokens: list[int]  # of each kind
    inputs: Inputs


class InputBuffer:
    def __init__(self, spec: ModelSpec, cache: KvCache) -> None:
        self._cache, self._gpu = cache, Gpu.of(spec.like.get_device())
        self._cos_sin = [CosSinCache(kind.mixer.rope, spec.like) for kind in cache.kinds]
        self._buffer = torch.zeros(_WORDS, dtype=torch.int64, device=spec.device)
        self._layouts: dict[Shape, _Layout] = {}
        self._small = SmallCopy(self._buffer.get_device()) if self._buffer.is_cuda else None

    @property
    def address(self) -> int:
        """It changes when the page tables outgrow the buffer."""
        return self._buffer.data_ptr()

    def fill(self, shape: Shape, batch: Batch, previous: Tensor | None) -> Inputs:
        """Queue the copy. Nothing waits for the device."""
        chunks, cache = batch.chunks, self._cache
        cache.reserve(batch.num_pages, batch.num_window_pages, batch.num_slots)
        sources = [chunk.source + at for chunk in chunks if chunk.source is not None for at in range(chunk.count)]
        table_words = sum(pages_for(chunk.end) for chunk in chunks) + 1  # the padding has one page
        layout = self._layout(shape, table_words * len(cache.kinds) + len(sources))
        tables_at = layout.parts[-1].stop
        used = tables_at + table_words * len(cache.kinds) + len(sources)

        if small := self._small if shape.drafts and used <= MAX_WORDS else None:
            staged, words = None, small.words[:used]
        else:  # torch's allocator does not reuse pinned memory before the copy from it has run
            staged = torch.empty(used, dtype=torch.int64, device="cpu", pin_memory=self._buffer.is_cuda)
            words = staged.numpy()
        address, (ids_part, logits_part, *attention_parts, runs_part) = self.address, layout.parts
        placed = list(zip(chunks, accumulate((chunk.count for chunk in chunks), initial=0), strict=False))
        ids = [token for chunk in chunks for token in chunk.ids]
        padding = shape.num_tokens - len(ids)
        words[ids_part] = ids + [0] * padding
        if shape.num_seqs:
            ends = [(chunk, first + chunk.count) for chunk, first in placed if chunk.wants_logits]
            wanted = [row for chunk, end in ends for row in range(end - chunk.num_logits, end)]
            words[logits_part] = wanted + [0] * (shape.num_seqs - len(wanted))
        for number, kind in enumerate(cache.kinds):
            at, (tokens_part, tiles_part) = tables_at + number * table_words, attention_parts[2 * number :][:2]
            words[at : at + table_words] = _page_tables(kind, chunks)
            words[tokens_part] = self._tokens(number, chunks, padding, address + 8 * at, shape.drafts)
            if shape.num_seqs:
                _fill_tiles(words[tiles_part], placed, len(ids), shape.num_tokens, layout.tile_tokens[number])
        if cache.slots is not None:
            runs = [_run(chunk, first, cache.slots.addresses) for chunk, first in placed]
            recurrent.fill_table(words[runs_part], runs, shape.num_tokens, shape.num_seqs)

        if sources:
            words[used - len(sources) :] = sources
        if not (small and small.send(address, used)):
            self._buffer[:used].copy_(
                torch.tensor(words, device="cpu") if staged is None else staged, non_blocking=True
            )
        if sources:
            assert previous is not None
            torch.take(previous, self._buffer[used - len(sources) : used], out=self._buffer[: len(sources)])
        return layout.inputs if batch.decoding else layout.inputs._replace(embeds=self._embeds(placed))

    def _tokens(self, number: int, chunks: list[Chunk], padding: int, table: int, drafts: bool) -> list[int]:
        """One kind's TOKENs, field by field. `table` is the address of its first page table.

        This is plain Python, which for the few rows of a verifying step is several times faster than numpy.
        """
        kind, cos_sin, words = self._cache.kinds[number], self._cos_sin[number], []
        addresses, slot_bytes, row_bytes = kind.pages.addresses, kind.slot_bytes, cos_sin.row_bytes
        growth, (*rows, any_row) = kind.mixer.rope.query_growth, cos_sin.first_rows(chunks)
        for chunk, row in zip(chunks, rows, strict=True):
            pages, seen = _pages(kind, chunk), chunk.last_seen(bool(kind.mixer.window))
            for index, position in enumerate(range(chunk.start, chunk.end)):
                slot = addresses[pages[position // PAGE_SIZE]] + position % PAGE_SIZE * slot_bytes
                scale = _query_scale(growth[0], (chunk.rope_start + index) // growth[1]) if growth else _UNSCALED
                last = seen[index] if seen else position
                words += (row + index * row_bytes, slot, table, position, last, index * drafts, scale)
            table += 8 * pages_for(chunk.end)
        return words + [any_row, kind.pages.padding, table, -1, -1, 0, _UNSCALED] * padding

    def _embeds(self, placed: _Placed) -> tuple[Tensor, Tensor] | None:
        found = [(first, embeds) for chunk, first in placed if (embeds := chunk.embeds)]
        if not found:
            return None
        places = torch.tensor([first + index for first, (indices, _) in found for index in indices], device="cpu")
        return upload(places, self._buffer.device), torch.cat([values for _, (_, values) in found])

    def _layout(self, shape: Shape, more_words: int) -> _Layout:
        """The shape's, in a buffer that has room for so many words after it."""
        if (layout := self._layouts.get(shape)) and layout.parts[-1].stop + more_words <= len(self._buffer):
            return layout
        tokens, seqs, _ = shape
        tile_tokens = [
            seqs and MIXERS[type(kind.mixer)].tile_tokens(kind.mixer, self._gpu, tokens) for kind in self._cache.kinds
        ]
        sizes = [tokens, seqs]
        for size in tile_tokens:  # each chunk, and the padding, may end in a tile that is not full
            sizes += [tokens * len(TOKEN.fields), size and (tokens // size + seqs + 1) * len(TILE.fields)]
        sizes.append(0 if self._cache.slots is None else recurrent.table_words(tokens, seqs))
        starts = [0, *accumulate(size + size % 2 for size in sizes)]  # each aligned to 16 bytes
        if starts[-1] + more_words > len(self._buffer):
            self._buffer, self._layouts = self._buffer.new_zeros(2 * (starts[-1] + more_words)), {}
        parts = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        ids, logit_rows, *rest, runs = (self._buffer[part] for part in parts)
        pairs = zip(rest[::2], rest[1::2], strict=True)
        attention = [(rows, tiles.view(-1, len(TILE.fields)) if seqs else None) for rows, tiles in pairs]
        inputs = Inputs(shape, ids, logit_rows if seqs else None, attention, runs)
        self._layouts[shape] = _Layout(parts, tile_tokens, inputs)
        return self._layouts[shape]


def _pages(kind: Kind, chunk: Chunk) -> list[int]:
    return chunk.request.window_pages if kind.windowed else chunk.request.pages


def _page_tables(kind: Kind, chunks: list[Chunk]) -> np.ndarray:
    """The addresses of each chunk's pages, and then of the padding's one."""
    pages: list[int] = []
    for chunk in chunks:
        pages += _pages(kind, chunk)[: pages_for(chunk.end)]
    pages.append(-1)
    return kind.pages.lookup[np.fromiter(pages, np.int64, len(pages))]


def _fill_tiles(words: np.ndarray, placed: _Placed, real: int, num_tokens: int, size: int) -> None:
    """The tiles that see most go first, so that the short ones fill the gaps at the end."""
    runs = [(chunk.start, first, chunk.count) for chunk, first in placed] + [(-num_tokens, real, num_tokens - real)]
    tiles = [
        (-start - at, row + at, min(size, count - at)) for start, row, count in runs for at in range(0, count, size)
    ]
    filled = [field for _, *fields in sorted(tiles) for field in fields]
    words[: len(filled)], words[len(filled) :] = filled, 0


def _run(chunk: Chunk, first: int, slots: list[int]) -> recurrent.Run:
    read = 0 if chunk.read_slot is None else slots[chunk.read_slot]
    return recurrent.Run(first, chunk.count, read, tuple(slots[slot] for slot in chunk.write_slots))


@cache
def _query_scale(beta: float, periods: int) -> int:
    """The bits of a double. See `Rope.query_growth`."""
    return int(np.float64(1 + beta * np.log1p(periods)).view(np.int64))


_UNSCALED = _query_scale(0, 0)
