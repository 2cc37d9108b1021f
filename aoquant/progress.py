"""Progress bars, which show the time left."""

from __future__ import annotations

import sys

from tqdm.auto import tqdm

_QUIET_SECONDS = 2


def progress(what: str, total: int, unit: str = " weights") -> tqdm:
    """A bar that appears only if the work turns out to be long."""
    disable = False if "ipykernel" in sys.modules else None  # None is off in a log file, and a notebook looks like one
    return tqdm(
        total=total, desc=what, unit=unit, unit_scale=total > 9999, delay=_QUIET_SECONDS, leave=False, disable=disable
    )
