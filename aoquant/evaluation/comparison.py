"""`Comparison`, the result of `compare`, with its table and its plots."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from aoquant.evaluation.quality import LABELS, Evaluation, figure
from aoquant.utils.extras import optional
from aoquant.utils.table import Table, size

if TYPE_CHECKING:
    from aoquant.utils.chart import Chart

_SPEEDS = {"input_tokens_per_second": "input token/s", "output_tokens_per_second": "output token/s"}
_UNCHANGED = {"kl": 0.0, "top1": 1.0, "cosine": 1.0, "neighbours": 1.0}  # a model against itself


@dataclass(frozen=True)
class Trial:
    """One config's metrics, or the float model's."""

    config: str
    kernels: list[str]  # none for the float model
    bytes: int
    input_tokens_per_second: float
    output_tokens_per_second: float | None
    quality: Evaluation


@dataclass(frozen=True, repr=False)
class Comparison:
    """The float model's row, and then one for each config."""

    rows: list[Trial]
    notes: list[str]  # how the figures were made, and on what

    @property
    def figures(self) -> list[str]:
        """The fields of `Evaluation` that apply to this kind of model."""
        return [name for name in self.rows[-1].quality.samples if name != "reference_perplexity"]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        return asdict(self)

    def to_pandas(self) -> Any:
        """A DataFrame of numbers, indexed by config. Each figure of quality has its standard error beside it."""
        pandas = optional("pandas", "to_pandas")
        records = []
        for row in self.rows:
            record = {name: value for name, value in vars(row).items() if name != "quality" and value is not None}
            record["kernels"] = ", ".join(row.kernels)
            for name in self.figures:
                record[name] = getattr(row.quality, name)
                record[f"{name}_error"] = row.quality.standard_errors.get(name, float("nan"))
            records.append(record)
        return pandas.DataFrame(records).set_index("config")

    def plot(self) -> Chart:
        """What each config loses, against its size and against its speed, as a matplotlib figure."""
        return _plot_trade_off(self)

    def plot_layers(self) -> Chart:
        """How far each block's output is from the float model's, as a matplotlib figure."""
        return _plot_layers(self)

    def __repr__(self) -> str:
        return _table(self).text()

    def _repr_html_(self) -> str:
        return _table(self).html()


def reference_quality(other: Evaluation) -> Evaluation:
    """The float model's own metrics, from an evaluation in which it was the reference."""
    figures: dict[str, Any] = {name: value for name, value in _UNCHANGED.items() if name in other.samples}
    for field in ("standard_errors", "samples"):
        found = getattr(other, field).get("reference_perplexity")
        figures[field] = {} if found is None else {"perplexity": found}
    return Evaluation(perplexity=other.reference_perplexity, tokens=other.tokens, **figures)


def _table(comparison: Comparison) -> Table:
    speeds, figures = _speeds(comparison), comparison.figures
    rows = [["config", "kernel", "size", *speeds.values(), *(LABELS[name] for name in figures)]]
    for row in comparison.rows:
        rates = (f"{rate:,.{rate < 100:d}f}" for rate in (getattr(row, name) for name in speeds))
        quality = (figure(row.quality, name) if name in row.quality.samples else "" for name in figures)
        rows.append([row.config, ", ".join(row.kernels), size(row.bytes), *rates, *quality])
    return Table(rows, "<<".ljust(len(rows[0]), ">"), comparison.notes)


def _plot_trade_off(comparison: Comparison) -> Chart:
    from aoquant.utils.chart import Chart, style

    reference, *trials = comparison.rows
    speed, speed_label = [*_speeds(comparison).items()][-1]
    name, label = ("kl", "KL divergence") if "kl" in comparison.figures else ("cosine", "1 − cosine")
    unit, unit_label = (1e9, "GB") if reference.bytes >= 1e9 else (1e6, "MB")

    def loss(row: Trial) -> float:
        return abs(getattr(row.quality, name) - getattr(reference.quality, name))

    chart, marks = Chart(), {}
    left = chart.panel(1, 2, 1, xlabel=f"size in {unit_label}", ylabel=f"{label} (lower is better)")
    right = chart.panel(1, 2, 2, xlabel=speed_label, sharey=left)
    right.tick_params(which="both", labelleft=False)
    for axes, field, scale in ((left, "bytes", unit), (right, speed, 1)):
        # The float model loses nothing, which has no place on a logarithmic axis.
        marks[reference.config] = axes.axvline(getattr(reference, field) / scale, color="gray", linestyle="--")
        for number, row in enumerate(trials):
            error = row.quality.standard_errors.get(name)
            drawn = axes.errorbar(getattr(row, field) / scale, loss(row), error, linestyle="", **style(number))
            marks[row.config] = drawn.lines[0]
        axes.set_xlim(0, 1.1 * max(getattr(row, field) for row in comparison.rows) / scale)
    min_loss, max_loss = min(map(loss, trials)), max(map(loss, trials))
    if 0 < 10 * min_loss < max_loss:
        left.set(yscale="log", ylim=(min_loss / 3, max_loss * 3))
        left.yaxis.set_major_formatter("{x:g}")
    else:
        left.set_ylim(0, 1.25 * max_loss or None)
    chart.key(marks)
    return chart


def _plot_layers(comparison: Comparison) -> Chart:
    from aoquant.utils.chart import by_layer

    found = {row.config: row.quality.layers.values() for row in comparison.rows if row.quality.layers}
    if not found:
        raise ValueError("there are no layers to plot: the model has no nn.ModuleList of blocks.")
    return by_layer(
        {config: dict(enumerate(errors)) for config, errors in found.items()}, "error of the layer's output"
    )


def _speeds(comparison: Comparison) -> dict[str, str]:
    rows = comparison.rows
    return {name: label for name, label in _SPEEDS.items() if all(getattr(row, name) is not None for row in rows)}
