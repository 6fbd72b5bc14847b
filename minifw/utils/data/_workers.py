"""Worker processes: each answers the requests on its own channel, in order."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import pickle
import random
import signal
import socket
import time
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np

from minifw.ops.random import manual_seed
from minifw.utils.data._channel import receive, send
from minifw.utils.data._fetching import Fetcher

SECONDS_TO_FINISH = 2.0  # that workers get when they are told to stop


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any


_own_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a worker: its `id`, `num_workers`, `seed` and copy of the `dataset`. Else None."""
    return _own_info


def _portable(error: Exception, worker: int) -> Exception:
    """The error with its traceback as a note, in a form that survives pickling."""
    note = f"It was raised in DataLoader worker {worker}:\n{traceback.format_exc()}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error


def _serve(
    channel: socket.socket, fetcher: Fetcher, info: WorkerInfo, set_up: Callable[[int], Any] | None
) -> None:
    global _own_info
    _own_info = info
    gc.freeze()  # the parent's garbage may own GPU resources, which a fork must not touch
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(divmod(info.seed, 2**32))
    parent: Any = multiprocessing.parent_process()
    while parent.sentinel not in wait([channel, parent.sentinel]):
        try:
            if (request := receive(channel)) is None:
                return
            if set_up is not None:
                set_up(info.id)
                set_up = None
            index, restarts = request
            if restarts:
                fetcher.restart()
            is_heard = send(channel, (fetcher.fetch(index), None))
        except Exception as error:
            is_heard = send(channel, (None, _portable(error, info.id)))
        if not is_heard:
            return


def _stop(owner: int, processes: list[Any], channels: list[socket.socket]) -> None:
    if os.getpid() != owner:  # a later fork has a copy of the pool
        return
    for channel in channels:
        with channel, contextlib.suppress(OSError):
            channel.shutdown(socket.SHUT_RDWR)  # closing is not enough: forks hold it open too
    deadline = time.monotonic() + SECONDS_TO_FINISH
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


class Pool:
    """Its workers end with `stop`, when it is dropped, or when this process ends."""

    def __init__(
        self,
        context: Any,
        count: int,
        fetcher: Fetcher,
        seed: int,
        set_up: Callable[[int], Any] | None,
    ) -> None:
        self._processes: list[Any] = []
        self._channels: list[socket.socket] = []
        self.stop = weakref.finalize(self, _stop, os.getpid(), self._processes, self._channels)
        for worker in range(count):
            ours, theirs = socket.socketpair()
            self._channels.append(ours)
            with theirs:
                info = WorkerInfo(worker, count, seed + worker, fetcher.dataset)
                arguments = theirs, fetcher, info, set_up
                process = context.Process(target=_serve, args=arguments, daemon=True)
                process.start()
            self._processes.append(process)

    def ask(self, worker: int, index: Any, restarts: bool = False) -> None:
        send(self._channels[worker], (index, restarts))  # `answer` reports a worker that has gone

    def answer(self, worker: int, timeout: float) -> tuple[Any, Exception | None]:
        """The batch for the worker's oldest request, or its error."""
        channel, process = self._channels[worker], self._processes[worker]
        ready = wait([channel, process.sentinel], timeout or None)
        if channel in ready and (reply := receive(channel)) is not None:
            return reply[0], reply[1]
        self.stop()
        if not ready:
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds.")
        killed = process.exitcode == -signal.SIGKILL
        raise RuntimeError(
            f"DataLoader worker {worker} exited unexpectedly, with code {process.exitcode}. "
            + ("It may have run out of memory." if killed else "Try num_workers=0 to see why.")
        )
