"""The stand-in for transformers' loop of greedy search and sampling, and the test of which calls it can serve."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from aoquant.engine import causal, media, paths, processors
from aoquant.engine.drafters.session import NEEDS_HOST, speculating
from aoquant.engine.driver import Driver, EngineLogits, HostRules, Streamer
from aoquant.engine.engine import Engine
from aoquant.engine.engine import NoRunnerError as NoRunnerError
from aoquant.engine.request import Request
from aoquant.engine.settings import UnsupportedError
from aoquant.engine.speculation.options import Speculation
from aoquant.models import generate_state
from aoquant.models.running import context_limit
from aoquant.utils.compat.torch import is_compiled
from aoquant.utils.compat.transformers import IS_USER_DEFINED, LOOP_STEPS, pad_token_tensor

_CACHE_NAMES = ("cache", "past_key_values")  # by version of transformers
_READ_ELSEWHERE = (*_CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer")
_STEPS_OF_THE_LOOP = ("prepare_inputs_for_generation", *LOOP_STEPS)
_HOST = ", and the arguments need the host at each token"


@dataclass
class _Turns:
    """A model's engine, at which threads take turns."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    engine: Engine | None = None
    taken: bool = False


class Extras(NamedTuple):
    """What a call asks of the engine that transformers' loop is not told."""

    speculation: Speculation | None = None
    fp8_kv: bool = False


def no_fp8(reason: str) -> ValueError:
    return ValueError(
        f"model.generate has an fp8 KV cache only on the fused step, which cannot run since {reason}. "
        "Leave kv_cache_dtype out, or on a CPU use aoquant.Decoder."
    )


def why_no_engine(model: Any, fp8_kv: bool) -> str | None:
    try:
        with _turn(model, fp8_kv) as engine:
            return None if engine.runner else engine.reason
    except NoRunnerError as error:
        return str(error)


def sample(
    extras: Extras,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Streamer | None = None,
    **inputs: Any,
) -> Any:
    """What `GenerationMixin._sample` gives for the same arguments.

    Raises:
        NoRunnerError: If that must run instead. The streamer has then been given nothing.
    """
    config = generation_config
    if reason := "synced_gpus is on" if synced_gpus else _why_not(model, config, inputs):
        raise NoRunnerError(reason)
    with _turn(model, extras.fp8_kv) as engine:
        ids, starts = _prompts(model, input_ids, inputs, vocabulary := causal.vocabulary(model))
        driver = Driver(ids, starts, _pad(config, stopping_criteria), streamer)
        whole = bool(config.return_dict_in_generate)
        kept = whole and bool(config.output_scores), whole and bool(config.output_logits)
        rules = HostRules(logits_processor, stopping_criteria, bool(config.do_sample), *kept)
        # A KV cache that is handed out also holds the pad tokens after each row's end, which only lockstep reads.
        wanted = None if whole else processors.device_settings(rules, ids.shape[1], starts)
        own = _OwnLogits(model, driver, inputs)
        try:
            with engine.running(checked=True):
                mask = torch.arange(ids.shape[1], device="cpu") >= ids.new_tensor(starts)[:, None]
                try:
                    driver.media = media.read(model, ids, mask, inputs)
                except UnsupportedError as error:
                    raise NoRunnerError(str(error)) from None
                loop = engine.runner.path, engine.reason + _HOST * (wanted is None)
                generate_state.record_loop(model, *loop)
                with speculating(engine, extras.speculation, None if wanted else NEEDS_HOST) as outcome:
                    if wanted:
                        driver.sample(engine, wanted, outcome)
                    else:
                        driver.lockstep(logits := EngineLogits(engine, driver, vocabulary), rules, input_ids.device)
                        if whole:
                            own.fill_cache(engine, logits.requests)
                loop = loop[0], loop[1] + "; the KV cache is in fp8" * extras.fp8_kv + f"; {outcome}" * bool(outcome)
        except (NoRunnerError, torch.OutOfMemoryError) as error:
            if driver.mid_column:  # a processor may have state, so it cannot be asked again
                raise
            reason = str(error) if isinstance(error, NoRunnerError) else "the fused step ran out of memory"
            if not driver.columns:
                raise NoRunnerError(reason) from None
        if reason:  # out here the traceback is gone, and with it the memory that it held
            loop, own.cache = (generate_state.OWN_LOOP, reason), None
            driver.lockstep(own, rules, input_ids.device)
            if whole and own.cache is None:
                own(driver.columns[:-1])
        generate_state.record_loop(model, *loop)  # again, since a processor may have made a call of its own
    if streamer is not None:
        streamer.end()
    sequences, cache_name = driver.after(input_ids), next(name for name in _CACHE_NAMES if name in inputs)
    return driver.output(sequences, **{cache_name: own.cache}) if whole else sequences


def _why_not(model: Any, config: Any, inputs: Mapping[str, Any]) -> str | None:
    """What the call asks for, or was done to this one model, that the engine would not honour."""
    if is_compiled(model):
        return "the model is compiled"
    if config.is_assistant:
        return "the model is an assistant"
    if config.cache_implementation or not config.use_cache:
        name = "cache_implementation" if config.cache_implementation else "use_cache"
        return f"the call has {name}={getattr(config, name)!r}"
    cache = next((inputs[name] for name in _CACHE_NAMES if name in inputs), None)
    if getattr(cache, IS_USER_DEFINED, False):
        return "the call passes a KV cache"
    if type(cache) is not DynamicCache:
        return f"{type(model).__name__} has its own kind of cache"
    read = (*_READ_ELSEWHERE, *media.input_names(model))
    for name, value in inputs.items():
        if name not in read and not media.is_idle(name, value):
            return f"the call has {name}"
    replaced = next((name for name in _STEPS_OF_THE_LOOP if _is_replaced(model, name)), None)
    return replaced and f"the model's {replaced} has been replaced, as adapters do"


def _is_replaced(model: Any, name: str) -> bool:
    """PEFT undoes its replacement by storing the class's own method in the model."""
    return name in vars(model) and vars(model)[name] != MethodType(getattr(type(model), name), model)


@contextmanager
def _turn(model: Any, fp8_kv: bool) -> Iterator[Engine]:
    turns = generate_state.ENGINES.setdefault(model, _Turns())
    with turns.lock:
        if turns.taken:
            raise NoRunnerError("the call came from within another call on the same model")
        if turns.engine and (turns.engine.limits.fp8_kv != fp8_kv or turns.engine.is_stale()):
            turns.engine = None  # it holds the model's hooks, and those may hold the model
        # One whose step failed stays, so that it is not tried at every call.
        turns.engine = turns.engine or _new_engine(model, fp8_kv)
        turns.taken = True
        try:
            yield turns.engine
        finally:
            turns.taken = False


def _new_engine(model: Any, fp8_kv: bool) -> Engine:
    try:
        if not (reason := paths.why_not_fused(model)):
            return Engine(model, context_limit(model.config) or 2**31, fused_only=True, fp8_kv=fp8_kv)
    except Exception as error:  # any model comes this way, and one that puzzles the engine must still generate
        reason = f"the engine cannot read the model ({type(error).__name__}: {error!s:.200})"
    raise NoRunnerError(reason)


def _prompts(model: Any, input_ids: Tensor, inputs: Mapping[str, Any], vocabulary: int) -> tuple[Tensor, list[int]]:
    """The ids on the CPU and each row's padding, if they are plain left-padded prompts."""
    ids, mask, given_positions = input_ids.cpu(), inputs.get("attention_mask"), inputs.get("position_ids")
    if ids.ndim != 2 or not ids.numel() or ids.dtype not in (torch.int32, torch.int64):
        raise NoRunnerError("input_ids is not a batch of token ids")
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise NoRunnerError("input_ids has a token outside the vocabulary")
    mask = torch.ones_like(ids) if mask is None else mask.cpu()
    starts = (mask == 0).sum(-1)
    positions = torch.arange(ids.shape[1], device="cpu") - starts.view(-1, 1)  # negative for padding
    if mask.shape != ids.shape or not (mask == (positions >= 0)).all() or not mask[:, -1].all():
        raise NoRunnerError("the attention mask, given or inferred from pad tokens, is not just padding on the left")
    if given_positions is not None:
        if given_positions.ndim == 3 and len(given_positions) == 4 and media.input_names(model):
            given_positions = given_positions[0]  # M-RoPE's three axes follow, which are read with the media
        fits = given_positions.shape in (ids.shape, (1, ids.shape[1]))
        if not (fits and ((given_positions.cpu() == positions) | (positions < 0)).all()):
            raise NoRunnerError("the call has position_ids of its own")
    return ids.long(), starts.tolist()


def _pad(config: Any, criteria: Any) -> int:
    pad = pad_token_tensor(config)
    if pad is not None and pad.numel() == 1:
        return int(pad)
    if any(hasattr(criterion, "eos_token_id") for criterion in criteria):
        raise NoRunnerError("pad_token_id is not one token")
    return 0


class _OwnLogits:
    """The `next_logits` of `Driver.lockstep` from the model's own forward pass, with transformers' kind of KV cache.

    It finishes an answer that the fused step failed in, of which the caller has seen a part.
    """

    def __init__(self, model: Any, driver: Driver, inputs: Mapping[str, Any]) -> None:
        self._model, self._driver, self._inputs = model, driver, inputs
        self.cache: Any = None

    def __call__(self, columns: list[Tensor]) -> Tensor:
        ids = torch.cat([self._driver.ids, *(column[:, None] for column in columns)], 1).to(self._model.device)
        forward, starts = causal.OwnCacheForward(self._model), ids.new_tensor(self._driver.starts)
        if not any(self._driver.media):
            logits, self.cache = forward(ids, starts, self.cache)
            return logits
        new = 1
        if self.cache is None:
            names, prompts, new = (*media.input_names(self._model), "position_ids"), self._driver.ids, len(columns)
            given = {name: self._inputs[name] for name in names if self._inputs.get(name) is not None}
            logits, self.cache = forward.extend(prompts.to(ids.device), starts, None, prompts.shape[1], **given)
        if new:
            offsets = ids.new_tensor([each.offset if each else 0 for each in self._driver.media])
            positions = torch.arange(ids.shape[1], device=ids.device) + (offsets - starts)[:, None]
            logits, self.cache = forward.extend(ids, starts, self.cache, new, position_ids=positions)
        return logits

    def fill_cache(self, engine: Engine, requests: list[Request]) -> None:
        """Make the cache hold every token but the last, as transformers' loop leaves it."""
        preempted = any(request.computed < len(request.tokens) for request in requests)  # so its pages are gone
        if preempted or engine.limits.fp8_kv or not paths.pages_hold_own_cache(self._model):
            self(self._driver.columns[:-1])
            return
        runner: Any = engine.runner
        self.cache = DynamicCache(config=self._model.config)
        rows = [runner.read_kv(request.pages, len(request.tokens)) for request in requests]
        for layer in range(len(rows[0])):
            pairs = zip(rows, self._driver.starts, strict=True)
            padded = [torch.nn.functional.pad(row.pop(0), (0, 0, start, 0)) for row, start in pairs]
            self.cache.update(*torch.stack(padded, 1), layer)
