import json
import re

import pytest

import aoquant
from aoquant.models import shapes
from tests.pretrained import language_model

SPEED = r"latency: \d+\.\d{5} s, (median )?throughput: [ \d]{6,}\.\d\d token/s\n"
BLOCK = (
    rf"Prefill\. {SPEED}(Decode [0-4]\. Batch size: 1, {SPEED}){{5}}Decode\.  median {SPEED}"
    r"Total\. latency: [ \d]{2}\.\d{3} s, throughput: [ \d]{6,}\.\d\d token/s\n"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("moe"), "qwen2_moe")


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_sglangs_command_line_gives_its_lines(command, monkeypatch, device):
    small = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    small |= {"vocab_size": 256, "num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
    monkeypatch.setitem(shapes.SHAPES, "qwen1.5-moe", shapes.SHAPES["qwen1.5-moe"] | small)
    monkeypatch.setattr("aoquant.checkpoint.load.dummy.locate", lambda *_, **__: pytest.fail("the hub was asked"))
    line = "--model Qwen/Qwen1.5-MoE-A2.7B --batch-size 1 --input 16 --output 8 --torchao-config int4wo-128 --tp-size 1"
    status, out, err = command("bench", *line.split(), "--load-format", "dummy", "--device", device)
    assert status == 0 and "int4wo-128 (kernel" in err, err
    ours = rf"Memory\. weights: .*\nBandwidth\. .*\nPath\. {'paged' if device == 'cpu' else 'fused'} on .*\n"
    assert re.fullmatch(rf"max_total_num_tokens=24\nWarmup \.\.\.\n{BLOCK}Benchmark \.\.\.\n{BLOCK}{ours}", out)


def test_a_sweep_gives_a_table_and_data(command, folder, tmp_path):
    (file := tmp_path / "results.jsonl").write_text('{"earlier": 1}\n')
    flags = ["--torchao-config", "none", "int8wo", "--batch", 1, 2, "--input-len", 5, "--output-len", 1, 3, "--json"]
    flags += ["--result-filename", file, "--run-name", 'a "b"', "--memory-bandwidth", 50, "--device", "cpu"]
    status, out, err = command("bench", "--model-path", folder, *flags)
    rows = json.loads(out)
    assert status == 0 and list(map(json.loads, file.read_text().splitlines())) == [{"earlier": 1}, *rows]
    assert [(row["torchao_config"], row["batch_size"], row["output_len"]) for row in rows] == [
        (string, batch, count) for string in ("none", "int8wo") for batch in (1, 2) for count in (1, 3)
    ]
    first, last = rows[3], rows[7]
    assert last["weight_bytes"] == aoquant.report(aoquant.load(folder, torchao_config="int8wo")).bytes_after
    assert last["bandwidth_share"] == pytest.approx(last["bytes_per_step"] / last["median_decode_latency"] / 50e9)
    assert rows[0]["median_decode_latency"] is None and last["run_name"] == 'a "b"'
    speedup = f"{first['median_decode_latency'] / last['median_decode_latency']:.2f}x"
    assert re.match(rf"int8wo +2 +5 +3 .* {speedup} ", err.splitlines()[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", 500, "--output", 13], "513 tokens, and the model holds 512"),
        (["--batch-size", 0], "not a whole number of at least 1"),
        (["--torchao-config", "none", "int4w-128"], "Did you mean"),
        (["--correct"], "--correct is not supported: aoquant generate"),
        (["--tp-size", 2, "--ep-size", 3], "must divide --tp-size"),
        (["--load-format", "dummy", "-q", "awq"], "dummy reads none"),
        (["--load-format", "dummy", "--torchao-config", "auto-5bit"], "measuring real weights"),
        (["--result-filename", "/absent/results.jsonl"], "No such file"),
    ],
)
def test_mistakes_are_refused_before_loading(refusal, folder, arguments, message):
    assert message in refusal("bench", "--model", folder, *arguments)


def test_random_weights_for_a_quantized_checkpoint_are_refused(refusal, folder, tmp_path):
    aoquant.save(aoquant.load(folder, torchao_config="int8wo"), tmp_path)
    assert "is a quantized checkpoint" in refusal("bench", "--model", tmp_path, "--load-format", "dummy")
