import pytest

from benchmarks.decoding import plan


def cases(jobs, model, contender):
    return [job.cases for job in jobs if (job.model, job.contender) == (model, contender)]


def test_peers_run_what_the_targets_compare_and_ours_the_rest():
    jobs = plan.jobs([plan.DENSE, plan.MOE])
    assert cases(jobs, plan.DENSE, "bf16") == [["decode", "decode, batch 16"], ["prefill 128", "prefill 2048"]]
    assert {job.contender for job in jobs if job.model == plan.DENSE} == {
        *plan.OURS,
        *("bf16", "torchao-int4", "humming-int4"),
    }
    assert all(cases(jobs, plan.MOE, peer)[0] == ["decode"] for peer in plan.PEERS)
    assert cases(jobs, plan.MOE, "fp8wo") == cases(jobs, plan.DENSE, "decoder-bf16") == [[*plan.CASES]]
    [compiled] = [job for job in jobs if job.contender in plan.OURS and job.rehearses]
    assert compiled[:3] == (plan.MOE, "decoder-bf16", ["decode", "prefill 128", "prefill 2048"])


def test_a_peer_or_case_that_is_named_runs_without_a_target():
    assert [job.cases for job in plan.jobs([plan.DENSE], ["humming-fp8"])] == [["decode"]]
    assert [job.cases for job in plan.jobs([plan.MOE], ["bf16"], ["decode at 8192"])] == [["decode at 8192"]]


def test_an_unknown_model_is_refused():
    with pytest.raises(ValueError, match="neither a folder"):
        plan.jobs(["no-such-shape"])


def test_a_verdict_takes_the_best_peer_of_its_width_and_names_the_missing():
    speeds = {"int4wo-128": 400, "bf16": 100, "torchao-int4": 200, "humming-fp8": 300}
    common = {"model": plan.DENSE, "case": "decode", "bandwidth_share": 0.5, "path": "captured"}
    rows = [common | {"contender": name, "tokens_per_second": speed} for name, speed in speeds.items()]
    [line] = plan.verdicts([*rows, {"model": plan.DENSE, "contender": "humming-int4", "error": "no"}])
    assert "2.00x torchao-int4, captured" in line and line.endswith("(target 55%); humming-int4 was not measured")
