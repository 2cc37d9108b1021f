"""Progress bars, which show the time left: text on a terminal, HTML in a notebook, and nothing in a log file."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from aoquant.utils.table import escaped

_DELAY_SECONDS = 2


def progress(what: str, total: int | None, unit: str = " weights", items: Iterable[Any] | None = None) -> tqdm:
    """A bar that appears only if the work turns out to be long, and goes when it is done. It can wrap `items`."""
    options = {"total": total, "desc": what, "unit": unit, "unit_scale": (total or 0) > 9999, "delay": _DELAY_SECONDS}
    if _in_notebook():
        return _NotebookBar(items, gui=True, mininterval=0.25, **options)  # gui: it writes to no stream
    return tqdm(items, leave=False, disable=None, **options)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _NotebookBar(tqdm):
    """An HTML bar. tqdm's own needs ipywidgets in kernel and browser, and leaves a dead widget in the saved file."""

    _output: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        from IPython.display import display

        attributes = f' value="{self.n}" max="{self.total}"' if self.total else ""
        text = self.format_meter(**self.format_dict | {"ncols": 0})
        bundle = {"text/plain": text, "text/html": f"<progress{attributes}></progress> {escaped(text)}"}
        if self._output is None:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)

    def close(self) -> None:
        super().close()
        if self._output is not None:
            self._output.update({}, raw=True)
            self._output = None

    def clear(self, nolock: bool = False) -> None:
        """Other output does not run into this bar, so it need not make way."""
