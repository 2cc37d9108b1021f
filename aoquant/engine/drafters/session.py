"""Turning speculation on for a running engine: the drafter, and its share of the memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, cast
from weakref import WeakKeyDictionary

from aoquant.engine import causal, families, paths
from aoquant.engine.batch import MAX_VERIFIED, Runner
from aoquant.engine.drafters import costs, mtp, mtp_layer
from aoquant.engine.drafters.assistant import AssistantDrafter
from aoquant.engine.drafters.lookup import LookupDrafter
from aoquant.engine.engine import Engine, NoRunnerError
from aoquant.engine.paths import PagedRunner
from aoquant.engine.settings import UnsupportedError
from aoquant.engine.speculation.options import Speculation
from aoquant.engine.speculation.policy import Costs
from aoquant.engine.speculation.speculator import Drafter, Outcome, Speculator
from aoquant.utils.wording import one_line

NEEDS_HOST = "the call's arguments need the host at each token"


@dataclass
class _Kept:
    """What is dear to make, and lasts as long as the model's runner."""

    assistants: WeakKeyDictionary[Any, Engine] = field(default_factory=WeakKeyDictionary)
    costs: WeakKeyDictionary[Runner, Costs] = field(default_factory=WeakKeyDictionary)  # by the runner of the drafts
    mtp: mtp.MtpRunner | None = None
    mtp_has_prefixes: bool = False  # it has seen every step whose pages the prefix cache holds


_KEPT: WeakKeyDictionary[Runner, _Kept] = WeakKeyDictionary()


@contextmanager
def speculating(engine: Engine, wanted: Speculation | None, obstacle: str | None = None) -> Iterator[Outcome | None]:
    """Let a running engine verify drafts. If it cannot, or there is an `obstacle`, this warns and gives the reason.

    An engine that keeps prefixes must be given every call this way, also those with nothing `wanted`.
    """
    kept = _KEPT.setdefault(engine.runner, _Kept())
    had_prefixes, kept.mtp_has_prefixes = kept.mtp_has_prefixes, False
    if wanted is None:
        yield None
        return
    outcome = Outcome(wanted.drafter)
    with ExitStack() as stack:
        try:
            if not (reason := obstacle or _why_not(engine, wanted)):
                drafter, estimate = _start(engine, wanted, kept, stack)
        except Exception as error:
            known = isinstance(error, UnsupportedError)
            reason = str(error) if known else f"the drafter could not start ({one_line(error)})"
        if reason:
            outcome.stop(reason)
            yield outcome
            return
        if wanted.drafter == "mtp" and not had_prefixes and (allocator := engine.scheduler.allocator):
            allocator.forget_prefixes()
        speculator = engine.speculator = Speculator(drafter, wanted, estimate, engine.scheduler, outcome)
        try:
            yield outcome
            speculator.trim()
            kept.mtp_has_prefixes = wanted.drafter == "mtp" and not outcome.reason
        finally:
            engine.speculator = None


def _why_not(engine: Engine, wanted: Speculation) -> str | None:
    if not engine.runner.paged:
        return f"only the fused and paged paths verify drafts, and the path is {engine.runner.path} ({engine.reason})"
    if wanted.drafter != "lookup" and cast(PagedRunner, engine.runner).spec.is_split:
        return "a model that is split over ranks takes only prompt lookup"
    if wanted.assistant is not None and wanted.assistant.device != engine.model.device:
        return f"the assistant is on {wanted.assistant.device}, and the model on {engine.model.device}"
    return None


def _start(engine: Engine, wanted: Speculation, kept: _Kept, stack: ExitStack) -> tuple[Drafter, Costs]:
    runner, pool = cast(PagedRunner, engine.runner), engine.scheduler.pool
    assert pool is not None
    if runner not in kept.costs:
        _prepare(runner, "prepare_drafts")
        kept.costs[runner] = costs.of_model(engine.model, runner)
    if wanted.drafter == "lookup":
        return LookupDrafter(wanted.max_ngram), kept.costs[runner]
    if wanted.drafter == "mtp":
        layer = kept.mtp = kept.mtp or _mtp_runner(engine, kept)
        engine.fit_pool(_share(engine, layer.runner))
        return mtp.MtpDrafter(runner, pool, layer, kept.costs[layer.runner]), kept.costs[layer.runner]
    helper = _assistant_engine(engine, wanted.assistant, kept, stack)
    own = cast(PagedRunner, helper.runner)
    if own not in kept.costs:
        _prepare(own, "become_drafter")
        kept.costs[own] = costs.with_drafter(engine.model, runner, wanted.assistant, own)
    engine.fit_pool(_share(engine, own))
    helper.fit_pool(1 - _share(engine, own))
    return AssistantDrafter(helper, kept.costs[own]), kept.costs[own]


def _prepare(runner: Runner, *steps: str) -> None:
    """Only the fused runner has these methods."""
    for name in steps:
        getattr(runner, name, lambda: None)()


def _share(engine: Engine, drafter: PagedRunner) -> float:
    """The model's share of the memory, if the drafter's cache is to hold the same tokens."""
    spec = cast(PagedRunner, engine.runner).spec
    page_bytes = spec.page_bytes / (spec.dtype.itemsize if engine.limits.fp8_kv else 1)
    return page_bytes / (page_bytes + drafter.spec.page_bytes)


def _assistant_engine(engine: Engine, assistant: Any, kept: _Kept, stack: ExitStack) -> Engine:
    if (helper := kept.assistants.get(assistant)) is None:
        causal.check_model(assistant)
        limits: dict[str, Any] = {"max_num_seqs": MAX_VERIFIED, "cached_tokens": engine.cached_tokens}
        limits["fused_only"] = engine.runner.path == "fused"
        kept.assistants.clear()
        helper = kept.assistants[assistant] = Engine(assistant, engine.limits.max_length, False, **limits)
    try:
        stack.enter_context(helper.running())
        is_paged = helper.runner.paged
    except NoRunnerError:
        is_paged = False
    if not is_paged:
        raise UnsupportedError(f"the assistant cannot take the {engine.runner.path} path ({helper.reason})")
    return helper


def _mtp_runner(engine: Engine, kept: _Kept) -> mtp.MtpRunner:
    layer = mtp_layer.load(engine.model)
    if reason := (paths.why_not_fused if engine.runner.path == "fused" else families.why_not)(layer.lm):
        raise UnsupportedError(f"the MTP layer cannot run ({reason})")
    spec = families.read(layer.lm)
    layer.input.hidden = spec.like.new_zeros(mtp.MAX_TOKENS, len(spec.like))
    limits = paths.Limits(engine.limits.max_length, mtp.MAX_SEQS, mtp.MAX_TOKENS)
    runner = paths.paged_runner(engine.runner.path, spec._replace(embed=cast(Any, layer.input)), limits)
    runner.prepare(layer.lm)
    _prepare(runner, "become_drafter", "prepare_drafts")
    kept.costs[runner] = costs.with_drafter(engine.model, cast(PagedRunner, engine.runner), layer.lm, runner)
    return mtp.MtpRunner(runner, layer.input.hidden)
