"""Collectives as a pair of ops, one to start and one to finish, so that work can run between them.

Both write to a token. A trace has only one, so the compiler neither drops nor reorders them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from minifw.core.host import token
from minifw.core.op import Op

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class StartCollective(Op):
    """Reads the token and the sources, and writes the token and the targets.

    Tensors are dense, and are taken in the order of their memory. `kind` is "all_reduce" (of one
    dtype) or "broadcast", which work in place on any number of tensors, or else "all_gather" or
    "reduce_scatter". `reduce` names a ReduceOp, and `root` a rank. The ranks compare these, and
    the `purpose`, if one is given.
    """

    takes_complex = True


class FinishCollectives(Op):
    """Waits for all that were started. It names their tensors, so these keep their memory."""

    takes_complex = True


START_COLLECTIVE, FINISH_COLLECTIVES = StartCollective(), FinishCollectives()


class Work:
    """A collective under way. Leave its tensors alone until `wait` has returned."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish: Callable[[], None] | None = finish

    def wait(self) -> bool:
        """Finish this and all other collectives. With NCCL, it does not wait for the GPU."""
        if self._finish is not None:
            finish_all()
        return True


_unfinished: deque[Work] = deque()


def start(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    then: Callable[[], object] = lambda: None,
    *,
    may_use_nccl: bool,
    **settings: Any,
) -> Work:
    """See `StartCollective`. `then` runs when the targets are ready."""
    backend, route = sources[0]._storage.backend, {"may_use_nccl": may_use_nccl}
    # If a traced step never waits, the compiler sees this escape, and so does not replay it.
    turn = token(backend)
    START_COLLECTIVE.apply((turn, *sources), settings | route, out=(turn, *targets))

    def finish() -> None:
        nonlocal turn
        turn = token(backend)  # a trace may have begun or ended since
        FINISH_COLLECTIVES.apply((turn, *sources, *targets), route, out=(turn, *targets))
        then()

    _unfinished.append(Work(finish))
    return _unfinished[-1]


def finish_all() -> None:
    while _unfinished:
        work = _unfinished.popleft()
        finish, work._finish = work._finish, None
        assert finish is not None
        finish()
