"""The head with an int8 copy, against the float head in float64."""

import gc

import pytest
import torch
from torch import nn

import aoquant
from aoquant.engine import graphs
from aoquant.engine.engine import Engine
from aoquant.engine.fused import screened_head
from aoquant.engine.fused.screened_head import SWITCH, Int8Copy, ScreenedHead
from aoquant.engine.request import Request, Sampling
from aoquant.engine.spec import ModelSpec
from aoquant.kernels.cuda.head.screen import checksums
from aoquant.kernels.cuda.norm.rms_norm import Norm
from tests.engine.batches import drain
from tests.engine.fused.models import build

VOCABULARY, HIDDEN = 4100, 128


@pytest.fixture(autouse=True)
def small_heads_too(monkeypatch):
    monkeypatch.setattr(screened_head, "_LEAST_BYTES", 0)


@pytest.fixture
def screenings(monkeypatch):
    calls, call = [], Int8Copy.__call__
    monkeypatch.setattr(Int8Copy, "__call__", lambda copy, x: calls.append(len(x)) or call(copy, x))
    return calls


def head_of(weight, **options):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    head = ScreenedHead(ModelSpec(None, [], Norm(weight[0], 0.0), layer, False, **options))
    head.prepare()
    head._first_token = False
    return head


def requests(count, **settings):
    return [Request([1], 1, Sampling(**settings))] * count


def grid(*shape, device, dtype=torch.bfloat16):
    """Values whose products add up exactly in float32, in any order, and which int8 does not hold."""
    return (torch.randn(shape) * 100).round().to(device, dtype) / 1024


def exact(x, weight):
    return torch.cat([x.double() @ rows.double().T for rows in weight.split(8192)], 1).to(x.dtype)


def assert_same_top(found, wanted, top_k):
    least = wanted.topk(top_k).values[:, -1:]
    assert (found >= least).equal(wanted >= least) and found[wanted >= least].equal(wanted[wanted >= least])


@pytest.mark.parametrize(("dtype", "top_k"), [(torch.bfloat16, 1), (torch.float16, 20)], ids=str)
def test_the_top_k_are_the_float_heads_and_few_tokens_are_rescored(marlin_device, dtype, top_k):
    weight, x = (grid(rows, HIDDEN, device=marlin_device, dtype=dtype) for rows in (VOCABULARY, 2))
    head = head_of(weight)
    found = head(x, requests(2, temperature=1.0, top_k=top_k))
    assert_same_top(found, exact(x, weight), top_k)
    assert not found.equal(exact(x, weight)) and 2 * top_k <= int(head._rescored) < 2 * (10 + 4 * top_k)


def test_near_ties_whose_rounding_errors_all_point_the_wrong_way(marlin_device):
    """Each weight of the best row is rounded down by nearly half a step, and most of its rivals' are rounded up."""
    weight, x = grid(VOCABULARY, HIDDEN, device=marlin_device, dtype=torch.float16) / 64, torch.ones(1, HIDDEN)
    best, rivals = 3000, [5, 77, 4099]
    weight[best], weight[rivals] = 0.49 / 64, 0.51 / 64
    weight[rivals, 110:] = 0
    weight[[best, *rivals], 0] = 127 / 64
    head, x = head_of(weight), x.to(weight)
    x[0, 0] = 0
    assert head._copy(x).argmax() != best == exact(x, weight).argmax() == head(x, requests(1)).argmax()
    head._copy.radii *= 0.4
    assert head(x, requests(1)).argmax() != best


def test_ties_that_a_soft_cap_makes_are_kept(marlin_device):
    weight, x = grid(VOCABULARY, HIDDEN, device=marlin_device), 128 * grid(1, HIDDEN, device=marlin_device)
    found = head_of(weight, logit_scale=0.5, logit_cap=2.0)(x, requests(1))
    wanted = (exact(x, weight) * 0.5 / 2).tanh() * 2
    assert (wanted == wanted.max()).sum() > 1
    assert_same_top(found, wanted, 1)


def test_a_nan_is_not_screened_out(marlin_device):
    weight, x = (grid(rows, HIDDEN, device=marlin_device) for rows in (300, 1))
    x[0, 3] = torch.nan
    assert head_of(weight)(x, requests(1)).isnan().all()


def test_requests_that_may_look_past_a_top_k_get_the_float_head(marlin_device, screenings):
    weight, x = (grid(rows, HIDDEN, device=marlin_device) for rows in (300, 2))
    head = head_of(weight)
    others = [None, Sampling(1.0, top_p=0.9), Sampling(1.0, top_k=200), Sampling(repetition_penalty=1.1)]
    others += [Sampling(frequency_penalty=1), Sampling(presence_penalty=-1), Sampling(logit_bias=((5, 9.0),))]
    for other in *others, Sampling(grammar=object()), Sampling(logprobs=0):
        assert head(x, [*requests(1), Request([1], 1, other)]).equal(nn.functional.linear(x, weight))
    assert not screenings


def test_the_best_token_after_the_banned_end_tokens_is_exact(marlin_device):
    weight, x = (grid(rows, HIDDEN, device=marlin_device) for rows in (VOCABULARY, 1))
    weight[[7, 900]] = x
    found = head_of(weight)(x, [Request([1], 5, Sampling(), frozenset({7, 900}), min_new_tokens=3)])
    assert_same_top(found, exact(x, weight), 3)


def test_it_pauses_while_the_bounds_rule_out_too_little(marlin_device, screenings, monkeypatch):
    monkeypatch.setattr(screened_head, "_FIRST_COUNT", 2)
    monkeypatch.setattr(screened_head, "_COUNT_EVERY", 3)
    x = grid(1, HIDDEN, device=marlin_device)
    head, used = head_of(x.repeat(64, 1)), []
    for _ in range(5):
        assert (head(x, requests(1)) == exact(x, x)).all()
        used.append(len(screenings))
    assert used == [1, 1, 1, 1, 2]


def test_checksums_see_one_changed_bit_and_a_swap(marlin_device):
    weight = grid(9, 264, device=marlin_device)
    changed = weight.clone()
    changed[2, 263] *= -1
    changed[8] = weight[8].roll(8)
    assert (checksums(weight) != checksums(changed)).nonzero().flatten().tolist() == [2, 8]


def notes(model):
    return " ".join(aoquant.report(model).notes)


def test_the_engine_follows_the_head_and_the_switch_and_reports_both(fused_device, screenings, monkeypatch):
    model = build("llama", fused_device)
    engine = Engine(model, 16, max_num_seqs=1, max_batch_tokens=4)

    def answer():
        return drain(engine, [Request([5, 6, 7], 2, Sampling(1.0, top_k=5, top_p=0.9, seed=1))])[0].new_tokens

    first = answer()
    assert engine.runner.path == "fused" and screenings and "holds an int8 copy of the head, of" in notes(model)
    with torch.no_grad():
        states = model.model(torch.tensor([[5, 6, 7, first[0]]], device=fused_device)).last_hidden_state[0, -2:]
    model.lm_head.weight.data[40] = states[1] - states[0]  # the first token is the float head's in any case
    second = answer()
    assert second == [first[0], 40] != first
    monkeypatch.setenv(SWITCH, "0")
    screenings.clear()
    assert answer() == second and not screenings and f"{SWITCH} is 0" in notes(model)
    engine = None
    gc.collect()
    assert "head" not in notes(model)


@pytest.mark.gpu
def test_the_copy_is_left_out_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(graphs, "free_bytes", lambda device: VOCABULARY * HIDDEN)
    head = head_of(grid(VOCABULARY, HIDDEN, device="cuda"))
    assert head._copy is None and "memory is short" in notes(head._spec.head)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "top_k"), [(1, 1), (4, 50), (32, 128)])
def test_a_head_of_real_size(rows, top_k):
    weight, x = (
        torch.randn(n, 2816, device="cuda", dtype=torch.bfloat16).mul_(60).round_() / 1024 for n in (70_001, rows)
    )
    assert_same_top(head_of(weight)(x, requests(rows, temperature=1.0, top_k=top_k)), exact(x, weight), top_k)
