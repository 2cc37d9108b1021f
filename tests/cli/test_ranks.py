import argparse
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from aoquant.cli import main, options, ranks
from tests.parallel import jobs
from tests.parallel.world import LOOPBACK, ROOT
from tests.pretrained import embedding_model, language_model

EXACT = ["--torchao-config", "int4wo-128", "--kernel", "reference", "--device", "cpu"]


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)


@pytest.fixture
def output(capfd):
    def output(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert status == 0, err
        return out

    return output


def stumble(folder, how, size):
    parser = argparse.ArgumentParser()
    options.add_model_arguments(parser)
    ranks.add_arguments(parser)
    ranks.run(jobs.stumble, parser.parse_args(["--model=x", "--device=cpu", f"--tp={size}"]), folder, how)


def running(folder):
    pids = [path.name for path in folder.iterdir()]
    assert len(pids) > 1
    stats = (f"/proc/{pid}/stat" for pid in pids)
    return [stat for stat in stats if os.path.exists(stat) and ") Z " not in open(stat).read()]


def test_ranks_sample_the_single_process_answer_and_print_it_once(output, tmp_path):
    language_model(tmp_path, "qwen2_moe", vocab_size=98, initializer_range=0.2)
    line = ["generate", "--model", tmp_path, *EXACT, "--prompt", "Hello", "--max-new-tokens", 12]
    line += ["--temperature", 1, "--seed", 3]
    assert len(expected := output(*line)) > 5
    assert output(*line, "--tp-size", 2, "--ep-size", 2) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("how", "size", "message"),
    [
        ("raise", 2, "^rank 1: no room for layer 7$"),
        pytest.param("kill", 3, "^rank 2 was ended by signal 9", marks=pytest.mark.slow),
    ],
)
def test_one_ranks_failure_ends_them_all(tmp_path, how, size, message):
    with pytest.raises(RuntimeError, match=message):
        stumble(tmp_path, how, size)
    assert not running(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ranks_end_when_the_command_is_killed(tmp_path):
    code = "import sys, pathlib, tests.cli.test_ranks as t; t.stumble(pathlib.Path(sys.argv[1]), 'orphan', 2)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT).returncode == -9
    deadline = time.monotonic() + 20
    while running(tmp_path):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_mistakes_are_refused_before_any_rank_starts(refusal, monkeypatch):
    line = ["generate", "--model", "x", "--prompt", "Hello"]
    assert "from 1 to 64" in refusal(*line, "--tp-size", 0)
    assert "must divide --tp-size" in refusal(*line, "--ep-size", 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in refusal(*line, "--tp-size", 2)


@pytest.mark.slow
def test_ranks_embed_as_one_process_does(output, tmp_path):
    (tmp_path / "texts.txt").write_text("one\ntwo words\n")
    line = ["embed", "--model", embedding_model(tmp_path / "model", "qwen3"), *EXACT, "--input", tmp_path / "texts.txt"]
    for size in (1, 2):
        output(*line, "--output", tmp_path / f"{size}.npy", "--tp-size", size)
    np.testing.assert_allclose(np.load(tmp_path / "2.npy"), np.load(tmp_path / "1.npy"), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_bench_reports_one_ranks_slice_once(output, tmp_path, load_format):
    line = ["bench", "--model", language_model(tmp_path, "mixtral"), "--load-format", load_format, "--json"]
    line += ["--device", "cpu", "--input", 5, "--output", 3, "--torchao-config", "none", "int8wo"]
    whole = json.loads(output(*line))
    split = json.loads(output(*line, "--tp-size", 2, "--result-filename", tmp_path / "rows"))
    assert list(map(json.loads, (tmp_path / "rows").read_text().splitlines())) == split
    for ours, theirs in zip(split, whole, strict=True):
        assert ours["tp_size"] == 2 and 0.5 < ours["weight_bytes"] / theirs["weight_bytes"] < 0.6


@pytest.mark.slow
@pytest.mark.real
def test_smollm2_on_three_ranks_gives_the_single_process_answer(output):
    line = ["generate", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", *EXACT, "--dtype", "float32"]
    line += ["--prompt", "Why is the sky blue?", "--max-new-tokens", 16, "--temperature", 0]
    assert output(*line, "--tp-size", 3) == output(*line)
