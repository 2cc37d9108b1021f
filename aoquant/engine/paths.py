"""Which runners can serve a model, the best first, and why no better one can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from aoquant.engine import causal, families, graphs, torch_runner
from aoquant.engine.batch import Runner
from aoquant.engine.fused import model as fused_model
from aoquant.engine.fused.runner import FusedRunner
from aoquant.engine.module.plain import PlainRunner
from aoquant.engine.module.static import StaticRunner
from aoquant.engine.snapshot import has_global_hooks
from aoquant.engine.spec import Attention, ModelSpec
from aoquant.engine.torch_runner import TorchRunner

_PAGED = ("fused", "paged")


class PagedRunner(Runner, Protocol):
    """A runner of a spec. It may also have `prepare_drafts()` and `become_drafter()`, as the fused one has."""

    spec: ModelSpec

    def final_hidden(self) -> Tensor:
        """The final norm's output for every token of the last step, and perhaps for its padding."""


class Limits(NamedTuple):
    """The largest step that a runner must be ready for."""

    max_length: int
    max_num_seqs: int
    max_batch_tokens: int
    fp8_kv: bool = False


def _why_not_replaced(model: Any) -> str | None:
    return "every module has a global hook, which must run" if has_global_hooks() else causal.why_not_replaced(model)


def pages_hold_own_cache(model: Any) -> bool:
    """Whether a paged runner's `read_kv` gives all that transformers' own cache would hold."""
    mixers = [layer.mixer for layer in families.read(model).layers]
    plain = [each for each in mixers if type(each) is Attention and each.kv_source is None]
    kinds = {(each.window, each.rope.interleaved) for each in plain}
    return len(plain) == len(mixers) and kinds == {(plain[0].window, False)}


def why_not_fused(model: Any) -> str | None:
    if not graphs.can_capture(model.device):
        return f"the model is on {model.device}, and the fused step needs a CUDA GPU"
    return _why_not_replaced(model) or families.why_not(model) or fused_model.why_not(model, families.read(model))


def paged_runner(path: str, spec: ModelSpec, limits: Limits) -> PagedRunner:
    if path == "fused":
        return FusedRunner(spec, limits.max_num_seqs, limits.max_batch_tokens, limits.fp8_kv)
    return TorchRunner(spec, limits.fp8_kv)


def _why_not_fp8(path: str, model: Any, reason: str) -> str | None:
    if path not in _PAGED:
        return f"only the fused and paged paths have one, and the path is {path} since {reason}"
    return (fused_model.why_not_layers if path == "fused" else torch_runner.why_not)(families.read(model), True)


def fused_only(model: Any, limits: Limits) -> tuple[list[Runner], str]:
    """The fused runner or none. Neither keeps the model alive."""
    if reason := why_not_fused(model) or (limits.fp8_kv and _why_not_fp8("fused", model, "")):
        return [], reason
    return [_runner("fused", model, limits)], f"the model is a {model.config.model_type} on {model.device}"


def every(model: Any, limits: Limits, compile: bool | None) -> tuple[list[Runner], str]:
    names, reason = _choose(model, model.device, compile, why_not_fused)
    if limits.fp8_kv:
        if why_not := _why_not_fp8(names[0], model, reason):
            raise ValueError(f"the KV cache cannot be in fp8: {why_not}. Leave kv_cache_dtype out.")
        del names[1:]
    return [_runner(name, model, limits) for name in names], reason


def forecast(model: Any, device: torch.device) -> tuple[str, str]:
    """The path that the model would take on `device` once it is quantized, and why. It may be on the meta device."""
    names, reason = _choose(model, device, None, _why_never_fused)
    return names[0], reason


def _why_never_fused(model: Any) -> str | None:
    """The part of `why_not_fused` that depends neither on the GPU nor on the weights."""
    if reason := families.why_not(model):
        return reason
    if (spec := families.read(model)).dtype not in (torch.float16, torch.bfloat16):
        return f"it needs float16 or bfloat16 activations, not {str(spec.dtype).removeprefix('torch.')}"
    return fused_model.why_not_layers(spec)


def _runner(path: str, model: Any, limits: Limits) -> Runner:
    if path in _PAGED:
        return paged_runner(path, families.read(model), limits)
    if path == "plain":
        return PlainRunner(model, limits.max_length)
    compile, capture = "compiled" in path, "captured" in path
    return StaticRunner(model, limits.max_length, limits.max_num_seqs, compile=compile, capture=capture)


def _choose(
    model: Any, device: torch.device, compile: bool | None, why_not_on_gpu: Callable[[Any], str | None]
) -> tuple[list[str], str]:
    """The paths for the model on `device`, the best first, and the reason for the first."""
    if reason := _why_not_replaced(model):
        return ["plain"], reason
    general, reason = _through_forward_pass(model, device, compile)
    on_gpu = graphs.can_capture(device)
    if compile or not (on_gpu or device.type == "cpu"):
        return general, reason
    best, why_not = ("fused", why_not_on_gpu(model)) if on_gpu else ("paged", families.why_not(model))
    if why_not:
        return general, f"the {best} step cannot run ({why_not}); {reason}"
    return [best, *general], f"the model is a {model.config.model_type} on {device}"


def _through_forward_pass(model: Any, device: torch.device, compile: bool | None) -> tuple[list[str], str]:
    if reason := causal.why_not_static(model):
        return ["plain"], reason
    capture = graphs.can_capture(device)
    uncompiled = [*["captured"] * capture, "plain"]
    if not (capture if compile is None else compile):
        return uncompiled, f"the model is on {device}, and compiling is not asked for"
    if reason := causal.why_not_compiled(model):
        return uncompiled, reason
    reason = f"the model is on {device}, and compiling is {'asked for' if compile else 'the default there'}"
    return ["compiled+captured" if capture else "compiled", *uncompiled], reason
