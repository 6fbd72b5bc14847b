"""Choosing among a library's algorithms by timing them, once per machine."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from minifw.kernels.cache import cached
from minifw.kernels.cuda.backend import Task

TIMED_LAUNCHES, TIMED_ROUNDS = 4, 3


def fastest(
    runtime: Any, kind: str, key: str, choices: Iterable[int], launch: Callable[[int], None]
) -> int:
    """The choice for which `launch` is quickest. If the cache has it, `choices` is not read."""

    def time_of(choice: int) -> float:
        def launches() -> None:
            for _ in range(TIMED_LAUNCHES):
                launch(choice)

        # In a graph, or the host's time per launch would hide the GPU's.
        replay = runtime.capture([Task(launches)])
        replay()
        return float(min(runtime.milliseconds(replay) for _ in range(TIMED_ROUNDS)))

    return int(cached(kind, f"fastest {key}", lambda: b"%d" % min(choices, key=time_of)))
