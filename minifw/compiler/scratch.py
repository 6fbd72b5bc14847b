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


class Block(NamedTuple):
    nbytes: int = -1
    owner: Any = None
    pointer: int = 0


class Scratch:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._block, self._in_use = backend, Block(), threading.Lock()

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
                block = self._block = Block(nbytes, *self._backend.allocate(nbytes))
            yield block.pointer
        finally:
            self._in_use.release()

    def give_up(self, nbytes: int) -> None:
        if self._block.nbytes == nbytes:
            self._block = Block()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scratches: dict[Backend, Scratch] = {}


_thread = _PerThread()


def scratch_for(program: object, backend: Backend, nbytes: int) -> Scratch:
    """This thread's, which shrinks again when the program that it grew for has gone."""
    scratch = _thread.scratches.setdefault(backend, Scratch(backend))
    weakref.finalize(program, scratch.give_up, nbytes).atexit = False
    return scratch
