"""One job's rows, as the generator that `turns` runs."""

import gc
import statistics
import time
import traceback
from dataclasses import replace

import torch
from torch._dynamo.utils import counters

from aoquant.checkpoint.load.dummy import find_config, random_model
from aoquant.engine import graphs, timing
from aoquant.engine.engine import Engine
from aoquant.engine.module.static import StaticRunner
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from benchmarks.decoding import blocks, humming, peers
from benchmarks.decoding.plan import CASES, CHECKPOINTS, OURS
from benchmarks.decoding.replay import Replay, choose_experts, has_experts
from benchmarks.decoding.turns import READY

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROUNDS = 3


def measure(job):
    humming.forget()  # an earlier job may have run in this process
    _release()
    config = find_config(job.model, dummy=True)
    config.max_position_embeddings = max(130, *(sum(CASES[case][1:]) for case in job.cases))
    # For ours too, since this imports the model's code outside the turn.
    if not blocks.alike(config) and (job.rehearses or job.contender not in OURS):
        raise ValueError("the model's blocks differ, so copies of the first cannot stand for them")
    yield {"device": timing.device_name(DEVICE), "torch": str(torch.__version__)}
    torch.zeros(1, device=DEVICE)  # starts CUDA outside the turn
    yield READY
    with torch.no_grad():
        yield from (_ours if job.contender in OURS else _peer)(job, config)


def _ours(job, config):
    if job.rehearses:
        model = blocks.first_block(config, DEVICE)
        blocks.deepen(model, config.num_hidden_layers)
        for index, block in enumerate(model.model.layers):
            block.self_attn.layer_idx = index
    elif job.contender in CHECKPOINTS:
        model = random_model(config, "int4wo-128", DEVICE, torch.float16)
        _as_checkpoint(model, act_order=job.contender == "gptq-act-order")
    else:
        model = random_model(config, job.contender if OURS[job.contender] < 16 else None, DEVICE, torch.bfloat16)
    engine = Engine(model, config.max_position_embeddings, None if job.compile else False)
    extra = {"start_up_seconds": timing.time_batch(engine, 1, 128, 2).to_dict()["total_latency"]}
    # The engine looks for moved weights only on entry, and would then compile afresh.
    with engine.running():
        if job.rehearses:
            _release()
            yield READY
            blocks.separate(model)
            if isinstance(engine.runner, StaticRunner):
                engine.runner._graphs.clear()  # they hold the old addresses
        for case in job.cases:
            before = _compilations()
            seconds, tokens = _time_engine(engine, *CASES[case])
            yield _row(model, case, seconds, tokens, engine.runner.path, engine.reason, before) | extra
            extra = {}


def _as_checkpoint(model, act_order):
    """Layers that read the same input get the same order, as GPTQ gives them."""
    orders = {}
    for module in model.modules():
        if isinstance(old := getattr(module, "weight", None), QuantTensor):
            weight, width = old.unpack(), old.in_features
            order = orders.setdefault(width, torch.randperm(width, device=DEVICE).int()) if act_order else None
            weight = replace(weight, scales=weight.scales.half(), order=order)
            layer.install(module, "weight", QuantTensor.from_weight(weight, torch.float16))


def _time_engine(engine, batch, length, count):
    prompts, seconds = timing.random_prompts(engine.model, batch, length).tolist(), []
    for new in [min(count, 2), *[count] * ROUNDS]:
        start = timing.clock(DEVICE)
        requests = timing.start_batch(engine, prompts, new)
        first = timing.clock(DEVICE)
        timing.finish_batch(engine, requests)
        seconds.append(timing.clock(DEVICE) - first if new > 1 else first - start)
    return seconds[1:], torch.tensor([request.tokens for request in requests], device=DEVICE)


def _peer(job, config):
    model = blocks.first_block(config, DEVICE)
    peers.CONVERT[job.contender](model)
    model.eval()
    _release()
    capture, tune = graphs.can_capture(DEVICE), has_experts(model) or job.contender in peers.TUNED
    ways = list(dict.fromkeys([(job.compile, capture), (False, capture), (False, False)]))
    failures = {case: [] for case in job.cases}

    def run(case):
        """By the best way that has not failed."""
        before = _compilations()
        while True:
            compile, capture = ways[len(failures[case])]
            path = "+".join(["compiled"] * compile + ["captured"] * capture) or "plain"
            try:
                seconds, tokens = _time_replay(model, *CASES[case], compile=compile, capture=capture, tune=tune)
                break
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError) or len(failures[case]) == len(ways) - 1:
                    raise
                traceback.print_exc()
                failures[case].append(f"the {path} step failed ({repr(error)[:300]})")
        choose_experts(model, "grouped_mm")
        reason = "; ".join(failures[case]) or f"compiling is {'asked' if compile else 'not asked'} for"
        return _row(model, case, seconds, tokens, path, reason, before)

    extra = {}
    if job.rehearses:
        start = time.perf_counter()
        blocks.deepen(model, min(2, config.num_hidden_layers))  # the second reads what a block wrote, as all others do
        for case in job.cases:
            run(case)
            _release()
        extra = {"start_up_seconds": time.perf_counter() - start}
        yield READY
    blocks.deepen(model, config.num_hidden_layers)
    blocks.separate(model)
    for case in job.cases:
        yield run(case) | extra
        extra = {}


def _time_replay(model, batch, length, count, **way):
    replay, seconds = Replay(model, timing.random_prompts(model, batch, length).to(DEVICE), count, **way), []
    for steps in [1, *[max(1, count - 1)] * ROUNDS]:
        replay.rewind()
        start = timing.clock(DEVICE)
        for _ in range(steps):
            replay.step()
        seconds.append(timing.clock(DEVICE) - start)
    return seconds[1:], replay.tokens


def _row(model, case, seconds, tokens, path, reason, compilations):
    """`agreement` is the share of the new tokens that one uncached forward pass would also choose."""
    (batch, length, count), bandwidth = CASES[case], timing.memory_bandwidth(DEVICE)
    speed = batch * (count - 1 if count > 1 else length) / statistics.median(seconds)
    logits = model(tokens[:, :-1], logits_to_keep=count, use_cache=False).logits
    if not logits.amax(-1).isfinite().all():
        raise RuntimeError("the model gave NaN or infinite logits")
    read = (timing.bytes_per_step(model, batch) + humming.bytes_per_step(model, batch)) * speed / batch
    return {
        "case": case,
        "tokens_per_second": speed,
        "agreement": (logits.argmax(-1) == tokens[:, length:]).float().mean().item(),
        "bandwidth_share": read / bandwidth if bandwidth and count > 1 else None,
        "path": path,
        "reason": reason,
        "compiled_in_turn": _compilations() > compilations,
    }


def _compilations():
    return counters["stats"]["unique_graphs"]


def _release():
    gc.collect()
    torch.cuda.empty_cache()
