"""The rank launcher: a command as several local processes, which all end when one fails or the command does."""

from __future__ import annotations

import argparse
import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aoquant import cli
from aoquant.cli import options

Work = Callable[..., None]
_FAILED, _PIPE_CLOSED = 70, 71  # a rank's exit statuses, apart from those that Python gives a crash
_GRACE_SECONDS = 0.2  # seconds for a rank that was killed to be seen, after another has noticed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, size = parser.add_argument_group("parallelism").add_argument, options.number(int, 1, 64)
    add("--tp-size", "--tp", type=size, default=1, metavar="N", help="tensor parallelism across N processes")
    add("--ep-size", type=size, default=1, metavar="N", help="expert parallelism: N groups of whole experts")


def run(work: Work, args: argparse.Namespace, *inputs: Any) -> None:
    """Call `work(args, *inputs)` here, or on each rank. Read the inputs first, as a pipe can be read only once."""
    args.rank = 0
    if args.tp_size % args.ep_size:
        raise ValueError(f"--ep-size {args.ep_size} must divide --tp-size, which is {args.tp_size}.")
    if args.tp_size == 1:
        return work(args, *inputs)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("--tp-size starts its own ranks. Run the command once, without torchrun.")
    if (device := options.load_options(args)["device_map"]).startswith("cuda:"):
        raise ValueError(f"--tp-size needs a GPU for each rank, not only {device}. Choose with CUDA_VISIBLE_DEVICES.")
    with tempfile.TemporaryDirectory(prefix="aoquant-ranks-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((work, args, inputs)))
        _watch([_start(rank, args.tp_size, folder, stack) for rank in range(args.tp_size)], folder)


def _start(rank: int, world_size: int, folder: Path, stack: contextlib.ExitStack) -> subprocess.Popen[bytes]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = "lo0" if sys.platform == "darwin" else "lo"  # the ranks' sockets are for this machine alone
    env = {"OMP_NUM_THREADS": str(max(1, cores // world_size)), "GLOO_SOCKET_IFNAME": loopback}
    env |= {"NCCL_SOCKET_IFNAME": loopback, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
    log = stack.enter_context((folder / f"log{rank}").open("wb")) if rank else None
    # In a session of its own, a rank leaves Ctrl-C to this process.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(folder)],
        env=env,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        close_fds=False,  # an output may be a shell's pipe, such as /dev/fd/63
        start_new_session=True,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def _watch(processes: list[subprocess.Popen[bytes]], folder: Path) -> None:
    while not any(statuses := [process.poll() for process in processes]):
        if None not in statuses:
            return
        time.sleep(0.05)
    time.sleep(_GRACE_SECONDS)
    statuses = [process.poll() for process in processes]
    if _PIPE_CLOSED in statuses:
        raise BrokenPipeError
    for rank, status in enumerate(statuses):
        if status and status != _FAILED:  # it had no chance to say why, and the others' errors follow from it
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            last_line = (folder / f"log{rank}").read_text(errors="replace").strip().rpartition("\n")[2] if rank else ""
            raise RuntimeError(f"rank {rank} {how}. {last_line[-300:]}")
    raise RuntimeError((folder / "error").read_text("utf-8", "replace"))


def _run_rank(folder: Path) -> int:
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    rank = int(os.environ["RANK"])
    try:
        with cli.plain_warnings():
            from aoquant.parallel import process_group

            work, args, inputs = pickle.loads((folder / "job").read_bytes())
            args.rank = rank
            process_group.join(args.tp_size, options.load_options(args)["device_map"], (folder / "store").as_uri())
            work(args, *inputs)
            sys.stdout.flush()
            process_group.leave()
    except BrokenPipeError:
        return _PIPE_CLOSED
    except Exception as error:
        # The first to fail writes before its sockets close, so the errors that it causes come too late.
        with contextlib.suppress(FileExistsError), (folder / "error").open("x", encoding="utf-8") as file:
            file.write(f"rank {rank}: {traceback.format_exc() if cli.debugging() else cli.describe(error)}")
        return _FAILED
    return 0


def _end_with_parent(folder: Path) -> None:
    """Exit when the parent does. Only it holds the other end of stdin, so this works however it dies."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(_FAILED)


if __name__ == "__main__":
    if status := _run_rank(Path(sys.argv[1])):
        os._exit(status)  # an orderly exit could wait for the other ranks
