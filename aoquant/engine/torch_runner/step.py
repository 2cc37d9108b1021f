"""What the layers of one step share: where each chunk's tokens lie in the cache, what they see, and how they turn."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from aoquant.engine.batch import Chunk
from aoquant.engine.pages import PAGE_SIZE
from aoquant.engine.torch_runner.rope import Heads, RopeTables, Rotation


class Span(NamedTuple):
    """What one chunk attends to."""

    rows: slice  # its own tokens, among the batch's
    slots: range | Tensor  # the cache's rows for the tokens that it sees
    mask: Tensor | None
    causal: bool  # in place of a mask: it sees only its own tokens, and each of them sees those up to itself


class Sight(NamedTuple):
    """The cache as the layers with one window use it."""

    written: Tensor  # each token's slot
    spans: list[Span]


class Step:
    def __init__(self, chunks: list[Chunk], ropes: RopeTables, has_window_pages: bool, device: torch.device) -> None:
        ends = accumulate(chunk.count for chunk in chunks)
        self.chunks = chunks
        self.parts = [(chunk, slice(end - chunk.count, end)) for chunk, end in zip(chunks, ends, strict=True)]
        self._ropes, self._has_window_pages, self._device = ropes, has_window_pages, device
        self._sights: dict[int, Sight] = {}
        self._rotations: dict[Heads, Rotation] = {}

    def rotation(self, heads: Heads) -> Rotation:
        if (rotation := self._rotations.get(heads)) is None:
            rotation = self._rotations[heads] = self._ropes.rotation(heads, self.chunks)
        return rotation

    def sight(self, window: int) -> Sight:
        if (sight := self._sights.get(window)) is None:
            sight = self._sights[window] = self._sight(window)
        return sight

    def _sight(self, window: int) -> Sight:
        written, spans = [], []
        for chunk, rows in self.parts:
            pages = chunk.request.window_pages if window and self._has_window_pages else chunk.request.pages
            written += [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(chunk.start, chunk.end)]
            first = max(0, chunk.start + 1 - window) if window else 0
            spans.append(Span(rows, self._slots(pages, first, chunk.end), *self._mask(chunk, first, window)))
        return Sight(torch.tensor(written, device=self._device), spans)

    def _slots(self, pages: list[int], first: int, end: int) -> range | Tensor:
        pages, offset = pages[first // PAGE_SIZE : (end - 1) // PAGE_SIZE + 1], first % PAGE_SIZE
        if pages == list(range(pages[0], pages[0] + len(pages))):
            start = pages[0] * PAGE_SIZE + offset
            return range(start, start + end - first)
        starts = torch.tensor(pages, device=self._device)[:, None] * PAGE_SIZE
        return (starts + torch.arange(PAGE_SIZE, device=self._device)).flatten()[offset : offset + end - first]

    def _mask(self, chunk: Chunk, first: int, window: int) -> tuple[Tensor | None, bool]:
        if chunk.count == 1:
            return None, False
        last_seen = chunk.last_seen(bool(window))
        if chunk.start == 0 and not 0 < window < chunk.count and last_seen is None:
            return None, True
        seen = torch.arange(first, chunk.end, device=self._device)
        own = seen[-chunk.count :, None]
        mask = seen <= (own if last_seen is None else seen.new_tensor(last_seen)[:, None])
        return mask.logical_and_(seen > own - window) if window else mask, False
