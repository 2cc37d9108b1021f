"""Estimates of what drafts cost, from a model's sizes. They are fitted to `benchmarks/speculation.py`."""

from __future__ import annotations

from typing import Any

from aoquant.engine import timing
from aoquant.engine.paths import PagedRunner
from aoquant.engine.spec import Moe
from aoquant.engine.speculation.policy import Costs
from aoquant.nn.tensor import QuantTensor

# In plain steps. A GPU's rows are nearly free, since a step waits for its weights, and a CPU's are not.
_GPU, _CPU, _CPU_FLOAT = Costs(row=0.02, round=0.04), Costs(row=0.16, round=0.1), Costs(row=0.08, round=0.7)
_EXPERTS_ROW = 0.1  # more, since each token brings experts of its own
_STATE_ROW = 0.025  # more, since each token's recurrent state is written
_LAYER_FLOOR = 0.5  # a drafter's layer takes at least this share of the time of the model's, however small it is
# In seconds
_WAIT = 160e-6  # that a GPU stands idle while the host reads one step's tokens and queues the next
_QUEUE = 340e-6  # that the host takes to queue a step
_LAYER = 12e-6  # of a layer's launches, beside its bytes
_USUAL_STEP = 2e-3


def of_model(model: Any, runner: PagedRunner) -> Costs:
    """With a drafter that costs nothing."""
    spec = runner.spec
    if runner.runs_ahead:
        costs = _GPU._replace(round=_GPU.round + _WAIT / _step_seconds(model, runner))
    else:
        costs = _CPU if isinstance(spec.layers[0].mixer.output.weight, QuantTensor) else _CPU_FLOAT
    has_experts = any(isinstance(layer.mlp, Moe) for layer in spec.layers)
    return costs._replace(row=costs.row + _EXPERTS_ROW * has_experts + _STATE_ROW * spec.is_recurrent)


def with_drafter(model: Any, runner: PagedRunner, drafter: Any, own: PagedRunner) -> Costs:
    """With a model as the drafter, which has its `own` runner."""
    costs, layers = of_model(model, runner), len(own.spec.layers) / len(runner.spec.layers)
    draft = max(_bytes(drafter, own, 0.25) / _bytes(model, runner), _LAYER_FLOOR * layers)
    if not runner.runs_ahead:
        return costs._replace(draft=draft)
    step = _step_seconds(model, runner)
    return costs._replace(round=costs.round + _WAIT / step, draft=max(draft, _QUEUE / step))  # drafts are read too


def _bytes(model: Any, runner: PagedRunner, of_head: float = 0.5) -> float:
    """The fused step reads a float head's int8 copy, or for drafts its int4 one."""
    head = runner.spec.head.weight
    has_copy = runner.path == "fused" and not isinstance(head, QuantTensor)
    return timing.bytes_per_step(model, 1) - (head.nbytes * (1 - of_head) if has_copy else 0)


def _step_seconds(model: Any, runner: PagedRunner) -> float:
    bandwidth = None if runner.spec.is_split else timing.memory_bandwidth(model.device)  # all ranks must agree
    return _bytes(model, runner) / bandwidth / 0.9 + _LAYER * len(runner.spec.layers) if bandwidth else _USUAL_STEP
