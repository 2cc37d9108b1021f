"""`Report`, the result of `report`, with its table, which folds repeated layers, and its plot."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from aoquant.models.generate_state import OWN_LOOP
from aoquant.utils.table import Table, paragraph, size

if TYPE_CHECKING:
    from aoquant.utils.chart import Chart

_INDEX = re.compile(r"\b\d+\b")
_MAX_ROWS = 16
_ERROR = "rounding error (estimated)"


@dataclass(frozen=True)
class WeightReport:
    """One matrix, or one stack of experts."""

    name: str
    shape: list[int]
    dtype: str
    scheme: str | None  # None if it is float
    kernel: str | None
    bytes_before: int  # both are 0 for the second name of a shared tensor
    bytes_after: int
    reason: str | None  # why it is float
    notes: list[str]  # why better kernels were passed over, and caveats
    error: float | None  # the relative error that rounding to its steps causes, estimated


@dataclass(frozen=True, repr=False)
class Report:
    """A snapshot of a model's weights. The totals count every parameter once, norms and biases included."""

    weights: list[WeightReport]
    bytes_before: int
    bytes_after: int
    notes: list[str]
    generate_path: str | None = None  # what ran the last `model.generate`: "fused" or "transformers"
    generate_reason: str | None = None

    @property
    def coverage(self) -> float:
        """The fraction of the float model's bytes that is quantized."""
        return sum(weight.bytes_before for weight in self.weights if weight.scheme) / (self.bytes_before or 1)

    @property
    def plan(self) -> dict[str, str]:
        """Each quantized weight's config string: the mapping with which `apply_quant` makes the same choices again."""
        return {weight.name: weight.scheme for weight in self.weights if weight.scheme} or {"*": "none"}

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        return asdict(self) | {"coverage": self.coverage}

    def plot(self) -> Chart:
        """A heat map of the weights' errors, by kind and layer, as a matplotlib figure."""
        return plot(self)

    def __repr__(self) -> str:
        return table(self).text()

    def _repr_html_(self) -> str:
        return html(self)


def table(report: Report) -> Table:
    remarks: dict[str, int] = {}
    rows = [["weight", "count", "scheme", "kernel", "before", "after", "note"]]
    for group in _fold(report.weights):
        first = group[0]
        texts = [_common(column) for column in zip(*map(_remarks, group), strict=True)]
        marks = ",".join(str(remarks.setdefault(text, len(remarks) + 1)) for text in texts)
        name = _common([weight.name for weight in group]).removesuffix(".weight")
        sizes = size(sum(w.bytes_before for w in group)), size(sum(w.bytes_after for w in group))
        rows.append([name, str(len(group)), first.scheme or first.dtype, first.kernel or "", *sizes, marks])
    if rest := report.bytes_after - sum(weight.bytes_after for weight in report.weights):
        rows.append(["(norms, biases and other vectors)", "", "", "", size(rest), size(rest), ""])
    summary = (
        f"{size(report.bytes_before)} -> {size(report.bytes_after)} "
        f"({report.bytes_after / (report.bytes_before or 1):.3f} of the float size); "
        f"{report.coverage:.1%} of the bytes are quantized"
    )
    footnotes = [f"[{number}] {text}" for text, number in remarks.items()]
    if report.generate_path:
        loop = (
            "in transformers' own loop" if report.generate_path == OWN_LOOP else f"on the {report.generate_path} step"
        )
        footnotes.append(f"The last model.generate ran {loop}, because {report.generate_reason}.")
    return Table(rows, "<><<>><", [summary, *footnotes, *(f"Note: {note}" for note in report.notes)])


def html(report: Report) -> str:
    if all(weight.error is None for weight in report.weights):
        return table(report).html()
    try:
        picture = plot(report).html(f"{_ERROR} by layer")
    except ImportError as error:
        return table(report).html(paragraph(f"The error by layer is not shown. {error}"))
    caption = "Each weight's relative error, from the size of its steps. It does not show what calibration wins back."
    return table(report).html(picture + paragraph(caption))


def plot(report: Report) -> Chart:
    from aoquant.utils.chart import heat_map

    # The first number in a name is the layer's. Any others, such as an expert's, are averaged over.
    found: dict[str, dict[int | None, list[float]]] = defaultdict(lambda: defaultdict(list))
    for weight in report.weights:
        if weight.error is not None:
            layer = _INDEX.search(weight.name)
            kind = _INDEX.sub("*", weight.name).removesuffix(".weight")
            found[kind][int(layer[0]) if layer else None].append(weight.error)
    if not found:
        raise ValueError("there is no error to plot: no weight is quantized by aoquant and has values in memory.")
    errors = {kind: {layer: statistics.fmean(each) for layer, each in found[kind].items()} for kind in found}
    worst = sorted(errors, key=lambda kind: -max(errors[kind].values()))[:_MAX_ROWS]
    stems = {kind[: kind.index("*.") + 2] for kind in worst if "*." in kind}
    stem = stems.pop() if len(stems) == 1 else ""  # such as "model.layers.*."
    labels = {kind: kind if kind.removeprefix(stem) in errors else kind.removeprefix(stem) for kind in worst}
    title = f"the worst {len(worst)} of {len(errors)}" if len(worst) < len(errors) else None
    return heat_map({labels[kind]: errors[kind] for kind in errors if kind in worst}, _ERROR, title)


def _remarks(weight: WeightReport) -> list[str]:
    return [f"float: {weight.reason}", *weight.notes] if weight.reason else weight.notes


def _fold(weights: Iterable[WeightReport]) -> list[list[WeightReport]]:
    """Groups of weights that differ only in their layer's or expert's number."""
    groups = defaultdict(list)
    for weight in weights:
        texts = (_INDEX.sub("*", text) for text in (weight.name, *_remarks(weight)))
        groups[weight.scheme, weight.kernel, weight.dtype, *texts].append(weight)
    return list(groups.values())


def _common(texts: Sequence[str]) -> str:
    """One text for a group's, with `*` for each number in which they differ."""
    numbers = zip(*map(_INDEX.findall, texts), strict=False)
    return _INDEX.sub(lambda match: match[0] if len(set(next(numbers, ()))) == 1 else "*", texts[0])
