"""Each rank's range of features, heads or experts. It is plain arithmetic, so all ranks agree with no collective."""

from __future__ import annotations

from itertools import pairwise

from aoquant.core.weight import FINEST_GROUP

_ALIGNMENTS = (256, 128, 64, FINEST_GROUP)
_SLACK = 1.06  # about what halving the groups costs in bytes, so a coarser cut may be this much less even


def partition(count: int, ranks: int) -> list[range]:
    """Ranges of `count` items whose lengths differ by at most one, the longer first."""
    each, extra = divmod(count, ranks)
    return [range(*ends) for ends in pairwise(rank * each + min(rank, extra) for rank in range(ranks + 1))]


def scaled(run: range, size: int) -> range:
    return range(run.start * size, run.stop * size)


def max_ranks(features: int) -> int:
    """The most ranks that `split_features` can serve."""
    return -(-features // FINEST_GROUP)


def split_features(features: int, ranks: int) -> list[range]:
    """Nearly even ranges, aligned to as large a power of two as allows it, so that most groups stay whole."""
    ways = [
        [range(run.start * align, min(run.stop * align, features)) for run in partition(-(-features // align), ranks)]
        for align in _ALIGNMENTS
    ]
    best = max(map(len, ways[-1]))
    return next(way for way in ways if all(way) and max(map(len, way)) <= _SLACK * best)


def split_heads(heads: int, kv_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. With more ranks than KV heads, each KV head is replicated."""
    queries = heads // kv_heads
    if ranks <= kv_heads:
        return [(scaled(run, queries), run) for run in partition(kv_heads, ranks)]
    return [
        (range(head * queries + run.start, head * queries + run.stop), range(head, head + 1))
        for head, holders in enumerate(partition(ranks, kv_heads))
        for run in partition(queries, len(holders))
    ]
