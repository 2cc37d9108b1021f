"""Runs of zeros in a checkpoint's weights, as a download leaves them if it reserves a file's size and then stops."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from itertools import groupby

import numpy as np

from aoquant.hub.tensor_files import Entry, Files

_PROBE = 64  # bytes
_STRIDE = 1 << 24  # bytes between probes, and in memory at once


def find(files: Files, keys: Collection[str]) -> list[str]:
    """Those of these tensors that are zeros to a degree that padding does not explain. Most are only probed."""
    return [key for key in _probed(files, keys) if _has_hole(files.entries[key], padded="scales" in key)]


def _probed(files: Files, keys: Collection[str]) -> Iterator[str]:
    wanted = ((key, entry) for key, entry in files.entries.items() if key in keys and entry.nbytes)
    for path, entries in groupby(wanted, lambda item: item[1].path):
        with path.open("rb", buffering=0) as file:
            for key, entry in entries:
                width = min(_PROBE, entry.nbytes)
                for place in (*range(0, entry.nbytes - width, _STRIDE), entry.nbytes - width):
                    file.seek(entry.offset + place)
                    if not any(file.read(width)):
                        yield key
                        break


def _has_hole(entry: Entry, padded: bool) -> bool:
    """Padding, such as a vocabulary's, is a few whole rows. A hole is most often more, or ends within a row.

    AWQ's GEMV layouts have `padded` scales, in which most rows may be padding.
    """
    height = math.prod(entry.shape[:-1][:2])  # a stack's rows are its experts' rows
    width = entry.nbytes // height
    at_once, parts = max(1, _STRIDE // width), []
    with entry.path.open("rb") as file:
        file.seek(entry.offset)
        for start in range(0, height, at_once):
            size = min(at_once, height - start) * width
            rows = np.frombuffer(file.read(size).ljust(size, b"\0"), np.uint8).reshape(-1, width)
            parts.append(~np.stack([rows.any(1), rows[:, :_PROBE].any(1), rows[:, -_PROBE:].any(1)]))
    empty, opens_empty, ends_empty = np.concatenate(parts, 1)
    begins_in_a_row = (ends_empty & ~empty)[:-1] & empty[1:]
    ends_in_a_row = empty[:-1] & (opens_empty & ~empty)[1:]
    many = empty.all() or (not padded and empty.sum() > max(1, height / 4))
    return bool(many or begins_in_a_row.any() or ends_in_a_row.any())
