"""A table with lines of remarks under it, for a terminal or a notebook. Every text stays text in both."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass

# Jupyter would typeset whatever stands between two dollar signs.
_CLASSES = "tex2jax_ignore mathjax_ignore"
_SIDES = {"<": "left", ">": "right"}


@dataclass(frozen=True)
class Table:
    rows: Sequence[Sequence[str]]  # the first is the heading
    alignment: str  # "<" or ">" for each column
    remarks: Sequence[str] = ()

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, self.alignment, widths, strict=True))
            for row in rows
        ]
        return "\n".join([*map(str.rstrip, lines), "", *map(printable, self.remarks)])

    def html(self, below: str = "") -> str:
        """`below` is HTML already."""
        head, *body = (self._row(row, "td" if number else "th") for number, row in enumerate(self.rows))
        table = ["<table>", f"<thead>{head}</thead>", "<tbody>", *body, "</tbody>", "</table>"]
        return "\n".join([f'<div class="{_CLASSES}">', *table, paragraph(*self.remarks), below, "</div>"])

    def _row(self, row: Sequence[str], tag: str) -> str:
        cells = zip(row, map(_SIDES.get, self.alignment), strict=True)
        inner = "".join(f'<{tag} style="text-align: {side}">{escaped(cell)}</{tag}>' for cell, side in cells)
        return f'<tr style="white-space: {"nowrap" if tag == "td" else "normal"}">{inner}</tr>'


def paragraph(*lines: str) -> str:
    return f"<p>{'<br>'.join(map(escaped, lines))}</p>"


def printable(text: str) -> str:
    """The text on one line, with control characters escaped."""
    return text if text.isprintable() else ascii(text)


def escaped(text: str) -> str:
    return html.escape(printable(text))


def size(count: float) -> str:
    """A number of bytes as text, such as "1.5 MB"."""
    for unit in ("B", "kB", "MB"):
        if count < 999.95:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"
