"""`report`: each weight's scheme, kernel and size, and the reason for each skip."""

from __future__ import annotations

import torch
from torch import nn

from aoquant.models import diffusion
from aoquant.models.generate_state import engine_notes, last_loop
from aoquant.models.state import state_of
from aoquant.models.structure import HEAD, Site, foreign_type, lineage, sites
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize.report_view import Report, WeightReport
from aoquant.quantize.rounding_error import rounding_error
from aoquant.quantize.torchao_native import is_native, stored_bytes

_METHOD = "method {name}: {outcome}"


def report(model: nn.Module) -> Report:
    """Each weight's scheme, kernel and true size as the model stands, with the reason for each skip or fallback."""
    model = diffusion.components(model) if diffusion.is_pipeline(model) else model
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    found = sites(model)
    quantized = any(_scheme(site) for site in found)
    first_names: dict[int, str] = {}
    weights = [_describe(site, first_names.setdefault(id(site.tensor), site.name), model, quantized) for site in found]
    rest = sum(stored_bytes(p) for p in model.parameters() if id(p) not in first_names and not nn.parameter.is_lazy(p))
    before, after = sum(w.bytes_before for w in weights), sum(w.bytes_after for w in weights)
    notes = dict.fromkeys(note for module in model.modules() for note in state_of(module).notes)
    notes |= dict.fromkeys(engine_notes(model))
    return Report(weights, before + rest, after + rest, list(notes), *(last_loop(model) or ()))


def uncalibrated(model: nn.Module) -> list[str]:
    """A line for each weight that got plain rounding although a method was asked for."""
    methods = {site.name: state_of(site.module).methods.get(site.parameter) for site in sites(model)}
    return [f"{name}: {_METHOD.format(**method)}" for name, method in methods.items() if method and method["fell_back"]]


def _scheme(site: Site) -> str | None:
    return str(site.tensor.spec.scheme) if isinstance(site.tensor, QuantTensor) else foreign_type(site.tensor)


def _describe(site: Site, first_name: str, model: nn.Module, any_quantized: bool) -> WeightReport:
    tensor, scheme = torch.empty(0) if nn.parameter.is_lazy(site.tensor) else site.tensor, _scheme(site)
    before, after = tensor.numel() * tensor.element_size(), stored_bytes(tensor)
    kernel, reason, error, notes = None, None, None, []
    state = state_of(site.module)
    if isinstance(tensor, QuantTensor):
        kernel, after, notes = tensor.kernel, tensor.packed_bytes, list(tensor.notes)
        error = rounding_error(tensor)
        if method := state.methods.get(site.parameter):
            notes.append(_METHOD.format(**method))
    elif is_native(tensor):
        config = state.torchao_configs.get(site.parameter, "a torchao config").partition("(")[0]
        kernel, notes = "torchao", [f"made by {config}: torchao's own tensor and kernels run it, not aoquant's"]
    if scheme is None:
        unexplained = "it was not among the weights chosen" if any_quantized else "the model is not quantized"
        reason = state.skips.get(site.parameter) or site.skip_reason or site.unsupported_reason or unexplained
    elif kernel and site.unsupported_reason:
        notes.append(f"it may fail to run: {site.unsupported_reason}")
    elif kernel and site.skip_reason:
        notes.append(f"float by default in apply_quant: {site.skip_reason}")
    if kernel and site.skip_reason == HEAD and _was_tied(site, model):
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
    vocab_size = getattr(getattr(config, "text_config", config), "vocab_size", None)
    tied = bool(getattr(config, "tie_word_embeddings", False))
    return not site.shared and tied and site.tensor.shape[0] == vocab_size
