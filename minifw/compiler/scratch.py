"""The memory behind arenas. No value stays there after a run, so programs take turns in one block.

A last, shorter batch or a validation step thus costs no second arena.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from minifw.core.backend import Backend

WORTH_KEEPING = 0.75  # the share of a block that some program must need


class Block(NamedTuple):
    nbytes: int = -1
    owner: Any = None
    pointer: int = 0


class Scratch:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._block, self._in_use = backend, Block(), threading.Lock()
        self._needs: list[int] = []  # of the living programs

    @contextlib.contextmanager
    def lent(self, nbytes: int) -> Iterator[int]:
        """An address for one run. A run that finds the block in use gets other memory."""
        if not self._in_use.acquire(blocking=False):
            _owner, pointer = self._backend.allocate(nbytes)
            yield pointer
            return
        try:
            if (block := self._block).nbytes < nbytes:
                block = self._block = Block()  # the old one goes first
                self._backend.release_unused()  # or small tensors would settle in it, and keep it
                block = self._block = Block(nbytes, *self._backend.allocate(nbytes))
            yield block.pointer
        finally:
            self._in_use.release()

    def serve(self, program: object, nbytes: int) -> None:
        self._needs.append(nbytes)
        weakref.finalize(program, self._dismiss, nbytes).atexit = False

    def _dismiss(self, nbytes: int) -> None:
        """A block that is only a little too large stays: moving costs every program its graphs."""
        self._needs.remove(nbytes)
        if max(self._needs, default=0) < WORTH_KEEPING * self._block.nbytes:
            self._block = Block()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scratches: dict[Backend, Scratch] = {}


_thread = _PerThread()


def scratch_for(program: object, backend: Backend, nbytes: int) -> Scratch:
    """This thread's, which shrinks again when the program that it grew for has gone."""
    scratch = _thread.scratches.setdefault(backend, Scratch(backend))
    scratch.serve(program, nbytes)
    return scratch
