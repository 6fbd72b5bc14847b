"""Replaying launches that call NCCL.

NCCL allows its calls in a graph only if all ranks capture them together, and then launch those
very graphs together. But each rank traces on its own: it may have another shape of batch, or run
eagerly. So the ranks compare first, and where they differ, the calls run between graphs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from minifw.core.world import join

_next_stamp = itertools.count(1).__next__  # all ranks count together


def announce(call: str) -> None:
    """Tell the other ranks of a call outside any graph. `World.finish` raises if theirs differs."""
    world = join()

    def decline_graphs() -> None:
        while any(world.comm.allgather(None)):
            world.agree_on(call)  # a rank that offered a graph comes again without it

    world.start(call, decline_graphs, lambda _: None)


class JointReplay:
    """`capture` makes a replay, and is told whether its graphs may hold the calls."""

    def __init__(self, calls: Sequence[str], capture: Callable[[bool], Callable[[], None]]) -> None:
        self._calls, self._capture = calls, capture
        self._stamp = 0  # of the joint capture, once there is one
        self._replays: dict[bool, Callable[[], None]] = {}

    def __call__(self) -> None:
        offer = self._stamp, self._calls
        is_joint = all(x == offer for x in join().gather(self._calls[0], offer))
        if is_joint and not self._stamp:
            self._stamp = _next_stamp()
        if is_joint not in self._replays:
            self._replays[is_joint] = self._capture(is_joint)
        self._replays[is_joint]()
