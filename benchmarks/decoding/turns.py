"""Jobs that get ready side by side, and then have the machine to themselves one at a time.

`work(job)` is a generator of dicts. It yields READY once it has imported what it needs, and if `job.rehearses`, again
once it has rehearsed. What follows the last READY is its turn. A failure becomes a dict with an "error".
"""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.connection import wait

READY = "ready"
_LONGEST_TURN = 0.25  # of the whole time, so that one job that hangs does not cost all later ones


def in_order(work, jobs):
    """Each job with each of its results, from this process."""
    for job in jobs:
        yield from ((job, found) for found in _guarded(work, job) if found != READY)


def side_by_side(work, jobs, seconds):
    """Each job with each of its results, from a process for each. Any that is left after `seconds` is stopped."""
    end, workers = time.monotonic() + seconds, [_Worker(work, job) for job in jobs]

    def turn(worker):
        return worker.turn(min(end, time.monotonic() + _LONGEST_TURN * seconds), workers)

    try:
        yield from _gather(workers, end)
        # These go first, while the others hold no memory.
        for worker in workers:
            if not worker.job.rehearses:
                yield from turn(worker)
        for worker in workers:
            worker.proceed()
        while any(worker.running for worker in workers) and (now := time.monotonic()) < end:
            # A slow job holds the ready ones up for only half of the time left, and goes on after their turns.
            yield from _gather(workers, min(end, now + max(1, (end - now) / 2)))
            for worker in workers:
                yield from turn(worker)
        for worker in workers:
            if worker.running:
                state = "waiting for its turn" if worker.ready else "still compiling"
                yield worker.job, {"error": f"stopped at the deadline, {state}"}
    finally:
        for worker in workers:
            worker.stop()


def _gather(workers, until):
    while busy := {worker.pipe: worker for worker in workers if worker.running and not worker.ready}:
        if not (spoken := wait(busy, max(0, until - time.monotonic()))):
            return
        for pipe in spoken:
            yield from busy[pipe].listen()


class _Worker:
    def __init__(self, work, job):
        context = multiprocessing.get_context("spawn")
        self.job, self.running, self.ready = job, True, False
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(work, job, theirs))
        self._process.start()
        theirs.close()

    def proceed(self):
        if self.running and self.ready:
            self.ready = False
            with contextlib.suppress(OSError):  # listening will show that it died
                self.pipe.send(None)

    def listen(self):
        try:
            found = self.pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode
            self.stop()
            if code != 0:
                yield self.job, {"error": f"its process ended with code {code}"}
            return
        if found == READY:
            self.ready = True
        else:
            yield self.job, found

    def turn(self, until, workers):
        """Run to the end, while all that are still at work are paused."""
        if not (self.running and self.ready and time.monotonic() < until):
            return
        busy = [worker for worker in workers if worker.running and not worker.ready]
        for worker in busy:
            worker.signal(signal.SIGSTOP)
        self.proceed()
        while self.running and self.pipe.poll(max(0, until - time.monotonic())):
            yield from self.listen()
        if self.running:
            self.stop()
            yield self.job, {"error": "stopped in its turn, which ran out of time"}
        for worker in busy:
            worker.signal(signal.SIGCONT)

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def stop(self):
        """Once this returns, its memory is free."""
        if self.running:
            self.running = False
            self.signal(signal.SIGKILL)
            self._process.kill()
            self._process.join()


def _serve(work, job, pipe):
    os.setpgid(0, 0)  # so that a signal reaches the compilers that it starts
    os.set_inheritable(pipe.fileno(), False)  # so that it closes with this process
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each job starts a process for every core
    for found in _guarded(work, job):
        pipe.send(found)
        if found == READY:
            pipe.recv()
    os._exit(0)  # the next job would wait for torch's orderly exit


def _guarded(work, job):
    try:
        yield from work(job)
    except Exception as error:  # one contender's failure should not cost the others' results
        traceback.print_exc()
        yield {"error": repr(error)[:300]}
