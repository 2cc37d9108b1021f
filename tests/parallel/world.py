"""Real processes on gloo over the loopback interface. Each world is started once, to run many cases."""

import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from aoquant.families import SHARDED

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_IMPORTS = ["tests.parallel.cases", "aoquant.hf.load", "aoquant.decode.decoder"]
_IMPORTS += [f"transformers.models.{family}.modeling_{family}" for family in SHARDED]


class Worlds:
    def __init__(self, folder):
        self.folder, self.worlds, self.starts = folder, {}, 0
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(_IMPORTS)  # so that they are paid for once

    def run(self, size, case, *arguments):
        """Call `case(group, *arguments)` on each of `size` ranks, and return their results."""
        if size not in self.worlds:
            self.starts += 1
            self.worlds[size] = [self._start(size, rank) for rank in range(size)]
        for _, pipe in self.worlds[size]:
            pipe.send((case.__name__, arguments))
        answers = [pipe.recv() for _, pipe in self.worlds[size]]
        if failures := [failure for failure, _ in answers if failure]:
            self.close()  # the ranks may be out of step
            raise AssertionError("\n".join(dict.fromkeys(failures)))
        return [result for _, result in answers]

    def _start(self, size, rank):
        ours, theirs = self.context.Pipe()
        process = self.context.Process(target=serve, args=(self.folder / str(self.starts), size, rank, theirs))
        process.start()
        theirs.close()
        return process, ours

    def close(self):
        while self.worlds:
            for process, pipe in self.worlds.popitem()[1]:
                process.kill()
                process.join()
                pipe.close()


def serve(store, size, rank, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    cases = import_module("tests.parallel.cases")
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=60), size, rank)
    while True:
        name, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                answer = None, getattr(cases, name)(dist.group.WORLD, *arguments)
        except BaseException:
            answer = traceback.format_exc(), None
        pipe.send(answer)
