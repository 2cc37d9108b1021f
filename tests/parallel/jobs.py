"""Work for `aoquant.cli.ranks`, whose processes import it by name."""

import os
import signal
import time

import torch
import torch.distributed as dist


def stumble(args, folder, how):
    """The last rank fails, while the first waits for it and any between are busy with something else."""
    (folder / str(os.getpid())).touch()
    dist.barrier()
    if args.rank == args.tp_size - 1:
        if how == "raise":
            raise ValueError("no room for layer 7")
        os.kill(os.getppid() if how == "orphan" else os.getpid(), signal.SIGKILL)
    if args.rank:
        time.sleep(60)
    dist.all_reduce(torch.zeros(1))
