"""Holes: runs of zeros in a checkpoint's weights, left by a download that preallocates a file and then stops."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from itertools import groupby

import numpy as np

from aoquant.hub.tensor_files import Entry, Files

_PROBE = 64  # bytes
_STRIDE = 1 << 24  # bytes between probes, and in memory at once


def find(files: Files, keys: Collection[str]) -> list[str]:
    """The keys of the tensors that have more zeros than padding explains. Most tensors are only probed."""
    return [key for key in _probed(files, keys) if _has_hole(files.entries[key], padded="scales" in key)]


def _probed(files: Files, keys: Collection[str]) -> Iterator[str]:
    wanted = ((key, entry) for key, entry in files.entries.items() if key in keys and entry.nbytes)
    for path, entries in groupby(wanted, lambda item: item[1].path):
        with path.open("rb", buffering=0) as file:
            for key, entry in entries:
                nbytes = min(_PROBE, entry.nbytes)
                for offset in (*range(0, entry.nbytes - nbytes, _STRIDE), entry.nbytes - nbytes):
                    file.seek(entry.offset + offset)
                    if not any(file.read(nbytes)):
                        yield key
                        break


def _has_hole(entry: Entry, padded: bool) -> bool:
    """Whether the zeros are a hole. Padding is a few whole rows; a hole is usually more, or ends within a row.

    AWQ's GEMV layouts have `padded` scales, in which most rows may be padding.
    """
    num_rows = math.prod(entry.shape[:-1][:2])  # of all the experts, if they are stacked
    row_bytes = entry.nbytes // num_rows
    chunk_rows, parts = max(1, _STRIDE // row_bytes), []
    with entry.path.open("rb") as file:
        file.seek(entry.offset)
        for start in range(0, num_rows, chunk_rows):
            size = min(chunk_rows, num_rows - start) * row_bytes
            rows = np.frombuffer(file.read(size).ljust(size, b"\0"), np.uint8).reshape(-1, row_bytes)
            parts.append(~np.stack([rows.any(1), rows[:, :_PROBE].any(1), rows[:, -_PROBE:].any(1)]))
    empty, opens_empty, ends_empty = np.concatenate(parts, 1)
    begins_in_a_row = (ends_empty & ~empty)[:-1] & empty[1:]
    ends_in_a_row = empty[:-1] & (opens_empty & ~empty)[1:]
    many = empty.all() or (not padded and empty.sum() > max(1, num_rows / 4))
    return bool(many or begins_in_a_row.any() or ends_in_a_row.any())
