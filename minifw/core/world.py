"""The processes of an MPI job, and the order in which they talk.

One thread makes the calls, in the order that they were started, so Python and the kernels go on
meanwhile. Before each call the ranks compare what they are about to do. MPI itself would hang, or
mix up their data, if they differed.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import math
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np

from minifw.core.state import process

# How each launcher tells a process the size of its job. An inner launcher comes before an outer.
SIZE_VARIABLES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"
CALL_BYTES = 256
LEAVING = "exiting"
LONGEST_NAP = 1e-3  # seconds between two looks for the other ranks
TIME_TO_FORWARD_OUTPUT = 0.5  # seconds: on an abort, a launcher drops what it has not read yet


def launched_size() -> int:
    """How many processes the launcher says that it started, without loading MPI."""
    return int(next(filter(None, map(os.environ.get, SIZE_VARIABLES)), 1))


def _flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    time.sleep(TIME_TO_FORWARD_OUTPUT)


class World:
    def __init__(self, mpi: Any) -> None:
        self.mpi, self.comm = mpi, mpi.COMM_WORLD.Dup()  # apart from the user's own messages
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        self.machine = self.comm.Split_type(mpi.COMM_TYPE_SHARED)
        self.timeout = math.inf  # seconds to wait for the others
        self._caller = ThreadPoolExecutor(1, "minifw-mpi")
        self._started: deque[tuple[Future[Any], Callable[[Any], object]]] = deque()
        self._unanswered: Any = None  # a request that timed out, with the memory that it uses
        self._process_id = os.getpid()

    def start(self, call: str, exchange: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """Run `exchange` once all ranks have started `call`. `finish` passes on its result."""

        def together() -> Any:
            self.agree_on(call)
            return exchange()

        self._started.append((self._caller.submit(together), then))

    def finish(self) -> None:
        """Wait for all that was started."""
        try:
            while self._started:
                outcome, then = self._started[0]
                then(outcome.result())
                self._started.popleft()
        except Exception:
            for outcome, _ in self._started:  # they use memory that the caller is about to drop
                outcome.exception()
            self._started.clear()
            raise

    def run(self, call: str, exchange: Callable[[], Any]) -> Any:
        results: list[Any] = []
        self.start(call, exchange, results.append)
        self.finish()
        return results[0]

    def gather(self, call: str, value: Any) -> list[Any]:
        """Every rank's `value`, which is pickled."""
        return list(self.run(call, functools.partial(self.comm.allgather, value)))

    def _meet(self, call: str) -> list[str]:
        """Every rank's call. It naps, where MPI would spin on a core that others need."""
        if self._unanswered is None:
            own = np.array([call], f"S{CALL_BYTES}")
            calls = np.empty(self.size, own.dtype)
            request = self.comm.Iallgather(own.view(np.uint8), calls.view(np.uint8))
            start = time.monotonic()
            while (waited := time.monotonic() - start) < self.timeout:
                if request.Test():
                    return [each.decode() for each in calls]
                time.sleep(min(waited / 16, LONGEST_NAP))
            self._unanswered = request, own, calls
        raise RuntimeError(f"{call}: the other ranks did not come within the group's timeout.")

    def agree_on(self, call: str) -> None:
        """Only for the thread that runs the exchanges."""
        calls = self._meet(call)
        for rank, other in enumerate(calls):
            if other != calls[0]:
                raise RuntimeError(
                    f"the ranks are out of step: rank 0 is at [{calls[0]}], and rank {rank} is at "
                    f"[{other}]. All must make the same collective calls, in the same order."
                )

    def abort(self, status: int) -> NoReturn:
        """End every process of the job."""
        _flush_output()
        self.mpi.COMM_WORLD.Abort(status)
        os._exit(status)  # MPI may return before the launcher has ended this process

    def end_together(self) -> None:
        """From now on, no rank is left waiting for one that has failed or exited."""
        show = sys.excepthook

        def show_and_abort(*error: Any) -> None:
            with contextlib.redirect_stderr(io.StringIO()) as report:
                show(*error)
            # In one piece, since the launcher mixes the ranks' output.
            sys.stderr.write(f"minifw: rank {self.rank} failed:\n{report.getvalue()}")
            if os.getpid() == self._process_id:
                self.abort(1)

        sys.excepthook = show_and_abort
        atexit.register(self._leave)
        if isinstance(sys.stdout, io.TextIOWrapper):  # whole lines, and none is lost on an abort
            sys.stdout.reconfigure(line_buffering=True, write_through=False)

    def _leave(self) -> None:
        """Answer each call that another rank still makes, so that it raises there."""
        if os.getpid() != self._process_id or self.mpi.Is_finalized():
            return
        has_raised = hasattr(sys, "last_value")  # the script may have replaced `excepthook`
        if has_raised or self._unanswered is not None:
            self.abort(1)
        self.timeout = math.inf  # another rank may well work on alone
        while set(self._meet(LEAVING)) != {LEAVING}:
            pass


@functools.cache
def join() -> World:
    """This process's job. Without a launcher, it is alone in it."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            'several processes need mpi4py and an MPI library: pip install ".[mpi]" mpich, '
            f"or load the cluster's MPI in the place of mpich. The cause: {error}"
        ) from None
    if MPI.COMM_WORLD.size == 1 and launched_size() > 1:
        raise RuntimeError(
            f"the launcher started {launched_size()} processes, but MPI does not connect them, "
            "so each would train alone. Use `minifw launch` in the place of torchrun, the mpiexec "
            "of the MPI library that mpi4py loads, or srun with --mpi=pmi2 or --mpi=pmix."
        )
    world = World(MPI)
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    process.core_sharers = sum(bool(cores & other) for other in world.machine.allgather(cores))
    if world.size > 1:
        world.end_together()
    return world


def end_job_on_early_errors() -> None:
    """Until a rank has joined, MPICH's launcher ends the job only if the rank dies of a signal."""
    show, process_id = sys.excepthook, os.getpid()

    def show_and_die(*error: Any) -> None:
        show(*error)
        if os.getpid() == process_id and not join.cache_info().currsize:
            _flush_output()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    if int(os.environ.get("PMI_SIZE", 1)) > 1:
        sys.excepthook = show_and_die
