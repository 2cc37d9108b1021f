"""Real processes on gloo over the loopback interface. Each world is started once, to run many cases."""

import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
FAMILIES = ["llama", "qwen2", "phi3", "mixtral", "qwen2_moe"]
MORE_FAMILIES = ["qwen3_moe", "gpt_oss", "granitemoe", "deepseek_v3"]
_PATIENCE = 300
_IMPORTS = ["tests.parallel.cases", "aoquant.checkpoint.load.loader", "aoquant.engine.decoder"]
_IMPORTS += [f"transformers.models.{family}.modeling_{family}" for family in FAMILIES + MORE_FAMILIES]


class Worlds:
    def __init__(self, folder, method="forkserver"):
        """CUDA needs "spawn": some imports start it, and it does not survive a fork."""
        self.folder, self.worlds, self.starts = folder, {}, 0
        self.context = multiprocessing.get_context(method)
        multiprocessing.set_forkserver_preload(_IMPORTS)  # so that they are paid for once

    def run(self, size, case, *arguments):
        """Call `case(group, *arguments)` on each of `size` ranks, and return their results."""
        if size not in self.worlds:
            self.starts += 1
            self.worlds[size] = [self._start(size, rank) for rank in range(size)]
        for _, pipe in self.worlds[size]:
            pipe.send((case, arguments))
        pipes, results = [pipe for _, pipe in self.worlds[size]], {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, _PATIENCE)
            failure, result = ready[0].recv() if ready else (f"no rank answered in {_PATIENCE} s", None)
            if failure:
                self.close()  # the ranks are out of step
                raise AssertionError(failure)
            results[ready[0]] = result
        return [results[pipe] for pipe in pipes]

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
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=60), size, rank)
    while True:
        case, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                answer = None, case(dist.group.WORLD, *arguments)
        except BaseException:
            answer = traceback.format_exc(), None
        pipe.send(answer)
