"""Which rank gets what. Plain arithmetic, so that every rank comes to the same answer without asking."""

from __future__ import annotations

from itertools import pairwise

from aoquant.core.weight import FINEST_GROUP

_UNITS = (256, 128, 64, FINEST_GROUP)
_SLACK = 1.06  # about what halving the groups costs in bytes, so a coarser cut may be this much less even


def deal(count: int, ranks: int) -> list[range]:
    """Runs of `count` things whose lengths differ by at most one, the longer first."""
    each, extra = divmod(count, ranks)
    return [range(*ends) for ends in pairwise(rank * each + min(rank, extra) for rank in range(ranks + 1))]


def scaled(run: range, size: int) -> range:
    return range(run.start * size, run.stop * size)


def most_ranks(width: int) -> int:
    """How many ranks `split_width` can serve."""
    return -(-width // FINEST_GROUP)


def split_width(width: int, ranks: int) -> list[range]:
    """Nearly even runs, cut at multiples of as large a power of two as allows it, so that most groups stay whole."""
    ways = [
        [range(run.start * unit, min(run.stop * unit, width)) for run in deal(-(-width // unit), ranks)]
        for unit in _UNITS
    ]
    best = max(map(len, ways[-1]))
    return next(way for way in ways if all(way) and max(map(len, way)) <= _SLACK * best)


def split_heads(heads: int, kv_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. With more ranks than KV heads, several hold one and share its queries."""
    queries = heads // kv_heads
    if ranks <= kv_heads:
        return [(scaled(run, queries), run) for run in deal(kv_heads, ranks)]
    return [
        (range(head * queries + run.start, head * queries + run.stop), range(head, head + 1))
        for head, holders in enumerate(deal(ranks, kv_heads))
        for run in deal(queries, len(holders))
    ]
