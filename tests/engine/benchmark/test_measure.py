import json

import pytest
import torch

from aoquant.engine.module import static
from benchmarks import decode
from benchmarks.decoding import blocks, measure, peers, plan, replay, turns
from tests.engine.benchmark import fake_humming
from tests.tiny_models import tiny, tokens

CPU = torch.device("cpu")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Gives the folder of a family's tiny config, and shortens the cases."""
    for case, (batch, _, count) in plan.CASES.items():
        monkeypatch.setitem(plan.CASES, case, (min(batch, 2), 12, min(count, 5)))
    monkeypatch.setattr(measure, "DEVICE", CPU)
    torch.compiler.reset()

    def make(family):
        tiny(family, num_hidden_layers=3).config.save_pretrained(tmp_path / family)
        return str(tmp_path / family)

    return make


def rows(model, contender, cases):
    found = turns.in_order(measure.measure, plan.jobs([model], [contender], cases))
    return [row for _, row in found if "device" not in row]


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_a_replay_gives_the_models_own_tokens_again_after_rewinding(family, batch):
    model, ids = tiny(family, initializer_range=0.2), tokens(batch)
    expected = model.generate(ids, max_new_tokens=6, do_sample=False, eos_token_id=None)
    loop = replay.Replay(model, ids, 6, compile=False, capture=False, tune=False)
    for _ in range(2):
        loop.rewind()
        for _ in range(5):
            loop.step()
        assert loop.tokens.equal(expected)


@pytest.mark.parametrize("contender", ["bf16", "torchao-fp8wo"])
def test_blocks_share_memory_only_until_they_are_separated(contender):
    config = tiny("qwen2_moe").config
    model = blocks.first_block(config, CPU)
    peers.CONVERT[contender](model)
    blocks.deepen(model, 3)
    first, _, last = (layer.mlp.experts.down_proj for layer in model.model.layers)
    assert first.data_ptr() == last.data_ptr() and model.lm_head.weight.equal(model.model.embed_tokens.weight)
    blocks.separate(model)
    assert len(set(found := blocks.addresses(model))) == len(found) and not first.equal(last)


def test_blocks_that_differ_are_refused(tmp_path):
    tiny("qwen2_moe", mlp_only_layers=[0]).config.save_pretrained(tmp_path)
    [row] = rows(str(tmp_path), "bf16", ["decode"])
    assert "blocks differ" in row["error"]


@pytest.mark.parametrize(
    ("family", "contender", "cases"),
    [
        ("llama", "bf16", ["decode, batch 16", "prefill 128"]),
        ("qwen2_moe", "torchao-fp8wo", ["decode"]),
        ("qwen2_moe", "humming-int4-experts", ["decode", "decode, batch 16"]),
    ],
)
def test_a_peer_compiles_only_before_its_turn(family, contender, cases, folder, traced, monkeypatch):
    fake_humming.install(monkeypatch)
    found = rows(folder(family), contender, cases)
    assert [(row["case"], row["path"], row["compiled_in_turn"]) for row in found] == [
        (case, "compiled", False) for case in cases
    ]
    assert traced and all(row["agreement"] > 0.7 for row in found)


def test_ours_is_captured_again_on_its_own_memory_without_compiling(folder, recordings, monkeypatch):
    compiled = []
    monkeypatch.setattr(static, "_compiled", lambda forward: compiled.append(forward) or forward)
    [row] = rows(folder("qwen2_moe"), "decoder-bf16", ["decode"])
    assert row["path"] == "compiled+captured" and len(compiled) == 1
    assert len(recordings) == 2 and recordings[0].replays == 1 and row["agreement"] > 0.7


@pytest.mark.parametrize("contender", plan.CHECKPOINTS)
def test_a_checkpoint_runs_in_float16_with_its_column_orders(folder, monkeypatch, contender):
    models, engine = [], measure.Engine
    monkeypatch.setattr(measure, "Engine", lambda model, *rest: models.append(model) or engine(model, *rest))
    [row] = rows(folder("llama"), contender, ["decode"])
    weight = models[0].model.layers[1].mlp.up_proj.weight.unpack()
    assert weight.scales.dtype == torch.float16 and (weight.order is None) == (contender == "awq")
    assert row["agreement"] > 0.7


def test_a_peer_that_does_not_compile_is_captured_as_it_is(folder, recordings, monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", refuse)
    found = rows(folder("llama"), "bf16", ["decode", "prefill 128"])
    assert [row["path"] for row in found] == ["captured"] * 2 and all("no compiler" in row["reason"] for row in found)
    assert all(row["agreement"] > 0.7 for row in found)


def test_ours_alone_run_in_this_process(folder, tmp_path, monkeypatch):
    monkeypatch.delattr(turns, "side_by_side")
    decode.main(["--models", folder("llama"), "--contenders", "int4wo-128", "--output", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["torch"] == torch.__version__ and [row["case"] for row in results["rows"]] == [*plan.CASES]
    assert ["start_up_seconds" in row for row in results["rows"]] == [True, False, False, False, False]
