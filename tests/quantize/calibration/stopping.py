"""Run as a script: `aoquant quantize` in one real process for each way of being stopped, to a folder of that name.

They are forked from one process, which imports torch only once. It prints their exit codes.
"""

import json
import os
import resource
import signal
import sys

import aoquant.checkpoint.convert  # noqa: F401
from aoquant.cli import main
from aoquant.quantize.calibration.journal import Journal

STOPS = {
    "interrupted": lambda: os.kill(os.getpid(), signal.SIGINT),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "full": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
}


def run(stop, arguments):
    write = Journal.write

    def stop_and_write(self, key, name, value):
        if name == "states2":
            stop()
        write(self, key, name, value)

    Journal.write = stop_and_write
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return main(arguments)


if __name__ == "__main__":
    codes = {}
    for name, stop in STOPS.items():
        if not (child := os.fork()):
            os._exit(run(stop, [*sys.argv[2:], "--output", os.path.join(sys.argv[1], name)]))
        codes[name] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(json.dumps(codes))
