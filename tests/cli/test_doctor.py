import re
import subprocess
import sys

import pytest
import torch

from aoquant import kernels
from aoquant.kernels.reference import Reference


def test_versions_and_every_kernel_with_nothing_on_stderr():
    done = subprocess.run([sys.executable, "-m", "aoquant", "doctor"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(rf"^torch +{torch.__version__.partition('+')[0]}", done.stdout, re.M)
    assert re.search(r"^GPU +(none: \w|\d+ found)", done.stdout, re.M)
    assert re.search(r"^  reference +runs every string", done.stdout, re.M)
    for name, kernel in kernels.KERNELS.items():
        if kernel.device_types == ("cuda",):
            assert re.search(rf"^  {name} +cannot run: it runs on cuda", done.stdout, re.M)


def test_a_kernel_that_gives_wrong_numbers_fails(command, monkeypatch):
    linear = Reference.linear
    monkeypatch.setattr(Reference, "linear", lambda *arguments: linear(*arguments) * 1.05)
    status, out, err = command("doctor")
    assert status == 1 and "reference on cpu" in err
    assert re.search(r"reference +FAILED at int4wo-32: the result is off by [45]\.\d%", out)


@pytest.mark.gpu
def test_the_gpu_is_named_and_marlin_runs(command):
    status, out, _ = command("doctor")
    assert status == 0
    assert re.search(r"marlin +runs", out.partition(f"cuda:0: {torch.cuda.get_device_name(0)}")[2])
