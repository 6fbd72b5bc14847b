"""Moving values between NumPy and tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Backend
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.state import interrupt_trace, state
from minifw.core.storage import Storage
from minifw.core.tensor_base import allocate, wrap

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def upload(backend: Backend, array: Array, *, non_blocking: bool = False) -> Tensor:
    """A contiguous copy of `array` on a device. Never traced."""
    layout = Layout.dense(dtypes.from_numpy(array.dtype), array.shape)
    storage = Storage(backend, array.nbytes, *backend.allocate(array.nbytes))
    packed = np.ascontiguousarray(array)
    backend.upload(storage.pointer, packed)
    backend.settle_upload(packed, non_blocking=non_blocking)
    return wrap(storage, layout)


def feed(backend: Backend, read: Callable[[], Array]) -> Tensor:
    """A read-only tensor of `read()`. A compiled step calls `read` again before each replay.

    This is how a learning rate changes without a new trace.
    """
    if state.tracer is not None:
        return state.tracer.feed(backend, read)
    return upload(backend, read())


def token(backend: Backend) -> Tensor:
    """An output for ops that are run for their effects. A compiled step keeps them, in order."""
    if state.tracer is not None:
        return state.tracer.token(backend)
    return allocate(backend, Layout.dense(dtypes.uint8, ()))


def to_array(tensor: Tensor) -> Array:
    """The values as NumPy sees them: shared on the CPU, else a copy."""
    interrupt_trace("it reads a tensor's value")
    storage, layout = tensor._storage, tensor._layout
    if storage.backend.device.type == "cpu":
        start, memory = tensor._pointer - storage.owner.ctypes.data, storage.owner
    else:
        memory, start = np.empty(layout.nbytes * storage.backend.holds_values, np.uint8), 0
        storage.backend.download(tensor._pointer, memory)
    if layout.numel == 0:
        return np.empty(layout.shape, layout.dtype.numpy)
    strides = [stride * layout.dtype.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, layout.dtype.numpy, memory, start, strides)
