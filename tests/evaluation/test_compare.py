import copy
import json
import time
import weakref

import pytest
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig

from aoquant import apply_quant, compare, load, report
from tests.pretrained import embedding_model, language_model
from tests.spy import DEVICES
from tests.tiny_models import outputs, tiny, tokens

IDS = tokens(2, 24)
LINES = [f"{word} number {number}" for word in ("Line", "A longer text") for number in range(4)]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name, value in {"_SECONDS": 0, "_PROMPT": 8, "_ANSWER": 3, "_TEXT": 8}.items():
        monkeypatch.setattr(f"aoquant.evaluation.speed.{name}", value)


def state(model):
    """Everything about a model that a caller could notice."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return (
        [
            (name, id(t), t.data_ptr(), t._version, t.requires_grad, t.grad, t.double().sum().item())
            for name, t in tensors
        ],
        [
            (type(m), m.training, set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ],
        repr(vars(model.config)),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("device", DEVICES)
def test_each_row_is_that_of_the_model_quantized_on_its_own(device):
    model = tiny("llama", torch.float32 if device == "cpu" else torch.bfloat16).to(device)
    found = compare(model, ["none", "int8wo", "int4wo-128", "int8wo"], texts=iter(IDS.tolist()), compile=False)
    assert [row.config for row in found.rows] == [str(model.dtype).removeprefix("torch."), "int8wo", "int4wo-128"]
    theirs = outputs(model, IDS)[:, :-1].double().log_softmax(-1)
    for row, string in zip(found.rows, ["none", "int8wo", "int4wo-128"], strict=True):
        alone = apply_quant(copy.deepcopy(model), string)
        ours = torch.cat([outputs(alone, ids[None]) for ids in IDS])[:, :-1].double().log_softmax(-1)
        loss = -ours.gather(2, IDS[:, 1:, None].to(device)).mean()
        assert row.quality.perplexity == pytest.approx(loss.exp().item(), rel=1e-3)
        kl = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
        assert row.quality.kl == pytest.approx(kl, rel=0.01, abs=1e-7 if device == "cpu" else 1e-5)
        assert row.bytes == report(alone).bytes_after
    assert found.rows[1].kernels == ["cpu" if device == "cpu" else "marlin"]
    assert ("paged path" in str(found)) == (device == "cpu")
    assert "Speed: one prompt" in str(found)  # and not a line for each path
    assert json.loads(json.dumps(found.to_dict())) == found.to_dict()


@pytest.mark.filterwarnings("ignore:.*calibration tokens")
def test_a_list_of_methods_gives_each_config_a_row_for_each():
    def clipped(matrix):
        grid = matrix.grid(matrix.weight / 2)
        return grid.round(matrix.weight), grid

    model = tiny("llama", num_hidden_layers=1)
    before, done = state(model), apply_quant(copy.deepcopy(model), "int4wo-64", method=clipped, calibration=IDS)
    methods = ["rtn", clipped, "RTN"]
    found = compare(model, ["int4wo-64", ("done", done)], IDS, method=methods, calibration=IDS)
    assert [row.config for row in found.rows] == ["float32", "int4wo-64, rtn", "int4wo-64, clipped()", "done"]
    assert found.rows[1].quality.kl < found.rows[2].quality.kl == found.rows[3].quality.kl
    assert state(model) == before
    with pytest.raises(ValueError, match="list of methods is empty"):
        compare(model, "int4wo-64", IDS, method=[])


@pytest.mark.parametrize("share", [1, 0.5])
def test_speeds_are_tokens_over_seconds_and_a_busy_cpu_is_noted(share, monkeypatch):
    passes, model = [], tiny("llama")
    model.register_forward_hook(lambda *_: passes.append(None))
    monkeypatch.setattr(time, "perf_counter", lambda: len(passes) / 4)
    monkeypatch.setattr(time, "process_time", lambda: share * len(passes) / 4)
    found = compare(model, "int8wo", IDS)
    assert ("Other work was using the CPU" in str(found)) == (share < 1)
    row = found.rows[1]
    assert (row.input_tokens_per_second, row.output_tokens_per_second) == (8 * 4, 4)


@pytest.mark.filterwarnings("ignore:.*calibration tokens")
@pytest.mark.parametrize(
    ("family", "configs", "options"),
    [
        ("gemma", ["int8wo"], {"include": iter(["lm_head", "embed_tokens"])}),
        ("mixtral", ["int4wo-128"], {"method": "awq", "calibration": iter(IDS.tolist())}),
        ("llama", [Int8WeightOnlyConfig(), {"mlp": "fp8wo"}, "auto-7bit"], {"calibration": IDS}),
    ],
)
def test_the_model_is_left_as_it_was(family, configs, options):
    model = tiny(family).train()
    before = state(model)
    reference, *rows = compare(model, configs, IDS, **options).rows
    assert state(model) == before
    assert len(rows) == len(configs) and all(row.bytes < reference.bytes and row.quality.kl > 0 for row in rows)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_and_so_it_is_after_a_failure(failure):
    def fail(module, *_):
        if report(module).coverage:
            raise failure

    model = tiny("llama")
    model.register_forward_hook(fail)
    before = state(model)
    with pytest.raises(failure):
        compare(model, ["int8wo"], IDS)
    assert state(model) == before


def test_float_weights_are_shared_and_one_quantized_model_lives_at_a_time():
    model, seen, most = tiny("llama"), weakref.WeakSet(), []

    def look(twin, *_):
        assert twin.lm_head.weight is model.lm_head.weight
        seen.add(twin.model.layers[0].mlp.up_proj)
        most.append(sum(bool(report(layer).coverage) for layer in seen))

    model.register_forward_hook(look)
    compare(model, ["int8wo", "int4wo-128", "fp8wo"], IDS)
    assert max(most) == 1


def test_by_name_with_a_file_and_a_model_that_is_quantized_already(tmp_path):
    folder = language_model(tmp_path / "model")
    (tmp_path / "text.txt").write_text("\r\n".join(LINES), "utf-8-sig")
    ready = load(folder, torchao_config="int8wo", device_map="cpu")
    options = {"window": 16, "limit": 2, "device_map": "cpu"}
    found = compare(folder, ["int8wo", ready, ("float32", ready)], tmp_path / "text.txt", **options)
    assert [row.config for row in found.rows] == ["float32 (2)", "int8wo", "int8wo (2)", "float32"]
    assert found.rows[1].quality == found.rows[3].quality and found.rows[1].quality.tokens == 30


def test_an_embedding_model(tmp_path):
    found = compare(str(embedding_model(tmp_path)), ["int8wo", "int4wo-32"], LINES, device_map="cpu")
    frame = found.to_pandas()
    assert 1 == frame["cosine"]["float32"] > frame["cosine"]["int8wo"] > frame["cosine"]["int4wo-32"]
    assert "output" not in str(found) and "perplexity" not in frame
    assert found.plot().axes[0].containers[1].lines[0].get_ydata() == [1 - frame["cosine"]["int4wo-32"]]


def test_a_plain_module():
    model = nn.Sequential(nn.Embedding(160, 32), nn.Linear(32, 32), nn.Linear(32, 160))
    found = compare(model, "int8wo", IDS)
    assert found.rows[1].output_tokens_per_second is None and "does not take a Sequential" in str(found)


@pytest.mark.parametrize(
    ("configs", "texts", "options", "message"),
    [
        (["int8wo", "int4wo-100"], LINES, {}, "Did you mean"),
        (["int8wo"], LINES, {"compile": "no"}, "True, False or None"),
        (["none"], LINES, {}, "nothing to compare"),
        (["int8wo"], "wiki.txt", {}, "no text file 'wiki.txt'"),
        (["int8wo"], None, {}, "strings, token ids or a file's path"),
        (["int8wo"], LINES, {"calibration": LINES}, "Name a method"),
        (["int8wo"], LINES, {"torchao_config": "int8wo"}, "does not take torchao_config"),
    ],
)
def test_a_mistake_is_found_before_a_model_is_loaded(configs, texts, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        compare(tmp_path, configs, texts, **options)


def test_models_that_cannot_be_compared():
    wrapped = tiny("llama")
    wrapped.forward = lambda *args, inner=wrapped.forward, **kwargs: inner(*args, **kwargs)
    for model, options, message in [
        (apply_quant(tiny("llama"), "int8wo"), {}, "quantized already"),
        (wrapped, {}, "would still run the original weights"),
        (tiny("llama").to("meta"), {}, "meta device"),
        (tiny("t5"), {}, "an encoder and a decoder"),
        (tiny("llama"), {"dtype": "bf16"}, "need the model's name"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            compare(model, ["int8wo"], IDS, **options)
