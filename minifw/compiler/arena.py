"""Planning memory: values whose lives do not overlap share bytes of one arena."""

from __future__ import annotations

import bisect
from collections import deque
from typing import Any

from minifw.core.backend import Backend

GRANULE = 256  # bytes: the alignment that cuBLASLt and cuDNN ask of a workspace


def rounded(nbytes: int) -> int:
    return -(-max(nbytes, 1) // GRANULE) * GRANULE


class Arena:
    """Hands out offsets, best fit first, in the order that the step takes and frees them.

    Reusing bytes makes a launch wait for their last reader. So freed bytes rest until they are
    needed, the oldest are reused first, and the arena grows rather than reuse the last `slack`
    bytes. That leaves the step's side branches time to run.
    """

    def __init__(self, slack: int = 0) -> None:
        self._slack = slack
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # start and end, in order
        self._resting: deque[tuple[int, int]] = deque()
        self._resting_bytes = 0

    def take(self, nbytes: int) -> int:
        wanted = rounded(nbytes)
        while not (fitting := [hole for hole in self._holes if hole[1] - hole[0] >= wanted]):
            if self._resting_bytes <= self._slack:
                break
            start, end = self._resting.popleft()
            self._resting_bytes -= end - start
            self._add_hole(start, end)
        if not fitting:
            grows_last_hole = self._holes and self._holes[-1][1] == self.size
            start = self._holes.pop()[0] if grows_last_hole else self.size
            self.size = start + wanted
            return start
        start, end = best = min(fitting, key=lambda hole: hole[1] - hole[0])
        index = self._holes.index(best)
        self._holes[index : index + 1] = [(start + wanted, end)] if start + wanted < end else []
        return start

    def free(self, start: int, nbytes: int) -> None:
        self._resting.append((start, start + rounded(nbytes)))
        self._resting_bytes += rounded(nbytes)

    def _add_hole(self, start: int, end: int) -> None:
        index = bisect.bisect(self._holes, (start, end))
        if index < len(self._holes) and self._holes[index][0] == end:
            end = self._holes.pop(index)[1]
        if index and self._holes[index - 1][1] == start:
            index -= 1
            start = self._holes.pop(index)[0]
        self._holes.insert(index, (start, end))


class Unshared(Arena):
    """Gives each value an allocation of its own, where an overrun shows. Offsets are addresses."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._owners: list[Any] = []

    def take(self, nbytes: int) -> int:
        owner, pointer = self._backend.allocate(nbytes)
        self._owners.append(owner)
        return pointer

    def free(self, start: int, nbytes: int) -> None:
        pass
