"""RoPE as two factors, which turn the queries and the keys of a layer in one go and leave its values alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from aoquant.engine.batch import Chunk
from aoquant.engine.spec import Rope


class Heads(NamedTuple):
    """A layer's heads side by side: queries, keys, and then values."""

    rope: Rope
    head_dim: int
    queries: int
    keys: int
    values: int


class Rotation(NamedTuple):
    """`x * cos + partner(x) * sin`, where the factors are `[tokens, heads, 2, head_dim / 2]`."""

    cos: Tensor
    sin: Tensor
    partners: Tensor | None  # of each value of a head, or None if its halves are each other's

    def __call__(self, x: Tensor) -> Tensor:
        """`[tokens, heads * head_dim]` to `[1, heads, tokens, head_dim]`."""
        cos, sin, partners = self
        x = x.view(cos.shape)
        swapped = x.flip(2) if partners is None else x.flatten(2)[:, :, partners].view(cos.shape)
        return (x * cos).addcmul_(swapped, sin).view(1, *cos.shape[:2], -1).transpose(1, 2)


class RopeTables:
    """The cosines and sines of every position so far."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._tables: dict[tuple[Rope, bool], Tensor] = {}

    def rotation(self, heads: Heads, chunks: Sequence[Chunk]) -> Rotation:
        rope, head_dim, queries, keys, values = heads
        cos, sin = torch.cat([self._cos_sin(rope, chunk) for chunk in chunks]).unbind(2)
        if rope.interleaved:
            cos, sin = cos.repeat_interleave(2, 1), torch.stack([-sin, sin], 2).flatten(1)
        else:
            cos, sin = torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)
        if rest := head_dim - rope.dim:
            cos, sin = functional.pad(cos, (0, rest), value=1), functional.pad(sin, (0, rest))
        cos, sin = (each.view(len(each), 1, 2, -1).repeat(1, queries + keys + values, 1, 1) for each in (cos, sin))
        cos[:, queries + keys :], sin[:, queries + keys :] = 1, 0
        if rope.query_growth:
            beta, period = rope.query_growth
            periods = [(chunk.rope_start + index) // period for chunk in chunks for index in range(chunk.count)]
            growth = 1 + beta * torch.tensor(periods, device=cos.device).log1p().view(-1, 1, 1, 1)
            cos[:, :queries] *= growth
            sin[:, :queries] *= growth
        return Rotation(cos, sin, _partners(rope, head_dim, cos.device) if rest or rope.interleaved else None)

    def _cos_sin(self, rope: Rope, chunk: Chunk) -> Tensor:
        like, long = self._like, chunk.request.long_rope
        if (positions := chunk.rope_positions) is not None:
            return rope.cos_sin(positions.to(like.device), like, long)
        table, end = self._tables.get((rope, long)), chunk.rope_start + chunk.count
        if table is None or end > len(table):
            table = self._tables[rope, long] = rope.cos_sin(torch.arange(2 * end, device=like.device), like, long)
        return table[chunk.rope_start : end]


def _partners(rope: Rope, head_dim: int, device: torch.device) -> Tensor:
    places = torch.arange(head_dim, device=device)
    turned = places[: rope.dim]
    return torch.cat([turned ^ 1 if rope.interleaved else turned.roll(rope.dim // 2), places[rope.dim :]])
