"""Which runners can serve a model, the best first, and why no better one can."""

from __future__ import annotations

from typing import Any, NamedTuple

from aoquant.engine import causal, families, graphs
from aoquant.engine.batch import Runner
from aoquant.engine.fused import model as fused_model
from aoquant.engine.fused.runner import FusedRunner
from aoquant.engine.module.plain import PlainRunner
from aoquant.engine.module.static import StaticRunner
from aoquant.engine.snapshot import has_global_hooks
from aoquant.engine.spec import Attention
from aoquant.engine.torch_runner import TorchRunner


class Limits(NamedTuple):
    """The largest step that a runner must be ready for."""

    max_length: int
    max_num_seqs: int
    max_batch_tokens: int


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


def fused_only(model: Any, limits: Limits) -> tuple[list[Runner], str]:
    """The fused runner or none. Neither keeps the model alive."""
    if reason := why_not_fused(model):
        return [], reason
    runner = FusedRunner(families.read(model), limits.max_num_seqs, limits.max_batch_tokens)
    return [runner], f"the model is a {model.config.model_type} on {model.device}"


def every(model: Any, limits: Limits, compile: bool | None) -> tuple[list[Runner], str]:
    capture, plain = graphs.can_capture(model.device), PlainRunner(model, limits.max_length)
    compiles = capture if compile is None else compile
    if reason := _why_not_replaced(model):
        return [plain], reason
    not_static = causal.why_not_static(model)
    ways = [way for way in dict.fromkeys([(compiles, capture), (False, capture)]) if any(way) and not not_static]
    static = [StaticRunner(model, limits.max_length, limits.max_num_seqs, compile=a, capture=b) for a, b in ways]
    general: list[Runner] = [*static, plain]
    compiling = "asked for" if compile else "the default there" if compiles else "not asked for"
    reason = not_static or f"the model is on {model.device}, and compiling is {compiling}"
    if compile:
        return general, reason
    if capture:
        fused, why = fused_only(model, limits)
        return [*fused, *general], why if fused else f"the fused step cannot run ({why}); {reason}"
    if model.device.type != "cpu":
        return general, reason
    if unknown := families.why_not(model):
        return general, f"the paged step cannot run ({unknown}); {reason}"
    return [TorchRunner(families.read(model)), *general], f"the model is a {model.config.model_type} on cpu"
