"""Bytes on a device, shared by a tensor and its views."""

from __future__ import annotations

import ctypes
from collections.abc import Collection
from typing import Any

import numpy as np

from minifw.core.backend import Backend
from minifw.core.dtypes import Array
from minifw.core.layout import Layout


class Writes:
    """How often some memory was written. Two Storages over the same bytes share one."""

    __slots__ = ("may_be_unseen", "total", "watched")

    def __init__(self) -> None:
        self.watched = 0  # those that autograd hears of: not through `.data`
        self.total = 0
        self.may_be_unseen = False  # another library has the memory too


class Storage:
    """Memory, and a count of the writes to it. While tracing, the memory may not exist yet."""

    __slots__ = ("__weakref__", "backend", "nbytes", "owner", "pointer", "writes")

    def __init__(self, backend: Backend, nbytes: int, owner: Any = None, pointer: int = 0) -> None:
        self.backend = backend
        self.nbytes = nbytes
        self.owner = owner
        self.pointer = pointer
        self.writes = Writes()


class BorrowedStorage(Storage):
    """Another library's memory. Unlike ours, it may overlap other storages."""

    __slots__ = ()


class PinnedStorage(Storage):
    """Host memory that a GPU reads without the processor's help."""

    __slots__ = ()


def overlap_unseen(written: Collection[Storage], others: Collection[Storage]) -> bool:
    """Whether a write to one storage could change another, by way of another library."""
    borrowed = [storage for storage in others if type(storage) is BorrowedStorage]
    return any(
        one is not other
        and one.backend is other.backend
        and max(one.pointer, other.pointer)
        < min(one.pointer + one.nbytes, other.pointer + other.nbytes)
        for one in written
        for other in (others if type(one) is BorrowedStorage else borrowed)
    )


# Kernels get addresses. One buffer over the whole address space turns an address into an array
# several times faster than a ctypes object per call would.
_FIRST_ADDRESS = 16
_HOST_MEMORY = memoryview((ctypes.c_char * 2**62).from_address(_FIRST_ADDRESS))


def host_array(pointer: int, layout: Layout) -> Array:
    """A NumPy view of host memory. It does not keep that memory alive."""
    element = layout.dtype
    strides = [stride * element.itemsize for stride in layout.strides]
    offset = max(pointer - _FIRST_ADDRESS, 0)
    return np.ndarray(layout.shape, element.numpy, _HOST_MEMORY, offset, strides)
