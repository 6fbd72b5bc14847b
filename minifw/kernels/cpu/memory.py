"""Host memory that is used again: the system takes large blocks back, and faults each page anew."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections import defaultdict

import numpy as np

from minifw.core.backend import OutOfMemoryError
from minifw.core.dtypes import Array
from minifw.kernels.shaping import ceil_div

SMALLEST_KEPT, MOST_IDLE = 1 << 16, 1 << 29  # bytes
CACHE_LINE = 64

# By size. A finalizer can run at any moment, so there is no lock, only steps that are atomic.
_idle: defaultdict[int, list[Array]] = defaultdict(list)


def _address(memory: Array) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory.data))


def idle_bytes() -> int:
    return sum(size * len(blocks) for size, blocks in _idle.copy().items())


def _keep(size: int, block: Array) -> None:
    _idle[size].append(block)
    if idle_bytes() > MOST_IDLE:
        _idle.clear()


def _new_block(size: int, wanted: int) -> Array:
    with contextlib.suppress(MemoryError, ValueError):  # ValueError: more than addresses can count
        return np.empty(size, np.uint8)
    raise OutOfMemoryError(
        f"CPU out of memory: asked for {wanted / 2**20:,.0f} MiB, which the system refused. "
        "Try a smaller batch."
    )


def allocate(nbytes: int) -> tuple[Array, int]:
    if nbytes < SMALLEST_KEPT:
        owner = np.empty(max(nbytes, 1), np.uint8)
        return owner, _address(owner)
    granule = 1 << nbytes.bit_length() - 3  # four sizes to each doubling
    size = ceil_div(nbytes, granule) * granule
    try:
        block = _idle[size].pop()
    except IndexError:
        block = _new_block(size + CACHE_LINE, nbytes)
    # Through a memoryview, so that NumPy's views of `owner` keep it alive, and not just `block`.
    owner = np.frombuffer(block.data, np.uint8, nbytes, -_address(block) % CACHE_LINE)
    weakref.finalize(owner, _keep, size, block).atexit = False
    return owner, _address(owner)
