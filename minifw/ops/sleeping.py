"""Keeping a device busy for a set time."""

from __future__ import annotations

import time

from minifw.core.backend import backend_for
from minifw.core.device import DeviceLike
from minifw.core.host import token
from minifw.core.op import Op
from minifw.ops.checks import as_number

LONGEST = 2**63 / 1e9  # seconds: a GPU counts nanoseconds


class Sleep(Op):
    def reference(self, seconds: float) -> int:
        time.sleep(seconds)
        return 0


SLEEP = Sleep()


def sleep(seconds: float, device: DeviceLike | None = None) -> None:
    """On the CPU, block. On a GPU, queue a kernel that takes this long, and return at once."""
    seconds = as_number("sleep", "seconds", seconds)
    if not 0 <= seconds < LONGEST:
        raise ValueError(f"sleep: seconds must be from 0 to {LONGEST:.1e}, not {seconds}.")
    SLEEP(seconds, out=token(backend_for(device)))
