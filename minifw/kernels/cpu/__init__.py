"""The CPU back end: memory from NumPy, and every op by its reference or definition."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from minifw.core.backend import Backend
from minifw.core.device import device
from minifw.core.dtypes import Array


class CpuBackend(Backend):
    device = device("cpu")
    runs_references = True

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        memory = np.empty(max(nbytes, 1), np.uint8)
        return memory, ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def upload(self, pointer: int, array: Array) -> None:
        ctypes.memmove(pointer, array.ctypes.data, array.nbytes)

    def download(self, pointer: int, array: Array) -> None:
        ctypes.memmove(array.ctypes.data, pointer, array.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def synchronize(self) -> None:
        pass


def open_backend(where: device) -> Backend:
    return CpuBackend()
