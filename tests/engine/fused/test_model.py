"""The fused model against the model's own forward pass, and the `Decoder` on top of it."""

import types

import pytest
import torch

from aoquant import Decoder
from aoquant.engine import graphs
from aoquant.engine.fused.model import FusedModel, why_not
from aoquant.engine.fused.prefill import Prefill
from aoquant.engine.prompts import Prompts
from aoquant.kernels.cuda.moe.experts import SwigluExperts
from tests.engine.batches import padded
from tests.engine.fused.models import CONFIGS, build, errors
from tests.tiny_models import VOCABULARY

pytestmark = pytest.mark.filterwarnings("error:the .* step failed")


@pytest.mark.parametrize("steps", [2, pytest.param(64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", CONFIGS)
def test_logits_match_at_each_step(marlin_device, family, steps):
    model = build(family, marlin_device)
    assert why_not(model) is None
    assert errors(model, padded(device=marlin_device), steps).max() < 0.01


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
    assert errors(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, 3).max() < 0.01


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


@pytest.fixture
def device(marlin_device, monkeypatch):
    """On the CPU, a graph's replay runs its Python again."""
    if marlin_device.type == "cpu":
        monkeypatch.setattr(graphs, "can_capture", lambda device: True)
        monkeypatch.setattr(graphs, "capture", lambda run, pick, *_: types.SimpleNamespace(replay=lambda: pick(run())))
    return marlin_device


def test_a_second_call_gives_what_a_fresh_decoder_gives(device):
    model, inputs = build("qwen2_moe", device), padded(device=device)
    before = model(**inputs).logits
    decoder = Decoder(model, 64)
    decoder.generate(inputs["input_ids"].flip(1) + 1, max_new_tokens=6, temperature=0.8)
    found = decoder.generate(**inputs, max_new_tokens=8)
    assert decoder.path == "fused"
    assert torch.equal(found, Decoder(model, 64).generate(**inputs, max_new_tokens=8))
    assert torch.equal(model(**inputs).logits, before)

    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
    logits = model(found, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, -9:-1]
    assert (logits.amax(2) - logits.gather(2, found[:, -8:, None])[..., 0]).max() < 0.03  # near ties go either way


@pytest.mark.parametrize("family", ["qwen2_moe", pytest.param("mistral", marks=pytest.mark.slow)])
@pytest.mark.parametrize("late", [0, pytest.param(2, marks=pytest.mark.slow)])
@torch.no_grad()
def test_short_prompts_of_nearby_lengths_share_a_graph(device, monkeypatch, family, late):
    model, captures, capture = build(family, device), [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *rest: captures.append(rest) or capture(*rest))
    fused, starts = FusedModel(model, 30), torch.tensor([0, late], device=device)
    fused.make_room(2)
    prefill = Prefill(fused, 30)
    for turn, length in enumerate([20, 17, 29]):
        ids = torch.randint(3, VOCABULARY, (2, length + 1)).to(device)
        mask = (torch.arange(length + 1, device=device) >= starts[:, None]).long()
        wanted = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, -2:].float()
        found = [prefill(Prompts(ids[:, :-1], starts)), fused(ids[:, [-1]], starts.new_tensor([length]), starts)]
        assert ((torch.stack(found, 1) - wanted).norm(dim=2) < 0.01 * wanted.norm(dim=2)).all()
        assert len(captures) == min(turn, 1)


def test_a_patched_class_is_noticed_and_left_to_the_general_path(device, monkeypatch):
    model = build("qwen2_moe", device)
    block = type(model.model.layers[0].mlp)
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda self, x: -forward(self, x))
    decoder = Decoder(model, 64, compile=False)
    with pytest.warns(UserWarning, match="the fused step failed .*differ from the model's own"):
        decoder.generate(**padded(device=device), max_new_tokens=2)
    assert decoder.path == "captured"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"family": "gemma"}, "not gemma"),
        ({"family": "llama", "hidden_act": "gelu"}, "act_fn is a GELU"),
        ({"family": "llama", "head_dim": 256}, "heads of at most 128"),
        ({"family": "mixtral", "string": None}, "experts.gate_up_proj is not quantized"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reason_for_another_path_is_given(device, arguments, reason):
    decoder = Decoder(build(device=device, **arguments), compile=False)
    assert decoder.path == "captured" and reason in decoder.reason


def test_asking_for_compilation_takes_the_general_path(device):
    assert Decoder(build("llama", device), compile=True).path == "compiled+captured"
