"""The figure that every plot is drawn on. It does not go through pyplot, whose state belongs to the user."""

from __future__ import annotations

import base64
import io
import math
import statistics
from collections.abc import Mapping
from typing import Any

from aoquant.utils.extras import optional
from aoquant.utils.table import escaped, printable

optional("matplotlib", "A plot")

from matplotlib.axes import Axes  # noqa: E402
from matplotlib.colors import LogNorm  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter  # noqa: E402

_LONGEST_LABEL = 44
_MARKERS = "osD^v"
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": "small"}  # a label may be anyone's
_WIDE_RANGE = 4  # of errors, as between two schemes, from which colours follow their logarithm


class Chart(Figure):
    """A matplotlib figure that a notebook shows, whether or not pyplot has been imported."""

    def __init__(self) -> None:
        super().__init__(figsize=(8.5, 3.4), dpi=100, layout="constrained")

    def panel(self, *position: Any, **options: Any) -> Axes:
        axes = self.add_subplot(*position, **options)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        return axes

    def key(self, entries: Mapping[str, Any]) -> None:
        """A legend for these artists."""
        legend = self.legend(entries.values(), "x" * len(entries), loc="outside right upper")
        legend.set_frame_on(False)
        for text, label in zip(legend.get_texts(), entries, strict=True):
            text.set(text=_short(label), **_AS_TEXT)

    def html(self, description: str) -> str:
        data = base64.b64encode(self._repr_png_()).decode()
        return f'<img src="data:image/png;base64,{data}" alt="{escaped(description)}" style="max-width: 100%">'

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def style(number: int) -> dict[str, Any]:
    """A series' colour and marker. Markers differ too, for print and for colour-blind readers."""
    return {"color": f"C{number}", "marker": _MARKERS[(number + number // 10) % len(_MARKERS)]}


def by_layer(series: Mapping[str, Mapping[int, float]], what: str) -> Chart:
    """A line of relative errors for each series."""
    chart = Chart()
    axes, lines = chart.panel(xlabel="layer", ylabel=what), {}
    for number, (label, points) in enumerate(series.items()):
        layers, errors = zip(*sorted(points.items()), strict=True)
        (lines[label],) = axes.plot(layers, errors, markersize=3.5, linewidth=1, **style(number))
    axes.set_ylim(0, 1.08 * max(max(points.values()) for points in series.values()) or None)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    chart.key(lines)
    return chart


def heat_map(rows: Mapping[str, Mapping[int | None, float]], what: str, title: str | None = None) -> Chart:
    """A row of relative errors by layer for each label, with its mean. The key None is for what is in no layer."""
    keys = {layer for row in rows.values() for layer in row}
    layers: list[int | None] = [*sorted(layer for layer in keys if layer is not None), *{None} & keys]
    values = [error for row in rows.values() for error in row.values()]
    is_wide = 0 < min(values) < max(values) / _WIDE_RANGE
    chart = Chart()
    axes = chart.add_subplot(xlabel="layer", title=title or "")
    cells = [[row.get(layer, math.nan) for layer in layers] for row in rows.values()]
    image = axes.imshow(cells, "YlOrRd", LogNorm() if is_wide else None, aspect="auto", interpolation="nearest")
    axes.set_facecolor("0.85")  # where a layer has no such weight, or it is float
    step = -(-len(layers) // 16)
    shown = [*range(0, len(layers) - step, step), len(layers) - 1]
    axes.set_xticks(shown, ["none" if layers[at] is None else str(layers[at]) for at in shown])
    axes.set_yticks(range(len(rows)), map(_short, rows), **_AS_TEXT)
    means = axes.secondary_yaxis("right", ylabel="mean")
    means.set_yticks(range(len(rows)), [f"{statistics.fmean(row.values()):.2%}" for row in rows.values()], **_AS_TEXT)
    bar = chart.colorbar(image, label=what, ticks=LogLocator(subs=(1, 2, 5)) if is_wide else None)
    bar.ax.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")
    bar.ax.yaxis.set_minor_locator(NullLocator())
    return chart


def _short(label: str) -> str:
    label = printable(label)
    return label if len(label) <= _LONGEST_LABEL else f"…{label[1 - _LONGEST_LABEL :]}"
