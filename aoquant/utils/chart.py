"""The figure that every plot is drawn on. It does not go through pyplot, whose state belongs to the user."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from typing import Any

from aoquant.utils.extras import optional
from aoquant.utils.table import escaped, printable

optional("matplotlib", "A plot")

from matplotlib.axes import Axes  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.ticker import MaxNLocator, PercentFormatter  # noqa: E402

_LONGEST_LABEL = 44
_MARKERS = "osD^v"


class Chart(Figure):
    """A matplotlib figure that a notebook shows, whether or not pyplot has been imported."""

    def __init__(self) -> None:
        super().__init__(figsize=(8.5, 3.4), dpi=100, layout="constrained")

    def panel(self, *position: Any, **options: Any) -> Axes:
        axes = self.add_subplot(*position, **options)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        return axes

    def key(self, entries: Mapping[str, Any], title: str | None = None) -> None:
        """A legend for these artists. The labels may be anyone's, so they are kept from being read as formulas."""
        legend = self.legend(entries.values(), "x" * len(entries), loc="outside right upper", title=title)
        legend.set_frame_on(False)
        for text, label in zip(legend.get_texts(), map(printable, entries), strict=True):
            short = label if len(label) <= _LONGEST_LABEL else f"…{label[1 - _LONGEST_LABEL :]}"
            text.set(text=short, parse_math=False, usetex=False, fontsize="small")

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


def by_layer(series: Mapping[str, Mapping[int | None, float]], what: str, title: str | None = None) -> Chart:
    """A line of relative errors for each series. One that is in no layer has only the key None, and is drawn level."""
    chart = Chart()
    axes, lines = chart.panel(xlabel="layer", ylabel=what), {}
    for number, (label, points) in enumerate(series.items()):
        if None in points:
            lines[label] = axes.axhline(points[None], color=style(number)["color"], linestyle="--", linewidth=1)
        else:
            layers, errors = zip(*sorted(points.items()), strict=True)
            (lines[label],) = axes.plot(layers, errors, markersize=3.5, linewidth=1, **style(number))
    axes.set_ylim(0, 1.08 * max(max(points.values()) for points in series.values()) or None)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    chart.key(lines, title)
    return chart
