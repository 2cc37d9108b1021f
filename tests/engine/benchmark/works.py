"""Jobs for `turns`, in a module that a new process can import without torch."""

import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.decoding.turns import READY


class Job(NamedTuple):
    name: str
    rehearses: bool
    log: Path


def work(job):
    def note(event):
        with job.log.open("a") as log:
            print(event, job.name, file=log)

    yield READY
    if job.name == "stuck":
        job.log.write_text(str(os.getpid()))
        yield {"begun": True}
        signal.pause()
    if job.rehearses:
        note("rehearse")
        yield READY
    if job.name == "watcher":
        while "(stopped)" not in Path("/proc", job.log.read_text(), "status").read_text():
            time.sleep(0.01)
    note("begin")
    yield {"row": 1}
    if job.name == "raises":
        raise ValueError("no")
    if job.name == "dies":
        os._exit(3)
    note("end")
