"""A batch as the fused model reads it: one buffer of int64 on the device, which is filled by one copy a step.

    | token ids | the rows that want logits | for each kind of attention: TOKENs, TILEs | recurrent runs |
    | for each kind of attention: page tables | sources |

A step is padded to a `Shape`, and all before the page tables has a fixed place for each shape.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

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
_FEW_TOKENS = 32  # for which plain Python is faster than numpy
_LAST_SEEN, _UNSCALED = list(TOKEN.fields).index("last_seen"), int(np.float64(1).view(np.int64))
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
            self._fill_tokens(words[tokens_part], number, placed, address + 8 * at, shape.drafts)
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

    def _fill_tokens(self, words: np.ndarray, number: int, placed: _Placed, table: int, drafts: bool) -> None:
        """One kind's TOKENs. `table` is the address of its first page table."""
        kind, cos_sin, size = self._cache.kinds[number], self._cos_sin[number], len(TOKEN.fields)
        *rows, any_row = cos_sin.first_rows([chunk for chunk, _ in placed])
        end = 0
        for (chunk, first), row in zip(placed, rows, strict=True):
            pages, seen, end = _pages(kind, chunk), chunk.last_seen(bool(kind.mixer.window)), first + chunk.count
            if chunk.count > _FEW_TOKENS:
                index, fields = np.arange(chunk.count), words[first * size : end * size].reshape(-1, size).T
                own = _page_tables(kind, [chunk])[(chunk.start + index) // PAGE_SIZE]
                for field, value in zip(fields, _token(kind, chunk, index, row, own, table, drafts), strict=True):
                    field[:] = value
            else:
                for at, position in enumerate(range(chunk.start, chunk.end), first):
                    page = kind.pages.addresses[pages[position // PAGE_SIZE]]
                    words[at * size : (at + 1) * size] = _token(kind, chunk, at - first, row, page, table, drafts)
            if seen:
                words[first * size + _LAST_SEEN : end * size : size] = seen
            table += 8 * pages_for(chunk.end)
        if end * size < len(words):
            words[end * size :].reshape(-1, size)[:] = any_row, kind.pages.padding, table, -1, -1, 0, _UNSCALED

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


def _token(kind: Kind, chunk: Chunk, index: Any, cos_sin: int, page: Any, table: int, drafts: bool) -> tuple[Any, ...]:
    """The fields of a TOKEN that sees nothing after itself. Its `index` in the chunk and its `page` may be arrays."""
    position, rope, scale = chunk.start + index, kind.mixer.rope, _UNSCALED
    if rope.query_growth:
        beta, period = rope.query_growth
        scale = (1 + beta * np.log1p((chunk.rope_start + index) // period)).view(np.int64)
    slot = page + position % PAGE_SIZE * kind.slot_bytes
    return cos_sin + index * rope.dim * 2, slot, table, position, position, index * drafts, scale
