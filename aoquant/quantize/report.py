"""`report`: what each weight of a model is now, and why."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from aoquant.models.structure import HEAD, Site, foreign_type, lineage, sites
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize import report_view as shown
from aoquant.quantize.rounding_error import rounding_error
from aoquant.quantize.torchao_native import is_stock, stored_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# What the tensors cannot tell is kept on the modules as plain text, so that it follows them through copies and pickles.
_SKIPS, _STOCK, _NOTES, _METHODS = "_aoquant_skips", "_aoquant_stock", "_aoquant_notes", "_aoquant_methods"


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

    @property
    def coverage(self) -> float:
        """The share of the float model's bytes that is quantized."""
        return sum(weight.bytes_before for weight in self.weights if weight.scheme) / (self.bytes_before or 1)

    @property
    def plan(self) -> dict[str, str]:
        """Each quantized weight's config string: the mapping with which `apply_quant` makes the same choices again."""
        return {weight.name: weight.scheme for weight in self.weights if weight.scheme} or {"*": "none"}

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        return asdict(self) | {"coverage": self.coverage}

    def plot(self) -> Figure:
        """The weights' errors by layer, as a matplotlib figure."""
        return shown.plot(self)

    def __repr__(self) -> str:
        return shown.table(self).text()

    def _repr_html_(self) -> str:
        return shown.html(self)


def report(model: nn.Module) -> Report:
    """Each weight's scheme, kernel and true size as the model stands, with the reason for each skip or fallback."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    found = sites(model)
    quantized = any(_scheme(site) for site in found)
    first_names: dict[int, str] = {}
    weights = [_describe(site, first_names.setdefault(id(site.tensor), site.name), model, quantized) for site in found]
    rest = sum(stored_bytes(p) for p in model.parameters() if id(p) not in first_names and not nn.parameter.is_lazy(p))
    before, after = sum(w.bytes_before for w in weights), sum(w.bytes_after for w in weights)
    notes = dict.fromkeys(note for module in model.modules() for note in vars(module).get(_NOTES, ()))
    return Report(weights, before + rest, after + rest, list(notes))


def record_skip(module: nn.Module, parameter: str, reason: str | None) -> None:
    """Say why a module's parameter stays float, where the model's structure does not. None takes it back."""
    _record(module, _SKIPS, parameter, reason)


def record_stock(module: nn.Module, parameter: str, config: str | None) -> None:
    """Say which of torchao's own configs made a parameter."""
    _record(module, _STOCK, parameter, config)


def stock_config(module: nn.Module, parameter: str) -> str | None:
    return vars(module).get(_STOCK, {}).get(parameter)


def record_method(module: nn.Module, parameter: str, method: str, how: str) -> None:
    """Say which method a parameter was quantized under, and what that came to. Plain rounding needs no record."""
    _record(module, _METHODS, parameter, None if method == "rtn" else f"{method}: {how}")


def method_of(module: nn.Module, parameter: str) -> str | None:
    return vars(module).get(_METHODS, {}).get(parameter, "").partition(":")[0] or None


def record_notes(model: nn.Module, notes: Iterable[str]) -> None:
    """Add remarks on the model as a whole, such as what a checkpoint held that is not used."""
    if notes := [*vars(model).get(_NOTES, ()), *notes]:
        vars(model)[_NOTES] = notes


def drop_note(model: nn.Module, note: str) -> None:
    if note in (notes := vars(model).get(_NOTES, [])):
        notes.remove(note)


def forget(model: nn.Module) -> None:
    """Drop all that was recorded, for a model that is float again."""
    for module in model.modules():
        for kind in (_SKIPS, _STOCK, _NOTES, _METHODS):
            vars(module).pop(kind, None)


def _record(module: nn.Module, kind: str, parameter: str, text: str | None) -> None:
    records = {name: old for name, old in vars(module).pop(kind, {}).items() if name != parameter}
    if records := records | ({} if text is None else {parameter: text}):
        vars(module)[kind] = records


def _scheme(site: Site) -> str | None:
    return str(site.tensor.spec.scheme) if isinstance(site.tensor, QuantTensor) else foreign_type(site.tensor)


def _describe(site: Site, first_name: str, model: nn.Module, any_quantized: bool) -> WeightReport:
    tensor, scheme = torch.empty(0) if nn.parameter.is_lazy(site.tensor) else site.tensor, _scheme(site)
    before, after = tensor.numel() * tensor.element_size(), stored_bytes(tensor)
    kernel, reason, error, notes = None, None, None, []
    if isinstance(tensor, QuantTensor):
        kernel, after, notes = tensor.kernel, tensor.packed_bytes, list(tensor.notes)
        error = rounding_error(tensor)
        if how := vars(site.module).get(_METHODS, {}).get(site.parameter):
            notes.append(f"method {how}")
    elif is_stock(tensor):
        config = (stock_config(site.module, site.parameter) or "a torchao config").partition("(")[0]
        kernel, notes = "torchao", [f"made by {config}: torchao's own tensor and kernels run it, not aoquant's"]
    if scheme is None:
        unexplained = "it was not among the weights chosen" if any_quantized else "the model is not quantized"
        reason = vars(site.module).get(_SKIPS, {}).get(site.parameter) or site.caution or site.obstacle or unexplained
    elif kernel and site.obstacle:
        notes.append(f"it may fail to run: {site.obstacle}")
    elif kernel and site.caution:
        notes.append(f"float by default in apply_quant: {site.caution}")
    if kernel and site.caution == HEAD and _was_tied(site, model):
        before = 0
        notes.append("it was tied to the embedding table, which stays float, so this copy adds memory")
    if first_name != site.name:
        before = after = 0
        notes.append(f"the same tensor as {first_name}")
    dtype = str(tensor.dtype).removeprefix("torch.")
    return WeightReport(site.name, list(tensor.shape), dtype, scheme, kernel, before, after, reason, notes, error)


def _was_tied(site: Site, model: nn.Module) -> bool:
    """Whether a head that is now on its own is, in the float model, the embedding table under another name."""
    owners = (model.get_submodule(path) for path in [*lineage(site.name), ""][1:])
    config = next((owner.config for owner in owners if hasattr(owner, "config")), None)
    words = getattr(getattr(config, "text_config", config), "vocab_size", None)
    return not site.shared and bool(getattr(config, "tie_word_embeddings", False)) and site.tensor.shape[0] == words
