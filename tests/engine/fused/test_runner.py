"""The fused runner against the model's own forward pass, and the engine on top of it."""

import pytest
import torch

from aoquant.engine import graphs
from aoquant.engine.engine import Engine
from aoquant.engine.fused import inputs
from aoquant.engine.request import Request
from aoquant.kernels.cuda.moe.experts import SwigluExperts
from aoquant.kernels.cuda.runtime import launch
from tests.engine.batches import drain, padded
from tests.engine.fused.models import CONFIGS, build, errors
from tests.tiny_models import VOCABULARY

pytestmark = pytest.mark.filterwarnings("error:the .* step failed")


def test_the_check_fails_on_a_wrong_position(marlin_device):
    assert errors(build("llama", marlin_device), padded(device=marlin_device), 2, shift=1)[:, 1:].min() > 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "string", "rows", "length"),
    [
        ("qwen2_moe", "int4wo-128", 1, 300),
        ("qwen2_moe", "int8wo", 18, 3),
        ("llama", "fp8wo", 1, 1),
        ("llama", "fp8dq", 2, 5),
        ("qwen3", None, 2, 9),
        ("llama", {"q_proj": "int8wo", "gate_proj": "int4wo-32", "lm_head": "int8wo"}, 1, 9),
    ],
    ids=str,
)
def test_other_schemes_and_batches(marlin_device, family, string, rows, length):
    ids = torch.randint(3, VOCABULARY, (rows, length)).to(marlin_device)
    model = build(family, marlin_device, string)
    assert errors(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, 3, budget=512).max() < 0.01


@pytest.mark.parametrize(
    ("string", "rows", "inner", "cuts"),
    [
        ("int4wo-128", 1, 384, 3),
        pytest.param("int4wo-32", 2, 256, 2, marks=pytest.mark.slow),
        pytest.param("fp8wo", 2, 256, 2, marks=pytest.mark.slow),
        pytest.param("int4wo-128", 3, 256, 0, marks=pytest.mark.slow),
        pytest.param("int4wo-128", 1, 192, 0, marks=pytest.mark.slow),
        pytest.param("fp8dq", 1, 256, 0, marks=pytest.mark.slow),
        pytest.param({"shared_expert.up_proj": "int8wo", "*": "int4wo-128"}, 1, 256, 0, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_shared_expert_runs_among_the_chosen_ones_where_it_can(marlin_device, monkeypatch, string, rows, inner, cuts):
    sizes = {"num_experts": 16, "moe_intermediate_size": 128, "shared_expert_intermediate_size": inner}
    model, seen, call = build("qwen2_moe", marlin_device, string, **sizes), [], SwigluExperts.__call__
    monkeypatch.setattr(
        SwigluExperts, "__call__", lambda own, *rest: seen.append(own.down.problem.shared_slots) or call(own, *rest)
    )
    ids = torch.randint(3, VOCABULARY, (rows, 4)).to(marlin_device)
    assert errors(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, 3).max() < 0.01
    assert max(seen) == cuts


@pytest.mark.slow
def test_experts_of_an_odd_width_run_through_their_own_forward(marlin_device):
    model = build("mixtral", marlin_device, intermediate_size=40)
    assert errors(model, padded(device=marlin_device), 2).max() < 0.01


def answers(engine, prompts, count):
    return drain(engine, [Request(list(prompt), count, row=row) for row, prompt in enumerate(prompts)])


def random_prompts(*lengths):
    return [torch.randint(3, VOCABULARY, [length]).tolist() for length in lengths]


@torch.no_grad()
def assert_greedy(model, requests):
    """Near ties go either way, so each token is judged by the logits of one uncached forward pass."""
    for request in requests:
        ids = torch.tensor([request.tokens], device=model.device)
        logits = model(ids).logits[0, request.prompt_length - 1 : -1]
        assert request.finish_reason == "length"
        assert (logits.amax(1) - logits.gather(1, ids[0, request.prompt_length :, None])[:, 0]).max() < 0.03


def test_steps_that_run_ahead_share_prefixes_and_repeat(fused_device, monkeypatch):
    monkeypatch.setattr(inputs, "_WORDS", 110)  # so that the buffer must grow on the way
    model = build("llama", fused_device)
    engine = Engine(model, 64, max_num_seqs=2, max_batch_tokens=16, cached_tokens=64, repeatable=True)
    first, short = random_prompts(18, 2)
    prompts = [short, first, first[:16] + short]
    requests = answers(engine, prompts, 3)
    assert engine.runner.path == "fused" and [request.cached_tokens for request in requests] == [0, 0, 16]
    assert_greedy(model, requests)
    assert [each.tokens for each in answers(engine, prompts, 3)] == [each.tokens for each in requests]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mistral", "qwen2_moe"])
@pytest.mark.parametrize("num_pages", [None, 45])
def test_many_requests_of_many_lengths_need_no_new_kernel_or_graph(monkeypatch, family, num_pages):
    model = build(family, torch.device("cuda", 0))
    engine = Engine(model, 512, max_num_seqs=40, max_batch_tokens=600, num_pages=num_pages)
    answers(engine, [[5]], 1)
    monkeypatch.delattr(graphs, "capture")
    monkeypatch.delattr(launch, "machine_code")
    requests = answers(engine, random_prompts(*torch.randint(1, 400, [60]).tolist()), 40)
    assert engine.runner.path == "fused" and engine.scheduler.pool.used == 0
    monkeypatch.undo()
    assert_greedy(model, requests)


def test_a_patched_class_is_noticed_and_left_to_the_general_path(fused_device, monkeypatch):
    model = build("qwen2_moe", fused_device)
    block = type(model.model.layers[0].mlp)
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda self, x: -forward(self, x))
    engine = Engine(model, 64, compile=False, max_num_seqs=1, max_batch_tokens=16)
    with pytest.warns(UserWarning, match="the fused step failed .*differ from the model's own"), engine.running():
        assert engine.runner.path == "captured"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"family": "gemma"}, "no layers for gemma"),
        ({"family": "llama", "hidden_act": "gelu"}, "act_fn is a GELU"),
        ({"family": "llama", "head_dim": 36}, "a head_dim that 8 divides"),
        ({"family": "mixtral", "string": None}, "experts.gate_up_proj is not quantized"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reason_for_another_path_is_given(fused_device, arguments, reason):
    engine = Engine(build(device=fused_device, **arguments), 64, compile=False)
    assert engine.runner.path == "captured" and reason in engine.reason


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_takes_the_fused_runner_unless_compiling_is_asked_for(fused_device, family):
    model = build(family, fused_device)
    assert [Engine(model, 64, compile).runner.path for compile in (None, True)] == ["fused", "compiled+captured"]
