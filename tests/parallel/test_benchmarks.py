import json
import subprocess
import sys

import pytest

from benchmarks import parallel
from tests.parallel.world import ROOT


def test_the_projection_extends_the_line_and_adds_two_sums_a_block():
    runs = [{"blocks": 6, "seconds": 7e-3, "bytes": 160}, {"blocks": 2, "seconds": 3e-3, "bytes": 120}]
    expected = {"weight_bytes": 900, "slice_seconds": 81e-3, "tokens_per_second": 1 / 97e-3}
    assert parallel.project(runs, 80, 1e-4) == pytest.approx(expected)


def test_a_slice_is_timed_alone(tmp_path):
    line = ["--tiny", "--device", "cpu", "--tokens", "1", "--tp-size", "8", "--blocks", "1", "2"]
    parallel.main([*line, "--output", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())
    [row] = results["rows"]
    assert "extrapolated to 80" in results["method"] and [run["blocks"] for run in row["runs"]] == [2, 1]
    assert row["runs"][0]["bytes"] > row["runs"][1]["bytes"] and row["runs"][0]["kernels"] == ["cpu"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_a_rank_reads_and_peaks_near_its_share(tmp_path):
    line = [sys.executable, "-m", "benchmarks.parallel_loading", "--tp-size", "4", "--output", tmp_path / "out.json"]
    subprocess.run(line, cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    for whole, part in zip(rows[::2], rows[1::2], strict=True):
        assert part["peak"] <= part["limit"] and part["read"] < 0.4 * whole["read"]
