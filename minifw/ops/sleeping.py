"""Keeping a device busy for a set time."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Backend, backend_for
from minifw.core.device import DeviceLike
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.core.state import state
from minifw.core.tensor_base import allocate
from minifw.ops.checks import as_number

if TYPE_CHECKING:
    from minifw._tensor import Tensor

LONGEST = 2**63 / 1e9  # seconds: a GPU counts nanoseconds


class Sleep(Op):
    def reference(self, seconds: float) -> int:
        time.sleep(seconds)
        return 0


SLEEP = Sleep()


def _token(backend: Backend) -> Tensor:
    """The output that every op needs. In a trace it is fed, or the sleep would be dead code."""
    if state.tracer is not None:
        return state.tracer.feed(backend, lambda: np.zeros((), np.uint8))
    return allocate(backend, Layout.dense(dtypes.uint8, ()))


def sleep(seconds: float, device: DeviceLike | None = None) -> None:
    """On the CPU, block. On a GPU, queue a kernel that takes this long, and return at once."""
    seconds = as_number("sleep", "seconds", seconds)
    if not 0 <= seconds < LONGEST:
        raise ValueError(f"sleep: seconds must be from 0 to {LONGEST:.1e}, not {seconds}.")
    SLEEP(seconds, out=_token(backend_for(device)))
