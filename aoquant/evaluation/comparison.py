"""What `compare` returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from aoquant.evaluation import comparison_view as shown
from aoquant.evaluation.quality import Evaluation
from aoquant.utils.extras import optional

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNCHANGED = {"kl": 0.0, "top1": 1.0, "cosine": 1.0, "neighbours": 1.0}  # a model against itself


@dataclass(frozen=True)
class Trial:
    """One config's figures, or the float model's."""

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

    def plot(self) -> Figure:
        """What each config loses, against its size and against its speed, as a matplotlib figure."""
        return shown.trade_off(self)

    def plot_layers(self) -> Figure:
        """How far each block's output is from the float model's, as a matplotlib figure."""
        return shown.layers(self)

    def __repr__(self) -> str:
        return shown.table(self).text()

    def _repr_html_(self) -> str:
        return shown.table(self).html()


def reference_quality(other: Evaluation) -> Evaluation:
    """The float model's own figures, from an evaluation in which it was the reference."""
    figures: dict[str, Any] = {name: value for name, value in _UNCHANGED.items() if name in other.samples}
    for field in ("standard_errors", "samples"):
        found = getattr(other, field).get("reference_perplexity")
        figures[field] = {} if found is None else {"perplexity": found}
    return Evaluation(perplexity=other.reference_perplexity, tokens=other.tokens, **figures)
