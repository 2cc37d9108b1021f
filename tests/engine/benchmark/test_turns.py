import multiprocessing
import sys
import time
from pathlib import Path

import pytest

from benchmarks.decoding import turns
from tests.engine.benchmark.works import Job, work

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses process groups and /proc")


def test_turns_follow_all_rehearsals_and_do_not_overlap(tmp_path):
    log = tmp_path / "log"
    list(turns.side_by_side(work, [Job("a", True, log), Job("b", True, log), Job("ours", False, log)], 600))
    events = log.read_text().splitlines()
    assert events[:2] == ["begin ours", "end ours"] and sorted(events[2:4]) == ["rehearse a", "rehearse b"]
    assert events[4:] == ["begin a", "end a", "begin b", "end b"]


def test_a_failure_costs_only_its_own_later_rows(tmp_path):
    jobs = [Job(name, True, tmp_path / "log") for name in ("raises", "dies", "works")]
    assert [(job.name, found) for job, found in turns.side_by_side(work, jobs, 600)] == [
        ("raises", {"row": 1}),
        ("raises", {"error": "ValueError('no')"}),
        ("dies", {"row": 1}),
        ("dies", {"error": "its process ended with code 3"}),
        ("works", {"row": 1}),
    ]


def test_the_deadline_stops_and_reports_what_is_left(tmp_path):
    [(_, found)] = turns.side_by_side(work, [Job("stuck", True, tmp_path / "log")], 0)
    assert "deadline" in found["error"] and not multiprocessing.active_children()


def test_a_job_that_is_still_at_work_is_paused_for_a_turn(tmp_path):
    log, until = tmp_path / "log", time.monotonic() + 600
    stuck, watcher = workers = [turns._Worker(work, Job(name, False, log)) for name in ("stuck", "watcher")]
    try:
        list(turns._gather(workers, until))
        stuck.proceed()
        list(stuck.listen())
        status = Path("/proc", log.read_text(), "status")
        assert [found for _, found in watcher.turn(until, workers)] == [{"row": 1}]
        assert "(stopped)" not in status.read_text()
    finally:
        for worker in workers:
            worker.stop()
